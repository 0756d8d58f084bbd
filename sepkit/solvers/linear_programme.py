"""Basis pursuit: the sparsest exact representation in the ℓ1 sense, and its derivative."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from sepkit.errors import require
from sepkit.solvers.constraint import Constraint, solve
from sepkit.solvers.greedy import debias
from sepkit.solvers.interior import interior_point, pool_size, vertex
from sepkit.solvers.lasso import lasso
from sepkit.solvers.layout import Layout
from sepkit.solvers.projection import project_and_shrink
from sepkit.solvers.result import SparseCode

FIRST_ORDER_TOL = 1e-3


class Status(IntEnum):
    """How a frame's programme ended."""

    OPTIMAL = 0
    INFEASIBLE = 1
    """The atoms do not span the frame; the codes are optimal for the part that they do span."""
    UNFINISHED = 2


@dataclass(frozen=True)
class Pursuit(SparseCode):
    """A `SparseCode` with a (..., n_frames) `Status`. A frame has converged when it is `OPTIMAL`."""

    status: Tensor


def basis_pursuit(
    frames: Tensor,
    atoms: Tensor,
    *,
    weights: Tensor | float = 1.0,
    noise: float = 0.0,
    smoothing: float = 0.0,
    tol: float = 1e-7,
    max_iter: int | None = None,
    memory: int = 2**30,
) -> Pursuit:
    """Minimise ‖weights · codes‖₁ subject to codes @ atoms = frame (Chen, Donoho and Saunders 1998).

    The codes are differentiable with respect to `frames` and `atoms`, implicitly: nothing is stored
    per iteration. Atoms stacked as `kron(mixing column, dictionary)` are recognised, and solved faster.

    Args:
        frames: (..., n_frames, frame_size) signals, each coded on its own.
        atoms: (..., n_atoms, frame_size) dictionary, one atom per row. Leading axes broadcast.
        weights: Positive costs that broadcast against the codes. They get no gradient.
        noise: Standard deviation of Gaussian noise in the frames. Above zero, the constraint gives way
            to the term ‖frame − codes @ atoms‖² / (2·noise²).
        smoothing: Above zero, add smoothing · ‖codes‖² / (2·‖frame‖). The exact codes stay on one vertex
            while the atoms' lengths change, and so give no gradient for that; these move.
        tol: Relative error of the objective. From 1e-3 up, a much faster first-order method is used,
            unless the gradient of the unsmoothed programme is wanted.
        max_iter: Most steps for a frame.
        memory: Bytes of workspace; frames are solved in chunks that fit.
    """
    layout = Layout.of(frames, atoms)
    frames, atoms = layout.frames, layout.atoms
    weights = layout.fold(weights, "weights").detach().expand(-1, -1, atoms.shape[1])
    require((weights > 0).all(), "weights must be positive")
    require(min(noise, smoothing) >= 0 < tol, "noise and smoothing must not be negative, and tol must be positive")
    require(not (noise and smoothing), "give noise or smoothing, not both")
    tracked = torch.is_grad_enabled() and (frames.requires_grad or atoms.requires_grad)
    if noise:
        penalty = noise**2 * weights
        result = lasso(frames, atoms, penalty=penalty, tol=tol, max_iter=max_iter or 10_000)
        codes = debias(frames, atoms, result.codes, penalty=penalty) if tracked else result.codes
        feasible = torch.ones_like(result.converged)
    else:
        rough = tol >= FIRST_ORDER_TOL and bool(smoothing or not tracked)
        dtype = frames.dtype if rough else torch.float64
        constraint = Constraint.of(atoms.detach(), dtype)
        level = frames.double().norm(dim=-1, keepdim=True)
        scaled = frames / torch.where(level > 0, level, 1)
        outside = (scaled.detach() @ constraint.missing).norm(dim=-1)
        feasible = outside <= max(1e-9, 100 * torch.finfo(frames.dtype).eps)
        right, weights = (scaled.detach() @ constraint.transform).to(dtype), weights.to(dtype)
        chunk = max(1, pool_size(constraint, right, memory) // max(len(right), 1))
        if rough or smoothing:
            result = project_and_shrink(
                constraint, right, weights, smoothing=smoothing, tol=tol, max_iter=max_iter or 20_000
            )
        else:
            result = _exact(constraint, right, weights, tol, max_iter or 60, memory, chunk)
        codes = result.codes[..., : atoms.shape[1]]
        if tracked:
            codes = _Implicit.apply(scaled.to(dtype), atoms.to(dtype), constraint, result.codes, 0 if rough else chunk)
        codes = (codes * level.to(dtype)).to(frames.dtype)
    status = torch.where(feasible, torch.where(result.converged, Status.OPTIMAL, Status.UNFINISHED), Status.INFEASIBLE)
    done = layout.result(replace(result, codes=codes, converged=status == Status.OPTIMAL))
    return Pursuit(done.codes, done.converged, done.iterations, layout.unfold(status))


def _exact(
    constraint: Constraint, right: Tensor, weights: Tensor, tol: float, max_iter: int, memory: int, chunk: int
) -> SparseCode:
    """The codes on a vertex, followed by their slope and by zeros: at a vertex the multipliers have no effect."""
    weights = weights / weights.mean(-1, keepdim=True)
    result = interior_point(constraint, right, weights, tol=tol, max_iter=max_iter, memory=memory)
    for own, weight, answer in zip(*(x.split(chunk, 1) for x in (right, weights, result.codes)), strict=True):
        if own.numel():
            answer.copy_(torch.cat(vertex(constraint, own, weight, *answer.chunk(2, -1)), -1))
    return replace(result, codes=torch.cat([result.codes, torch.zeros_like(right)], -1))


class _Implicit(torch.autograd.Function):
    """Differentiates the optimality conditions codes = φ(y @ Aᵀ) and codes @ A = x.

    `answer` holds the codes, the slope φ′ and the multipliers y. `chunk` is how many frames to factorise
    at once, or 0 for a rough solve.
    """

    @staticmethod
    def forward(ctx: Any, frames: Tensor, atoms: Tensor, constraint: Constraint, answer: Tensor, chunk: int) -> Tensor:
        ctx.save_for_backward(*answer.split([atoms.shape[1], atoms.shape[1], atoms.shape[2]], -1))
        ctx.constraint, ctx.chunk = constraint, chunk
        return answer[..., : atoms.shape[1]].clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (codes, slope, dual), constraint = ctx.saved_tensors, ctx.constraint
        right, back = constraint.synthesize(slope * gradient), constraint.transform.mT.to(gradient)
        if ctx.chunk:
            pieces = zip(slope.split(ctx.chunk, 1), right.split(ctx.chunk, 1), strict=True)
            adjoint = torch.cat([solve(constraint.factor(own, 1e-14), part) for own, part in pieces], 1).nan_to_num_(
                0, 0, 0
            )
        else:
            adjoint = constraint.solve_roughly(slope, right)
        spare = slope * (gradient - constraint.analyze(adjoint))
        return adjoint @ back, (spare.mT @ dual - codes.mT @ adjoint) @ back, None, None, None
