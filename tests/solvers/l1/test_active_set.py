import threading
from functools import partial
from unittest.mock import Mock, patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sepkit.dsp.tensors import argmax_, unit
from sepkit.solvers import lasso
from sepkit.solvers.l1 import active_set as driver
from sepkit.solvers.l1.gram import Gram
from sepkit.solvers.l1.kernel.compilation import compiled
from sepkit.solvers.l1.lasso import rough_lasso
from sepkit.solvers.l1.problem import Problem
from tests.solvers.l1.test_lasso import objective, oracle, problem


def alone(frames, atoms, penalty, nonnegative=False):
    return Problem.of(frames, atoms, penalty, None, nonnegative, 1e-3).solve(partial(driver.active_set, max_iter=999))


def hum(n_frames=200):
    """A third of the atoms lie almost in one plane, as those learned from a recording with mains hum do."""
    time, noise = torch.arange(64) / 40, torch.randn(180, 64)
    atoms = unit(torch.cat([torch.sin(time + 7 * torch.rand(60, 1)) + 0.003 * noise[:60], noise[60:].cumsum(1)]))
    return (torch.randn(n_frames, 180) * (torch.rand(n_frames, 180) < 0.04)) @ atoms + 0.01 * noise[0], atoms


@given(seed=st.integers(0, 99), nonnegative=st.booleans())
def test_sparse_frames_get_the_support_and_values_of_the_homotopy(seed, nonnegative):
    torch.manual_seed(seed)
    frames, atoms = problem(10, 100, 32)
    result = alone(frames, atoms, 1.3, nonnegative)
    assert result.converged.all()
    torch.testing.assert_close(result.codes, oracle(frames, atoms, 1.3, positive=nonnegative), atol=0.01, rtol=0)


@pytest.mark.parametrize(("n_atoms", "size"), [(1, 1), (15, 40), (17, 16), (65, 33), (200, 70)])
@pytest.mark.parametrize("warm", [False, True])
def test_codes_that_fill_the_frame_are_exact_at_sizes_around_whole_vectors(n_atoms, size, warm):
    frames, atoms = problem(6, n_atoms, size)
    initial = torch.randn(6, n_atoms) if warm else None
    result = Problem.of(frames, atoms, 0.01, initial, False, 1e-9).solve(partial(driver.active_set, max_iter=999))
    assert result.converged.all()
    torch.testing.assert_close(result.codes, oracle(frames, atoms, 0.01), atol=1e-6, rtol=0)


def test_dense_frames_are_given_up_early_and_finished_by_admm():
    frames, basis = torch.randn(6, 400).double(), torch.linalg.qr(torch.randn(400, 400).double()).Q
    penalty = frames.new_tensor([1.8, 0.02]).repeat(3)[:, None]
    first, result = alone(frames, basis, penalty), lasso(frames, basis, penalty=penalty)
    assert first.converged.tolist() == [True, False] * 3 and (first.codes[1::2] != 0).sum(1).max() < 40
    assert result.converged.all() and torch.equal(result.codes[::2], first.codes[::2])
    exact = (frames @ basis.T).sign() * ((frames @ basis.T).abs() - penalty).relu()
    assert (objective(frames, basis, result.codes, penalty) <= 1.001 * objective(frames, basis, exact, penalty)).all()


@pytest.mark.parametrize(("n_frames", "by_admm"), [(4, False), (40, True)])
def test_a_few_dense_frames_are_not_worth_setting_up_admm(n_frames, by_admm):
    frames, basis = torch.randn(n_frames, 400), torch.linalg.qr(torch.randn(400, 400)).Q
    with patch.object(Gram, "of", wraps=Gram.of) as set_up:
        codes = lasso(frames, basis, penalty=0.25).codes
    exact = torch.nn.functional.softshrink(frames @ basis.T, 0.25)
    assert set_up.called == by_admm and (codes != 0).sum(1).min() > 256
    assert (objective(frames, basis, codes, 0.25) <= 1.001 * objective(frames, basis, exact, 0.25)).all()


def test_only_frames_with_a_very_light_penalty_are_solved_in_float64():
    (frames, atoms), penalty, seen = problem(), torch.tensor([0.5] * 11 + [1e-5])[:, None], {}

    def solver(part):
        seen[part.layout.frames.dtype] = int(part.layout.frames.any(-1).sum())
        return driver.active_set(part, 999)

    result = Problem.of(frames.float(), atoms, penalty, None, False, 1e-3).solve(solver)
    assert seen == {torch.float32: 11, torch.float64: 1} and result.converged.all()
    torch.testing.assert_close(result.codes[11].double(), oracle(frames, atoms, 1e-5)[11], atol=1e-3, rtol=0)


def test_the_kernel_runs_on_torchs_count_of_threads_with_the_same_answer(monkeypatch):
    frames, atoms = problem(1000, 100, 32)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    expected, kernel, meeting = alone(frames, atoms, 0.5).codes, driver._kernels[torch.float64], threading.Barrier(3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setitem(driver._kernels, torch.float64, lambda *given: (meeting.wait(30), kernel(*given)))
    assert torch.equal(alone(frames, atoms, 0.5).codes, expected) and kernel.targetoptions["nogil"]


def doubled(number):
    return 2 * number


def test_compiled_code_is_cached_and_compiled_anew_if_the_cache_is_damaged_or_cannot_be_written(tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    first, second = compiled(doubled, 1), compiled(doubled, 1)
    assert not first.stats.cache_hits and second.stats.cache_hits and second(4) == 8
    for path in tmp_path.rglob("*.nb?"):
        path.write_bytes(b"damaged")
    assert compiled(doubled, 1)(4) == 8
    monkeypatch.setattr("tempfile.TemporaryFile", Mock(side_effect=PermissionError))
    assert (unsaved := compiled(doubled, 1.0))(4.0) == 8 and unsaved.stats.cache_path is None


@pytest.mark.parametrize("penalty", [0.01, 0.2])
def test_nearly_dependent_atoms_are_coded_accurately_in_float32(penalty, device):
    frames, atoms = (x.to(device) for x in hum())
    result = lasso(frames, atoms, penalty=penalty)
    best = objective(frames, atoms, oracle(frames.double(), atoms.double(), penalty), penalty)
    assert result.converged.all() and (objective(frames, atoms, result.codes, penalty) <= 1.001 * best).all()


@pytest.mark.parametrize("kind", ["sparse", "dense"])
def test_rough_codes_are_near_the_optimum(kind):
    (frames, atoms), penalty = (hum(), 0.1) if kind == "sparse" else (problem(50, 200, 64), 0.05)
    best = objective(frames, atoms, oracle(frames.double(), atoms.double(), penalty), penalty)
    assert (
        objective(frames, atoms, rough_lasso(frames, atoms, penalty=penalty, tol=0.05).codes, penalty).sum()
        < 1.05 * best.sum()
    )


@pytest.mark.parametrize("extra", [3, 60])
def test_the_gram_matrix_of_a_basis_and_more_atoms_is_applied_exactly(extra):
    atoms = torch.cat([unit(torch.randn(extra, 160)), torch.linalg.qr(torch.randn(160, 160)).Q])
    gram, codes = Gram.of(atoms[None]), torch.randn(1, 5, len(atoms))
    assert gram.basis.shape[1] == 2 * extra
    torch.testing.assert_close(gram.apply(codes), codes @ atoms @ atoms.T, atol=1e-4, rtol=0)


@given(width=st.integers(1, 700), dtype=st.sampled_from([torch.float32, torch.float64]))
def test_greatest_is_argmax_but_for_rounding_and_stays_in_range(width, dtype):
    values = torch.randn(9, width, dtype=dtype) - 3
    torch.testing.assert_close(values.gather(1, argmax_(values.clone()))[:, 0], values.amax(1), rtol=2e-4, atol=0)
    values[0], values[1, 0] = torch.nan, torch.inf
    assert argmax_(values).max() < width
