from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sepkit.dsp.tensors import argmax_, unit
from sepkit.solvers import lasso
from sepkit.solvers.l1.active_set import MOST_SLOTS, MOST_STEPS, active_set
from sepkit.solvers.l1.gram import Gram
from sepkit.solvers.l1.lasso import rough_lasso
from sepkit.solvers.l1.problem import Problem
from tests.solvers.l1.test_lasso import objective, oracle, problem


def alone(frames, atoms, penalty, nonnegative=False):
    return Problem.of(frames, atoms, penalty, None, nonnegative, 1e-3).solve(partial(active_set, max_iter=MOST_STEPS))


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


def test_dense_frames_are_given_up_early_and_finished_by_admm(device):
    frames, atoms = problem(20, 300, 100, device)
    penalty = frames.new_tensor([1.8, 0.02]).repeat(10)[:, None]
    first, result = alone(frames, atoms, penalty), lasso(frames, atoms, penalty=penalty)
    assert first.converged.tolist() == [True, False] * 10 and first.iterations[1::2].max() < MOST_SLOTS / 2
    assert result.converged.all() and torch.equal(result.codes[::2], first.codes[::2])
    best = objective(frames[1::2], atoms, oracle(frames[1::2], atoms, 0.02), 0.02)
    assert (objective(frames[1::2], atoms, result.codes[1::2], 0.02) <= 1.001 * best).all()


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
