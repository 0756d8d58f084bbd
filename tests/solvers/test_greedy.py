import numpy as np
import pytest
import torch
from sklearn.linear_model import orthogonal_mp

from sepkit import InputError
from sepkit.solvers import debias, lasso, omp


@pytest.fixture
def atoms(device):
    return torch.nn.functional.normalize(torch.randn(50, 20, dtype=torch.float64), dim=1).to(device)


@pytest.mark.parametrize("n_nonzero", [1, 6, 15])
def test_omp_agrees_with_scikit_learn(atoms, n_nonzero):
    frames = torch.randn(30, 20).to(atoms)
    expected = orthogonal_mp(atoms.T.cpu().numpy(), frames.T.cpu().numpy(), n_nonzero_coefs=n_nonzero).T
    np.testing.assert_allclose(omp(frames, atoms, n_nonzero=n_nonzero).codes.cpu(), expected, atol=1e-9)


def test_omp_stops_at_an_exact_fit_despite_silence_repeats_and_unequal_lengths(atoms):
    atoms = torch.cat([atoms, atoms, 0 * atoms[:1]]) * torch.logspace(-2, 2, 101).to(atoms)[:, None]
    frames = torch.stack([0 * atoms[0], 1e-9 * atoms[3], 1e9 * (atoms[55] + atoms[57])])
    result = omp(frames, atoms, n_nonzero=8)
    assert result.iterations.tolist() == [0, 1, 2]
    torch.testing.assert_close(result.codes @ atoms, frames, rtol=1e-9, atol=0)


def test_omp_gives_each_file_its_own_dictionary():
    frames, atoms = torch.randn(3, 7, 10), torch.randn(3, 25, 10)
    torch.testing.assert_close(omp(frames, atoms, n_nonzero=4).codes[2], omp(frames[2], atoms[2], n_nonzero=4).codes)
    with pytest.raises(InputError, match="25 atoms"):
        omp(frames, atoms, n_nonzero=26)


def test_debias_is_least_squares_on_the_support(atoms):
    frames = torch.randn(6, 20).to(atoms) * torch.arange(6).to(atoms)[:, None]
    codes = lasso(frames, atoms, penalty=1.0).codes
    for frame, before, after in zip(frames.cpu(), codes.cpu(), debias(frames, atoms, codes).cpu(), strict=True):
        assert not after[before == 0].any()
        expected = np.linalg.lstsq(atoms.cpu()[before != 0].T, frame)[0]
        np.testing.assert_allclose(after[before != 0], expected, atol=1e-7)
