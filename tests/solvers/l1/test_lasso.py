import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LassoLars

from sepkit import InputError
from sepkit.solvers import fista, ista, lasso

SOLVERS = pytest.mark.parametrize("solve", [ista, fista, lasso])


def problem(n_frames=12, n_atoms=40, size=16, device="cpu"):
    atoms = torch.nn.functional.normalize(torch.randn(n_atoms, size, dtype=torch.float64), dim=-1)
    return torch.randn(n_frames, size, dtype=torch.float64).to(device), atoms.to(device)


def objective(frames, atoms, codes, penalty):
    frames, atoms, codes = frames.double(), atoms.double(), codes.double()
    return (frames - codes @ atoms).square().sum(-1) / 2 + (penalty * codes.abs()).sum(-1)


def oracle(frames, atoms, penalty, **options):
    model = LassoLars(alpha=penalty / frames.shape[1], fit_intercept=False, max_iter=5000, **options)
    return torch.tensor(model.fit(atoms.T.cpu().numpy(), frames.T.cpu().numpy()).coef_).to(frames)


@SOLVERS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("penalty", [0.1, 1.0])
def test_defaults_end_within_a_thousandth_of_scikit_learn(solve, dtype, penalty, device):
    frames, atoms = problem(device=device)
    result = solve(frames.to(dtype), atoms.to(dtype), penalty=penalty)
    assert result.converged.all() and (result.codes.dtype, result.codes.device.type) == (dtype, device.type)
    best = objective(frames, atoms, oracle(frames, atoms, penalty), penalty)
    assert (objective(frames, atoms, result.codes, penalty) <= 1.001 * best).all()


@pytest.mark.parametrize("penalty", [0.003, 0.3])
@pytest.mark.parametrize("shape", ["coherent", "basis and a few", "tall"])
def test_lasso_is_accurate_for_every_form_of_the_gram_matrix(shape, penalty):
    frames, atoms = problem(30, 12 if shape == "tall" else 128, 48)
    if shape == "coherent":
        atoms = torch.nn.functional.normalize(atoms.cumsum(1), dim=1)
    elif shape == "basis and a few":
        atoms = torch.cat([atoms[:5], torch.linalg.qr(atoms[:48]).Q])
    codes = lasso(frames.float(), atoms.float(), penalty=penalty).codes
    best = objective(frames, atoms, oracle(frames, atoms, penalty), penalty)
    assert (objective(frames, atoms, codes, penalty) <= 1.001 * best).all()


@pytest.mark.parametrize("solve", [fista, lasso])
@given(gain=st.sampled_from([1e-6, 1.0, 1e5]), seed=st.integers(0, 99), nonnegative=st.booleans())
def test_optimality_conditions_hold_at_any_level_with_a_penalty_per_atom_and_frame(solve, gain, seed, nonnegative):
    torch.manual_seed(seed)
    frames, atoms = problem(4)
    penalty = gain * (0.2 + torch.rand(4, 40, dtype=torch.float64))
    codes = solve(gain * frames, atoms, penalty=penalty, nonnegative=nonnegative, tol=1e-10).codes
    pull, active = (gain * frames - codes @ atoms) @ atoms.T / penalty, codes != 0
    assert active.any() and (pull if nonnegative else pull.abs()).max() <= 1 + 1e-4
    assert not nonnegative or codes.min() == 0
    torch.testing.assert_close(pull[active], codes[active].sign(), atol=1e-4, rtol=0)


@SOLVERS
def test_a_frame_does_not_depend_on_silent_or_loud_neighbours(solve, device):
    frames, atoms = problem(5, device=device)
    levels = frames.new_tensor([1, 0, 1e6, 1e-6, 1])[:, None]
    together = solve(frames * levels, atoms, penalty=0.3 * levels)
    alone = solve(frames[3:4], atoms, penalty=0.3)
    assert together.converged.all() and not together.codes[1].any()
    torch.testing.assert_close(together.codes[3:4] * 1e6, alone.codes)


@SOLVERS
def test_repeated_and_zero_atoms_change_nothing(solve):
    frames, atoms = problem()
    more = torch.cat([atoms, atoms[:9], 0 * atoms[:2]])
    reached = objective(frames, more, solve(frames, more, penalty=0.3).codes, 0.3)
    assert (reached <= 1.001 * objective(frames, atoms, oracle(frames, atoms, 0.3), 0.3)).all()


@SOLVERS
def test_leading_axes_broadcast_so_that_each_file_has_its_own_dictionary(solve):
    frames, atoms = torch.randn(2, 1, 6, 8).double(), torch.randn(3, 20, 8).double()
    codes = solve(frames, atoms, penalty=1.0).codes
    assert codes.shape == (2, 3, 6, 20)
    torch.testing.assert_close(codes[1, 2], solve(frames[1, 0], atoms[2], penalty=1.0).codes)


@SOLVERS
def test_a_warm_start_saves_steps_and_running_out_of_them_is_reported(solve):
    frames, atoms = problem()
    cold = solve(frames, atoms, penalty=0.05)
    warm = solve(frames, atoms, penalty=0.05, initial=cold.codes)
    assert warm.iterations.sum() < cold.iterations.sum() / 2
    assert not solve(frames, atoms, penalty=0.05, max_iter=2).converged.any()


def test_more_frames_than_the_pool_holds_all_get_their_own_answer():
    frames, atoms = problem(5000, 300, 24)
    codes = lasso(frames, atoms, penalty=1.0).codes
    torch.testing.assert_close(codes[-3:], lasso(frames[-3:], atoms, penalty=1.0).codes)


@pytest.mark.parametrize("shared", [False, True])
def test_a_bound_gives_the_solution_of_the_penalty_that_meets_it(shared):
    frames, atoms = problem()
    exact = oracle(frames, atoms, 0.5)
    bound = exact.abs().sum() if shared else exact.abs().sum(1, keepdim=True)
    result = lasso(frames, atoms, bound=bound, shared_bound=shared)
    assert result.converged.all()
    torch.testing.assert_close(result.codes, exact, atol=0.02, rtol=0)
    torch.testing.assert_close(lasso(frames, atoms, bound=1e3).codes @ atoms, frames, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"frames": torch.ones(3, 5)}, "last axes"),
        ({"frames": torch.full((3, 16), torch.nan)}, "NaN"),
        ({"frames": torch.ones(3, 16, dtype=torch.long)}, "float32"),
        ({"penalty": -1.0}, "negative"),
        ({"penalty": torch.ones(7)}, "penalty has shape"),
        ({"bound": 1.0}, "either"),
    ],
)
def test_mistakes_are_named(change, word):
    frames, atoms = problem()
    with pytest.raises(InputError, match=word):
        lasso(**{"frames": frames, "atoms": atoms, "penalty": 0.1} | change)
