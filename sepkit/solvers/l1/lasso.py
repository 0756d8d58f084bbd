"""The entry point for ℓ1-penalised coding."""

from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from sepkit.errors import InputError
from sepkit.solvers.arguments import count, without_autocast
from sepkit.solvers.l1.bounded import within_bound
from sepkit.solvers.l1.choice import fastest
from sepkit.solvers.l1.minimiser import minimise
from sepkit.solvers.l1.problem import Problem
from sepkit.solvers.prepared import Prepared
from sepkit.solvers.result import SparseCode


class Coder(Protocol):
    """What the methods and the learner need of `lasso`, `ista` or `fista`."""

    def __call__(
        self,
        frames: Tensor,
        atoms: Tensor | Prepared,
        *,
        penalty: Tensor | float,
        initial: Tensor | None = ...,
        tol: float = ...,
    ) -> SparseCode: ...


@without_autocast
def lasso(
    frames: Tensor,
    atoms: Tensor | Prepared,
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

    On the CPU, frames are solved exactly by a compiled active set, and those with hundreds of non-zero codes by
    ADMM. On other devices all are solved by ADMM.

    The codes carry the exact minimiser's derivatives, of every order, with respect to `frames`, `atoms` and
    `penalty` or `bound`. Nothing is stored per step.

    Args:
        frames: (..., n_frames, frame_size) signals, each coded on its own.
        atoms: (..., n_atoms, frame_size) dictionary, one atom per row. Leading axes broadcast.
            Under a penalty, `Prepared` atoms are set up once for many calls.
        penalty: A number, or a tensor that broadcasts against the codes: (n_atoms,) gives one per
            atom, and (n_frames, 1) one per frame.
        bound: Instead of a penalty, keep each frame's ‖codes‖₁ within this.
        shared_bound: The bound holds for all of a dictionary's frames together, as in eqs. 5 and 6 of the
            semi-blind MCA paper.
        initial: Codes to start from.
        nonnegative: Allow no code below zero.
        tol: A frame stops when its objective is proved to be within this share of the optimum. Under ADMM, one with
            over 128 active atoms stops when it is estimated to be, and proved to be within 12 times that.
        max_iter: Most steps for a frame.

    Examples:
        In an orthonormal basis, the lasso is soft thresholding:

        >>> lasso(torch.tensor([[3.0, -0.5, -2.0]]), torch.eye(3), penalty=1.0).codes.round(decimals=2).tolist()
        [[2.0, 0.0, -1.0]]
    """
    max_iter = count(max_iter, "max_iter")
    if bound is not None and penalty is None:
        return within_bound(
            frames,
            Prepared.of(atoms).atoms,
            bound,
            shared=shared_bound,
            nonnegative=nonnegative,
            tol=tol,
            max_iter=max_iter,
        )
    if penalty is None or bound is not None:
        raise InputError("give lasso either a penalty or a bound")
    problem = Problem.of(frames, atoms, penalty, initial, nonnegative, tol)
    return minimise(problem, partial(fastest, max_iter=max_iter))


@torch.no_grad()
def rough_lasso(
    frames: Tensor,
    atoms: Tensor | Prepared,
    *,
    penalty: Tensor | float,
    initial: Tensor | None = None,
    tol: float = 0.05,
) -> SparseCode:
    """Codes good enough to learn from."""
    return lasso(frames, atoms, penalty=penalty, initial=initial, tol=tol)
