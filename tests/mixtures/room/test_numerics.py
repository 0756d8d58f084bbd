import pytest
import torch

from sepkit.dsp.framing import Frames
from sepkit.mixtures.room import hermitian
from sepkit.mixtures.room.cells import Cells, Memory, planes
from sepkit.mixtures.room.clusters import Clusters
from sepkit.mixtures.room.echo import Echo
from sepkit.mixtures.room.full_rank import FullRank
from sepkit.scenes.rooms import talkers_in_a_room
from tests.helpers import snr, voice


def positive(*shape):
    factors = torch.randn(*shape, 2 * shape[-1], dtype=torch.complex128)
    return factors @ factors.mH


@pytest.mark.parametrize("size", [1, 2, 5])
def test_packed_matrices_agree_with_lapack(size):
    matrices, vectors = positive(3, 4, size), torch.randn(3, size, 4, dtype=torch.complex128)
    numbers, columns = hermitian.packed(matrices), vectors.mT[..., None]
    inverses, logs = hermitian.inverse(numbers)
    torch.testing.assert_close(hermitian.unpacked(inverses), torch.linalg.inv(matrices))
    torch.testing.assert_close(logs, torch.linalg.slogdet(matrices).logabsdet)
    torch.testing.assert_close(hermitian.times(numbers.mT, planes(vectors)), planes((matrices @ columns)[..., 0].mT))
    forms = (hermitian.probes(numbers) * hermitian.outer(planes(vectors)).mT).sum(-1)
    torch.testing.assert_close(forms, (columns.mH @ matrices @ columns).real[..., 0, 0])


def random_model():
    cells = Cells.of(torch.randn(3, 400), Frames(16), Memory(), "test")
    covariances = hermitian.packed(positive(9, 4, 3)).float() / 6
    return FullRank(cells, 0.1 + torch.rand(9, 4, cells.spectra.shape[-1]), covariances)


def parts_of(model):
    return model.variances[..., None, None] * hermitian.unpacked(model.covariances)[:, :, None]


def test_the_filter_is_the_textbook_wiener_filter():
    model = random_model()
    pulled = torch.linalg.solve(parts_of(model).sum(1), model.cells.spectra.mT[..., None])
    expected = model.cells.colouring[:, None] @ (parts_of(model) @ pulled[:, None])[..., 0].mT
    torch.testing.assert_close(model.spectra(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("bold", [False, True])
def test_updates_raise_the_likelihood(bold):
    model, costs = random_model(), []
    for _ in range(4):
        total, heard = parts_of(model).sum(1), model.cells.spectra.mT[..., None]
        costs.append(float((heard.mH @ torch.linalg.solve(total, heard)).real.sum() + total.slogdet().logabsdet.sum()))
        model = model.updated(bold=bold)
    assert costs == sorted(set(costs), reverse=True)


def test_alignment_undoes_swaps_at_a_third_of_the_frequencies():
    shares = (2 * torch.randn(5, 200) + torch.randn(60, 5, 200)).softmax(1)
    swapped = torch.stack([x if k % 3 else x[torch.randperm(5)] for k, x in enumerate(shares)])
    cells = Cells.of(torch.randn(2, 199 * 64), Frames(128, 2), Memory(), "test", slice(60))
    assert torch.equal(Clusters(swapped, swapped, swapped).aligned(cells).shares, shares)


def test_each_part_of_the_dry_sound_gets_its_own_echo_back():
    first, second = torch.nn.functional.pad(voice("low", 8000, 4)[None], (0, 40_000)), voice("high", 8000, 4)[None]
    voices = torch.cat([first, torch.nn.functional.pad(second, (40_000, 0))])
    images = talkers_in_a_room(voices / voices.abs().max(), 8000, "desk", 2, 0.6)
    echo, early = Echo.of(images.sum(0), 8000, Memory()), torch.arange(72_000) < 39_000
    parts = torch.stack([echo.dry * early, echo.dry * ~early])
    assert snr(images, parts) < 10 and snr(images, echo.restored(parts)) > 30
