import math

import numpy as np
import pytest
import torch

from sepkit import InputError
from sepkit.dsp.tensors import real_tensor
from sepkit.solvers import basis_pursuit, debias, fista, ista, lasso, omp
from sepkit.solvers.lowrank import low_rank_plus_sparse, truncated_svd
from tests.solvers.l1.test_lasso import objective, oracle, problem
from tests.solvers.linear_programme.test_pursuit import highs
from tests.solvers.test_gradients import ALL, assert_near, slopes

# Each takes the frames' and the atoms' gain, and poses the same problem whatever they are.
SCALED = {
    "lasso": lambda x, a, f, g: lasso(x, a, penalty=0.3 * f * g, tol=1e-4),
    "admm": lambda x, a, f, g: lasso(x, a, penalty=0.3 * f * g, tol=1e-4, initial=torch.zeros(1)),
    "fista": lambda x, a, f, g: fista(x, a, penalty=0.3 * f * g, tol=1e-4),
    "bound": lambda x, a, f, g: lasso(x, a, bound=f / g, shared_bound=True),
    "omp": lambda x, a, f, g: omp(x, a, n_nonzero=3),
    "programme": lambda x, a, f, g: basis_pursuit(x, a, weights=f),
    "rough": lambda x, a, f, g: basis_pursuit(x, a, weights=g, tol=1e-3),
    "smoothed": lambda x, a, f, g: basis_pursuit(x, a, smoothing=3 * g, tol=1e-5),
    "noise": lambda x, a, f, g: basis_pursuit(x, a, noise=0.5 * f**0.5 * g**0.5),
    "low rank": lambda x, a, f, g: low_rank_plus_sparse(x, a, penalty=0.7 * g, tol=1e-3),
}


@pytest.mark.parametrize("name", SCALED)
def test_codes_follow_the_scale_of_frames_and_atoms(name, device):
    frames, atoms = problem(3, 12, 6, device)
    expected = SCALED[name](frames, atoms, 1.0, 1.0).codes
    single = [(1, 1e20), (1, 1e-20), (1e-30, 1e-25), (3e37, 1e30)]
    for dtype, (f, g) in [*((torch.float32, x) for x in single), (torch.float64, (1e-200, 1e30))]:
        result = SCALED[name]((f * frames).to(dtype), (g * atoms).to(dtype), f, g)
        assert torch.as_tensor(result.converged).all() and result.codes.dtype == dtype
        assert_near([result.codes.double() * (g / f)], [expected], 0.01)


@pytest.mark.parametrize("name", ["lasso", "omp", "programme"])
def test_so_do_their_gradients(name):
    given = [x.requires_grad_() for x in problem(3, 12, 6)]
    found = slopes(lambda x, a: SCALED[name](1e-20 * x, 1e20 * a, 1e-20, 1e20).codes * 1e40, given)
    assert_near(found, slopes(lambda x, a: SCALED[name](x, a, 1.0, 1.0).codes, given), 1e-6)


@pytest.mark.parametrize("name", SCALED)
@pytest.mark.parametrize("gain", [1e-30, 1e30])
def test_codes_that_float32_cannot_hold_have_not_converged(name, gain):
    frames, atoms = problem(2, 12, 6)
    result = SCALED[name]((frames * gain).float(), (atoms / gain).float(), gain, 1 / gain)
    assert not torch.as_tensor(result.converged).any()


def test_debias_and_truncation_hold_at_any_scale_or_say_so():
    frames, atoms = (x.float() for x in problem(3, 4, 6))
    found = debias(frames, atoms * 1e-25, torch.ones(3, 4)) * 1e-25
    torch.testing.assert_close(found, frames @ atoms.pinverse())
    torch.testing.assert_close(truncated_svd(frames * 1e37, 1) / 1e37, truncated_svd(frames, 1))
    with pytest.raises(InputError, match="do not fit"):
        debias(frames * 1e25, atoms * 1e-25, torch.ones(3, 4))


@pytest.mark.parametrize("solve", [ista, fista, lasso])
def test_each_atom_may_have_a_scale_of_its_own(solve):
    (frames, atoms), gains = problem(4, 12, 6), torch.logspace(-20, 20, 12).double()
    result = solve(frames.float(), (atoms * gains[:, None]).float(), penalty=0.3 * gains)
    best = objective(frames, atoms, oracle(frames, atoms, 0.3), 0.3)
    assert result.converged.all() and (objective(frames, atoms, result.codes * gains, 0.3) <= 1.001 * best).all()


@pytest.mark.parametrize("solve", [fista, lasso])
@pytest.mark.parametrize(("gain", "penalty"), [(1e20, 0.5), (1, 1e-20), (1, 1e-60), (1e12, 0.5)])
def test_a_penalty_lost_in_rounding_never_passes_dense_codes_as_converged(solve, gain, penalty):
    frames, atoms = problem(4, 12, 6)
    result = solve(frames.float(), (atoms * gain).float(), penalty=penalty, max_iter=400)
    sparsest = gain * result.codes.abs().sum(1) <= 1.01 * highs(frames, atoms, torch.ones(12))
    assert (sparsest | ~result.converged).all()
    tall = solve(frames.float(), (atoms[:3] * gain).float(), penalty=penalty)
    assert tall.converged.all()
    torch.testing.assert_close(tall.codes.double() * gain, frames @ atoms[:3].pinverse(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("solve", [fista, lasso])
def test_a_huge_penalty_only_bars_its_atom(solve):
    frames, atoms = problem(4, 12, 6)
    result = solve(1e-6 * frames.float(), atoms, penalty=np.array([1e300] + 11 * [3e-7]))
    best = objective(frames, atoms[1:], oracle(frames, atoms[1:], 0.3), 0.3)
    assert result.converged.all() and not result.codes[:, 0].any()
    assert (objective(frames, atoms, 1e6 * result.codes, 0.3) <= 1.001 * best).all()


@pytest.mark.parametrize("tol", [1e-7, 1e-3])
def test_a_programme_with_a_few_far_longer_atoms_converges_only_where_it_fits(tol):
    frames, atoms = problem(6, 20, 8)
    atoms[:3] *= 1e9
    result = basis_pursuit(frames, atoms, tol=tol, max_iter=400)
    assert (((result.codes @ atoms - frames).norm(dim=1) < 0.01) | ~result.converged).all()


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def in_records(array):
    records = np.zeros(array.shape, [("flag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


FORMS = {
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
    "reversed": lambda x: x[::-1].copy()[::-1],
    "read-only": read_only,
    "in records": in_records,
    "long": lambda x: x.astype(np.longdouble),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS)
def test_numpy_arrays_of_every_form_are_accepted(form):
    given = (*problem(3, 9, 5), torch.tensor([0.5], dtype=torch.float64))
    for name in ("lasso", "omp", "debias", "noise", "programme", "low rank"):
        assert torch.equal(ALL[name](*(FORMS[form](x.numpy()) for x in given)), ALL[name](*given))
    assert torch.equal(truncated_svd(FORMS[form](given[0].numpy()), 1), truncated_svd(given[0], 1))


def test_real_tensor_keeps_the_dtype_and_copies_only_when_it_must():
    array, tensor = np.arange(6, dtype=np.int16), torch.ones(2, requires_grad=True)
    assert real_tensor(tensor, "x") is tensor and np.shares_memory(real_tensor(array[::2], "x").numpy(), array)
    torch.testing.assert_close(real_tensor(array.astype(">i2"), "x"), torch.arange(6, dtype=torch.int16))
    for bad in (["a"], [[1], [1, 2]], None):
        with pytest.raises(InputError, match="audio must be"):
            real_tensor(bad, "audio")


def test_numpy_scalars_are_accepted():
    frames, atoms = problem(3, 9, 5)
    for solve in (lasso, ista, fista):
        found = solve(frames, atoms, penalty=np.float32(0.5), tol=np.float16(2**-9), max_iter=np.uint8(250))
        assert torch.equal(found.codes, solve(frames, atoms, penalty=0.5, tol=2**-9, max_iter=250).codes)
    assert torch.equal(omp(frames, atoms, n_nonzero=np.int8(3)).codes, omp(frames, atoms, n_nonzero=3).codes)
    assert basis_pursuit(frames, atoms, max_iter=np.int8(127), memory=np.int16(9999)).converged.all()


@pytest.mark.parametrize("name", ["lasso", "fista", "bound", "omp", "debias", "noise", "programme", "low rank"])
@pytest.mark.parametrize("which", range(3))
def test_complex_numbers_are_refused(name, which):
    for convert in (torch.as_tensor, np.asarray):
        given = [convert(x.numpy()) for x in (*problem(3, 9, 5), torch.tensor([0.4]))]
        given[which] = given[which] * (1 + 1j)
        with pytest.raises(InputError, match="complex"):
            ALL[name](*given)


@pytest.mark.parametrize("name", ["lasso", "ista", "fista", "bound", "noise", "programme", "low rank"])
@pytest.mark.parametrize(
    ("option", "value"), [("tol", math.nan), ("tol", -1), ("max_iter", math.nan), ("max_iter", 2.5)]
)
def test_options_that_make_no_sense_are_named(name, option, value):
    with pytest.raises(InputError, match=option):
        ALL[name](*problem(3, 9, 5), 0.4, **{option: value})


@pytest.mark.parametrize("option", ["noise", "smoothing", "weights"])
def test_so_are_those_of_the_programme(option):
    with pytest.raises(InputError, match=option):
        basis_pursuit(*problem(3, 9, 5), **{option: math.nan})
