"""Basis pursuit: the sparsest exact representation in the ℓ1 sense."""

from dataclasses import dataclass
from enum import IntEnum
from functools import partial

import torch
from torch import Tensor

from sepkit.dsp.products import inner
from sepkit.dsp.tensors import real_tensor
from sepkit.errors import require
from sepkit.solvers.arguments import amount, count, without_autocast
from sepkit.solvers.implicit import differentiable_once, tracked
from sepkit.solvers.l1.lasso import lasso
from sepkit.solvers.layout import Layout
from sepkit.solvers.linear_programme.constraint import Constraint
from sepkit.solvers.linear_programme.interior import exact
from sepkit.solvers.linear_programme.projection import project_and_shrink
from sepkit.solvers.linear_programme.sensitivity import at_vertex, smoothed
from sepkit.solvers.prepared import Prepared
from sepkit.solvers.result import SparseCode

FIRST_ORDER_TOL = 1e-3
MOST_MISFIT = 1e-4
"""The share of a frame that converged codes may fail to rebuild, unless the tolerance is looser."""
WEIGHT_RANGE = 1e12
"""Once the weights are this much larger or smaller than the smoothing, only one of the two matters."""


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


@without_autocast
def basis_pursuit(
    frames: Tensor,
    atoms: Tensor | Prepared,
    *,
    weights: Tensor | float = 1.0,
    noise: Tensor | float = 0.0,
    smoothing: Tensor | float = 0.0,
    tol: float = 1e-7,
    max_iter: int | None = None,
    memory: int = 2**30,
) -> Pursuit:
    """Minimise ‖weights · codes‖₁ subject to codes @ atoms = frame (Chen, Donoho and Saunders 1998).

    The codes are differentiable with respect to `frames`, `atoms`, `weights`, `noise` and `smoothing`, implicitly:
    nothing is stored per iteration. A second derivative raises, except with `noise`. Atoms stacked as
    `kron(mixing column, dictionary)` are recognised, and solved faster.

    Args:
        frames: (..., n_frames, frame_size) signals, each coded on its own.
        atoms: (..., n_atoms, frame_size) dictionary, one atom per row. Leading axes broadcast.
            `Prepared` atoms are set up once for many calls.
        weights: Positive costs that broadcast against the codes.
        noise: Standard deviation of Gaussian noise in the frames. Above zero, the constraint gives way
            to the term ‖frame − codes @ atoms‖² / (2·noise²).
        smoothing: Above zero, add smoothing · ‖codes‖² / (2·‖frame‖). The exact codes stay on one vertex
            while the atoms' lengths change, and so give no gradient for that; these move.
        tol: Relative error of the objective. From 1e-3 up, a much faster first-order method is used.
            Without smoothing, its backward pass solves the exact programme.
        max_iter: Most steps for a frame.
        memory: Bytes of workspace; frames are solved in chunks that fit.
    """
    noisy, smooth = amount(noise, "noise") > 0, amount(smoothing, "smoothing") > 0
    tol, memory = amount(tol, "tol"), int(amount(memory, "memory"))
    require(tol > 0, "tol must be positive")
    require(not (noisy and smooth), "give noise or smoothing, not both")
    max_iter = count(max_iter, "max_iter") if max_iter else None
    prepared = Prepared.of(atoms)
    layout = Layout.of(frames, prepared.atoms, each_atom=False)
    costs = layout.fold(weights, "weights").double()
    require((costs > 0).all(), "weights must be positive")
    if noisy:
        penalty = real_tensor(noise, "noise").to(costs).reshape(()).square() * layout.unfold(costs)
        done, feasible = lasso(frames, atoms, penalty=penalty, tol=tol, max_iter=max_iter or 10_000), None
    else:
        costs = _relative(costs, layout, smoothing if smooth else None)
        result, feasible = _pursue(layout, prepared, costs, smooth, tol, max_iter, memory)
        done = layout.result(result)
    status = torch.where(done.converged, Status.OPTIMAL, Status.UNFINISHED)
    if feasible is not None:
        status = status.where(layout.unfold(feasible), Status.INFEASIBLE)
    return Pursuit(done.codes, status == Status.OPTIMAL, done.iterations, status)


def _relative(weights: Tensor, layout: Layout, smoothing: Tensor | float | None) -> Tensor:
    """Weights with the same minimiser at the layout's scale: beside a smoothing of 1, or else with a peak of 1."""
    peak = weights.amax(-1, keepdim=True)
    if smoothing is None:
        return weights / peak
    ratio = peak / real_tensor(smoothing, "smoothing").to(peak).reshape(())
    ratio = ratio if layout.scales is None else ratio * layout.scales[1]
    return weights / peak * ratio.clamp(1 / WEIGHT_RANGE, WEIGHT_RANGE)


def _pursue(
    layout: Layout, prepared: Prepared, weights: Tensor, smooth: bool, tol: float, max_iter: int | None, memory: int
) -> tuple[SparseCode, Tensor]:
    """The folded result, and which frames the atoms span."""
    frames, atoms, rough = layout.frames, layout.atoms, tol >= FIRST_ORDER_TOL
    wanted, dtype = tracked(frames, atoms, weights), frames.dtype if rough else torch.float64
    constraint = prepared.form(Constraint.of, atoms.detach(), dtype)
    # Without smoothing the codes are proportional to the frame, so the level needs no gradient of its own.
    level = (frames if smooth else frames.detach()).double().norm(dim=-1, keepdim=True)
    scaled = frames / torch.where(level > 0, level, 1)
    outside = scaled.detach() @ constraint.missing
    feasible = outside.norm(dim=-1) <= max(1e-9, 100 * torch.finfo(frames.dtype).eps)
    right = (scaled.detach() @ constraint.transform).to(dtype)
    costs = weights.detach().to(dtype)
    if rough or smooth:
        result = project_and_shrink(constraint, right, costs, smooth=smooth, tol=tol, max_iter=max_iter or 20_000)
    else:
        costs = costs.expand(-1, -1, atoms.shape[1])
        result = exact(constraint, right, costs, tol=tol, max_iter=max_iter or 60, memory=memory)
    codes = result.codes[..., : atoms.shape[1]]
    # The solvers judge the fit after whitening, which hides errors in the codes of atoms far longer than the rest.
    misfit = (inner(codes, atoms.detach().mT.to(codes)) - scaled.detach()).add_(outside).norm(dim=-1)
    converged = result.converged & (misfit <= max(tol, MOST_MISFIT))
    if wanted:
        if smooth:
            pullback = partial(smoothed, constraint=constraint, memory=memory, rough=rough)
        else:
            pullback = partial(at_vertex, constraint=None if rough else constraint, memory=memory)
        codes = differentiable_once(codes, "basis_pursuit", pullback, scaled, atoms, weights, result.codes)
    return SparseCode((codes * level.to(dtype)).to(frames.dtype), converged, result.iterations), feasible
