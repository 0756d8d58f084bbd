"""The entry point for ℓ1-penalised coding."""

from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from sepkit.errors import InputError
from sepkit.kernels import dot, inner
from sepkit.solvers.active_set import MOST_ATOMS, active_set
from sepkit.solvers.arguments import count, without_autocast
from sepkit.solvers.bounded import within_bound
from sepkit.solvers.choice import fastest
from sepkit.solvers.minimiser import minimise
from sepkit.solvers.problem import Problem
from sepkit.solvers.result import SparseCode

ROUGH_STEPS = 12


class Coder(Protocol):
    """What the methods and the learner need of `lasso`, `ista` or `fista`."""

    def __call__(
        self, frames: Tensor, atoms: Tensor, *, penalty: Tensor | float, initial: Tensor | None = ..., tol: float = ...
    ) -> SparseCode: ...


@without_autocast
def lasso(
    frames: Tensor,
    atoms: Tensor,
    *,
    penalty: Tensor | float | None = None,
    bound: Tensor | float | None = None,
    shared_bound: bool = False,
    initial: Tensor | None = None,
    nonnegative: bool = False,
    tol: float = 1e-3,
    max_iter: int = 10_000,
) -> SparseCode:
    """Minimise ½‖frame − codes @ atoms‖² + ‖penalty · codes‖₁ for each frame, by the fastest solver.

    Frames with sparse codes are solved exactly by an active set, and the others by ADMM. A warm start or a
    loose tolerance goes to ADMM alone, which then needs few steps.

    The codes carry the exact minimiser's derivatives, of every order, with respect to `frames`, `atoms` and
    `penalty` or `bound`. Nothing is stored per step.

    Args:
        frames: (..., n_frames, frame_size) signals, each coded on its own.
        atoms: (..., n_atoms, frame_size) dictionary, one atom per row. Leading axes broadcast.
        penalty: A number, or a tensor that broadcasts against the codes: (n_atoms,) gives one per
            atom, and (n_frames, 1) one per frame.
        bound: Instead of a penalty, keep each frame's ‖codes‖₁ within this.
        shared_bound: The bound holds for all of a dictionary's frames together, as in eqs. 5 and 6 of the
            semi-blind MCA paper.
        initial: Codes to start from.
        nonnegative: Allow no code below zero.
        tol: A frame stops when its objective is estimated to be within this share of the optimum, and its
            duality gap proves it within 1 to 12 times that: 1 for up to 3 active atoms, 12 from 36 on.
        max_iter: Most steps for a frame.
    """
    max_iter = count(max_iter, "max_iter")
    if bound is not None and penalty is None:
        return within_bound(
            frames, atoms, bound, shared=shared_bound, nonnegative=nonnegative, tol=tol, max_iter=max_iter
        )
    if penalty is None or bound is not None:
        raise InputError("give lasso either a penalty or a bound")
    problem = Problem.of(frames, atoms, penalty, initial, nonnegative, tol)
    return minimise(problem, *fastest(problem, max_iter))


@torch.no_grad()
@without_autocast
def rough_lasso(frames: Tensor, atoms: Tensor, *, penalty: float, tol: float) -> Tensor:
    """Codes good enough to learn from: those of a dozen active-set steps, unless most frames need many more."""
    if atoms.shape[-2] <= MOST_ATOMS:
        problem = Problem.of(frames, atoms, penalty, None, False, tol)
        codes = problem.solve(partial(active_set, max_iter=ROUGH_STEPS, patient=True)).codes
        left = frames - inner(codes, atoms.mT)
        if inner(left, atoms).abs_().amax(-1).median() < 1.5 * penalty:
            worse = dot(left, left) + 2 * penalty * codes.abs().sum(-1, keepdim=True) > dot(frames, frames)
            return codes.masked_fill_(worse, 0)
    return lasso(frames, atoms, penalty=penalty, tol=tol).codes
