import numpy as np
import pytest
import torch
from scipy.optimize import linprog, minimize

from sepkit.solvers import Status, basis_pursuit, lasso
from sepkit.solvers.linear_programme.constraint import Constraint


def random(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def mixture_atoms(mixing, dictionaries):
    return torch.cat(
        [torch.kron(column[None].contiguous(), own) for column, own in zip(mixing.T, dictionaries, strict=True)]
    )


def highs(frames, atoms, weights):
    split, costs = torch.cat([atoms, -atoms]).T.cpu().numpy(), np.tile(weights.cpu().numpy(), 2)
    return torch.tensor([linprog(costs, A_eq=split, b_eq=frame).fun for frame in frames.cpu().numpy()]).to(frames)


@pytest.mark.parametrize("kind", ["dense", "mixture", "ill-conditioned", "planted"])
def test_the_exact_mode_agrees_with_highs(kind, device):
    atoms = mixture_atoms(random(2, 3), random(3, 20, 12)) if kind == "mixture" else random(60, 24)
    atoms = atoms * torch.logspace(0, -5, 24) if kind == "ill-conditioned" else atoms
    codes = random(8, 60) * (torch.rand(8, 60) < (0.06 if kind == "planted" else 1))
    frames, atoms, weights = (codes @ atoms).to(device), atoms.to(device), (0.5 + torch.rand(60)).double().to(device)
    result = basis_pursuit(frames, atoms, weights=weights)
    assert result.converged.all() and ((result.codes != 0).sum(1) <= 24).all()
    torch.testing.assert_close(result.codes.abs() @ weights, highs(frames, atoms, weights), rtol=1e-6, atol=0)
    torch.testing.assert_close(result.codes @ atoms, frames)


def test_a_mixtures_structure_is_recognised_and_a_plain_matrix_is_not():
    assert Constraint.of(mixture_atoms(random(3, 4), random(4, 10, 8))[None]).columns.shape == (4, 3)
    assert Constraint.of(random(1, 40, 24)).columns.shape == (1, 1)


@pytest.mark.parametrize("tol", [0.03, 1e-3])
def test_a_loose_tolerance_meets_the_constraint_and_about_its_objective(tol):
    frames, atoms = random(10, 24), mixture_atoms(random(2, 3), random(3, 25, 12))
    codes = basis_pursuit(frames.float(), atoms.float(), tol=tol).codes.double()
    torch.testing.assert_close(codes @ atoms, frames, atol=1e-3, rtol=0)
    assert (codes.abs().sum(1) / highs(frames, atoms, torch.ones(75))).max() < 1 + 2 * tol


@pytest.mark.parametrize("tol", [1e-7, 1e-2])
def test_silent_and_infeasible_frames_leave_the_rest_of_a_rank_deficient_batch_alone(tol):
    atoms = random(30, 6) @ random(6, 10)
    good = random(2, 30) @ atoms
    result = basis_pursuit(torch.cat([good, 0 * good[:1], random(1, 10), 1e-12 * good]), atoms, tol=tol)
    assert result.status.tolist() == [0, 0, 0, Status.INFEASIBLE, 0, 0] and not result.codes[2].any()
    torch.testing.assert_close(result.codes[:2], basis_pursuit(good, atoms, tol=tol).codes)
    torch.testing.assert_close(result.codes[4:] * 1e12 @ atoms, good)
    assert basis_pursuit(good, atoms, max_iter=1).status.tolist() == [Status.UNFINISHED] * 2


def test_a_small_memory_budget_and_separate_dictionaries_give_the_same_codes():
    frames, atoms = random(2, 9, 8), random(2, 20, 8)
    codes = basis_pursuit(frames, atoms, memory=10_000).codes
    torch.testing.assert_close(codes[1], basis_pursuit(frames[1], atoms[1]).codes)


def test_finite_noise_is_the_lasso_at_the_noise_variance():
    frames, atoms = random(5, 8), random(20, 8)
    expected = lasso(frames, atoms, penalty=0.49, tol=1e-10).codes
    torch.testing.assert_close(basis_pursuit(frames, atoms, noise=0.7).codes, expected, atol=1e-3, rtol=0)


def test_smoothing_solves_its_stated_programme():
    frame, atoms = random(4), random(9, 4)
    split = torch.cat([atoms, -atoms]).numpy()
    best = minimize(
        lambda x: x.sum() + 2.0 * np.square(x).sum() / (2 * float(frame.norm())),
        np.ones(18),
        bounds=[(0, None)] * 18,
        constraints={"type": "eq", "fun": lambda x: x @ split - frame.numpy()},
        tol=1e-12,
    ).x
    np.testing.assert_allclose(basis_pursuit(frame, atoms, smoothing=2.0).codes, best[:9] - best[9:], atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"smoothing": 3.0, "tol": 1e-13}, {"noise": 0.5}])
def test_gradients_reach_frames_dictionaries_and_the_mixing_matrix(options):
    def codes(frames, dictionaries, mixing):
        return basis_pursuit(frames, mixture_atoms(mixing, dictionaries), **options).codes

    inputs = [x.requires_grad_() for x in (random(2, 4), random(3, 3, 2), random(2, 3))]
    assert torch.autograd.gradcheck(codes, inputs, fast_mode=True)


def test_the_rough_gradient_points_the_way_of_the_exact_one():
    frames, atoms, aim = random(20, 12), random(40, 12).requires_grad_(), random(20, 40)
    losses = [(basis_pursuit(frames, atoms, smoothing=10.0, tol=tol).codes * aim).sum() for tol in (1e-3, 1e-9)]
    rough, exact = (torch.autograd.grad(loss, atoms)[0].flatten() for loss in losses)
    assert torch.cosine_similarity(rough, exact, 0) > 0.95


def test_the_backward_pass_stores_the_same_whatever_the_iteration_count():
    def stored(tol):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            steps = basis_pursuit(frames, atoms, tol=tol).iterations.sum()
        return sum(sizes), steps

    frames, atoms = random(5, 8).requires_grad_(), random(20, 8).requires_grad_()
    (few, short), (many, long) = stored(9e-4), stored(1e-9)
    assert few == many and short < long
    (few, short), (many, long) = stored(0.1), stored(1e-3)
    assert few == many and short < long


@pytest.mark.parametrize(("n_channels", "size"), [(1, 12), (3, 8), (1, 200), (2, 150)])
def test_the_normal_matrix_is_right_with_and_without_its_table(n_channels, size, device):
    atoms = mixture_atoms(random(n_channels, 4), random(4, size, size))[None].to(device)
    constraint, scales = Constraint.of(atoms), torch.rand(1, 3, 4 * size).to(atoms)
    rows = atoms @ constraint.transform
    torch.testing.assert_close(constraint.normal(scales)[0], (rows.mT * scales[0, :, None]) @ rows)


def test_very_sparse_codes_are_recovered_from_frames_that_were_rounded(device):
    atoms, codes = torch.randn(400, 100), torch.randn(40, 400) * (torch.rand(40, 400) < 0.03)
    result = basis_pursuit((codes @ atoms).to(device), atoms.to(device))
    assert result.converged.all()
    torch.testing.assert_close(result.codes.cpu(), codes, atol=1e-4, rtol=0)
