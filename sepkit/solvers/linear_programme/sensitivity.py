"""The derivative of basis pursuit, from its optimality conditions codes = φ(y @ Aᵀ, weights) and codes @ A = x.

Each pullback takes the codes' gradient, the frames x, the atoms A, the weights and the solver's answer.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from sepkit.solvers.linear_programme.constraint import Constraint, solve
from sepkit.solvers.linear_programme.interior import exact, pool_size
from sepkit.solvers.rounds import front, take

FIRST = (1e-7, 1.0)
FURTHER = ((1e-7, 1e-4), (1e-10, 1.0))
"""Tolerances, and the share of the largest code at which to `_clip`. The interior point misses its vertex where
one code is too small for it to see, which clipping mends, or where two vertices tie within its tolerance."""
MOST_STEPS = 60


def at_vertex(
    gradient: Tensor,
    frames: Tensor,
    atoms: Tensor,
    weights: Tensor,
    answer: Tensor,
    *,
    constraint: Constraint | None,
    memory: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Of the exact programme. Frames whose answer is not a vertex are first solved further.

    `answer` holds the codes and their slope φ′; or, after a rough solve, which has no `constraint`, only the codes.
    """
    rough, constraint = constraint is None, constraint or Constraint.of(atoms)
    answer = torch.cat([answer, torch.full_like(answer, 0.5)], -1).double() if rough else answer.clone()
    right, (codes, slope) = frames @ constraint.transform, answer.chunk(2, -1)
    for tol, share in (FIRST,) * rough + FURTHER:
        between = ~_is_vertex(slope)
        if not (rows := front(between)).numel():
            break
        own, excess = _clip(constraint, take(right, rows), take(codes, rows), share)
        costs = take(weights, rows).expand(-1, -1, atoms.shape[1])
        found, steep = exact(constraint, own, costs, tol=tol, max_iter=MOST_STEPS, memory=memory).codes.chunk(2, -1)
        sound = _is_vertex(steep) & ((excess == 0) | (found * excess > 0)).all(-1)
        better = take(between, rows) & (sound | ((tol, share) == FIRST))
        joined = torch.cat([found * share + excess, steep], -1)
        answer.flatten(0, 1)[rows] = joined.where(better[..., None], take(answer, rows))
    on_frames, on_atoms, _ = _pull(gradient.double(), frames, constraint, codes, slope, _solver(constraint, memory))
    # A vertex stays where it is while the weights change a little.
    return on_frames, on_atoms, torch.zeros_like(weights)


def _is_vertex(slope: Tensor) -> Tensor:
    return ((slope == 0) | (slope == 1)).all(-1)


def _clip(constraint: Constraint, right: Tensor, codes: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """Right-hand sides less the codes' excess over a share of the largest, divided by that share; and the excess.

    Shortening codes without turning them leaves the optimal support as it is, and brings the small ones into view.
    """
    limit = share * codes.abs().amax(-1, keepdim=True)
    excess = codes - codes.clamp(-limit, limit)
    return (right - constraint.synthesize(excess)) / share, excess


def smoothed(
    gradient: Tensor,
    frames: Tensor,
    atoms: Tensor,
    weights: Tensor,
    answer: Tensor,
    *,
    constraint: Constraint,
    memory: int,
    rough: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Of the programme with ½‖codes‖² added. `answer` holds the codes, their slope φ′ and the multipliers y."""
    codes, slope, dual = answer.split([atoms.shape[1], atoms.shape[1], atoms.shape[2]], -1)
    solver = constraint.solve_roughly if rough else _solver(constraint, memory)
    on_frames, on_atoms, spare = _pull(gradient, frames, constraint, codes, slope, solver)
    on_atoms += spare.mT @ dual @ constraint.transform.mT.to(dual)
    return on_frames, on_atoms, -spare * codes.sign()


def _pull(
    gradient: Tensor,
    frames: Tensor,
    constraint: Constraint,
    codes: Tensor,
    slope: Tensor,
    solver: Callable[[Tensor, Tensor], Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the frames and of the atoms at fixed multipliers, and that of φ's argument."""
    adjoint, transform = solver(slope, constraint.synthesize(slope * gradient)), constraint.transform.to(gradient)
    on_frames = adjoint @ transform.mT
    on_atoms = -codes.mT @ on_frames
    if constraint.idle.any():  # the atoms' span turns towards what it misses of a frame
        on_atoms += constraint.least_norm(on_frames @ transform).mT @ (frames @ constraint.missing).to(gradient)
    return on_frames, on_atoms, slope * (gradient - constraint.analyze(adjoint))


def _solver(constraint: Constraint, memory: int) -> Callable[[Tensor, Tensor], Tensor]:
    """Solves with `atoms.mT @ diag(slope) @ atoms`, for as many frames at once as fit the memory."""

    def solver(slope: Tensor, right: Tensor) -> Tensor:
        chunk = max(1, pool_size(constraint, right, memory) // max(len(right), 1))
        pieces = zip(slope.split(chunk, 1), right.split(chunk, 1), strict=True)
        return torch.cat([solve(constraint.factor(own, 1e-14), part) for own, part in pieces], 1).nan_to_num_(0, 0, 0)

    return solver
