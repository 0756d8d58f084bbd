"""Least squares under a bound on the ℓ1 norm, as a search for the penalty that meets it."""

from functools import partial

import torch
from torch import Tensor

from sepkit.dsp.tensors import tiny
from sepkit.errors import require
from sepkit.solvers.arguments import amount
from sepkit.solvers.implicit import differentiable_as, tracked
from sepkit.solvers.l1.choice import fastest
from sepkit.solvers.l1.minimiser import minimise, settled
from sepkit.solvers.l1.problem import Problem
from sepkit.solvers.layout import ATOM_SPREAD, Layout
from sepkit.solvers.prepared import Prepared
from sepkit.solvers.refit import refit, solve_on
from sepkit.solvers.result import SparseCode

MOST_STEPS = 40
MOST_NEWTON_STEPS = 6
LIGHTEST = 1e-7
"""The penalty under a bound that is not reached, as a share of the least that gives no codes. It is lighter
still where some atoms are so short that it would bar them."""


def within_bound(
    frames: Tensor, atoms: Tensor, bound: Tensor | float, *, shared: bool, nonnegative: bool, tol: float, max_iter: int
) -> SparseCode:
    """Minimise ½‖frame − codes @ atoms‖² subject to ‖codes‖₁ ≤ bound, for each frame or `shared` by a group's."""
    layout, axes = Layout.of(frames, atoms, each_frame=not shared, each_atom=False), (1, 2) if shared else (2,)
    limit, tol = layout.fold(bound, "bound"), amount(tol, "tol")
    require(limit.shape[-1] == 1 and (limit >= 0).all(), "bound must be one number, or one per frame, and not negative")
    if not layout.frames.numel():
        return minimise(Problem.of(frames, atoms, bound, None, nonnegative, tol), partial(fastest, max_iter=max_iter))
    inputs = layout.frames, layout.atoms, layout.scaled_codes(limit.double()).amax(axes, keepdim=True)
    wanted = tracked(*inputs)
    frames, atoms, limit = (x.detach().double() for x in inputs)
    result, penalty = _bisect(frames, atoms, limit, axes, nonnegative, tol, max_iter)
    norm = result.codes.abs().sum(axes, keepdim=True)
    codes = (result.codes * (limit / norm).nan_to_num(0).clamp(max=1)).to(layout.frames)
    if wanted:
        formula = partial(_formula, axes=axes, nonnegative=nonnegative)
        codes = differentiable_as(codes, formula, *inputs, penalty, result.codes)
    return layout.result(SparseCode(codes, result.converged, result.iterations))


def _bisect(
    frames: Tensor, atoms: Tensor, limit: Tensor, axes: tuple[int, ...], nonnegative: bool, tol: float, max_iter: int
) -> tuple[SparseCode, Tensor]:
    """The lasso's codes whose norm, which falls as the penalty rises, is the limit; and a penalty just below theirs."""
    high, norms = (frames @ atoms.mT).abs().amax(axes, keepdim=True) + tiny(frames), atoms.norm(dim=-1, keepdim=True)
    shortest = (norms / norms.amax(1, keepdim=True)).where(norms > 0, 1).amin(1, keepdim=True)
    low, codes = (
        high * LIGHTEST * (ATOM_SPREAD * shortest).clamp(max=1),
        frames.new_zeros(*frames.shape[:2], atoms.shape[1]),
    )
    spent = torch.zeros_like(frames[..., 0], dtype=torch.long)
    prepared = Prepared(atoms)
    for _ in range(MOST_STEPS):
        penalty = low.sqrt() * high.sqrt()
        problem = Problem.of(frames, prepared, penalty, codes, nonnegative, tol / 10)
        result = problem.solve(partial(fastest, max_iter=max_iter))
        codes, spent = result.codes, spent + result.iterations
        norm = codes.abs().sum(axes, keepdim=True)
        met = ((norm - limit).abs() <= tol / 10 * limit) | (high <= (1 + tol / 10) * low)
        low, high = penalty.where((norm > limit) | met & (norm > 0), low), penalty.where((norm <= limit) | met, high)
        if met.all():
            break
    return SparseCode(codes, result.converged & met[..., 0], spent), low


def _formula(
    frames: Tensor, atoms: Tensor, limit: Tensor, guess: Tensor, codes: Tensor, axes: tuple[int, ...], nonnegative: bool
) -> Tensor:
    """On a support the codes are linear in the penalty, which gives the one that meets the limit in closed form."""
    for _ in range(MOST_NEWTON_STEPS):
        codes = settled(frames, atoms, guess.expand(*frames.shape[:2], 1), codes, nonnegative=nonnegative)
        signs = codes.sign()
        free, shrinkage = refit(frames, atoms, 0.0, signs, codes), solve_on(signs != 0, atoms.double(), signs)
        excess, slope = (signs * free).sum(axes, keepdim=True) - limit, (signs * shrinkage).sum(axes, keepdim=True)
        penalty = excess.clamp(min=0) / slope.where(slope > 0, 1)
        before, guess = guess, penalty.detach().where(penalty > 0, guess)
        if ((guess - before).abs() <= 1e-9 * before).all():
            break
    return free - penalty * shrinkage
