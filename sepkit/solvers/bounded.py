"""Least squares under a bound on the ℓ1 norm, as a search for the penalty that meets it."""

from collections.abc import Callable

import torch
from torch import Tensor

from sepkit.errors import require
from sepkit.solvers.layout import Layout
from sepkit.solvers.result import SparseCode

MOST_STEPS = 40


def within_bound(
    solve: Callable[..., SparseCode], frames: Tensor, atoms: Tensor, bound: Tensor | float, *, shared: bool, tol: float
) -> SparseCode:
    """Minimise ½‖frame − codes @ atoms‖² subject to ‖codes‖₁ ≤ bound, for each frame or `shared` by a group's.

    The norm of the lasso's codes falls as the penalty rises, so bisection finds the penalty.
    """
    layout = Layout.of(frames, atoms)
    frames, atoms, axes = layout.frames.double(), layout.atoms.double(), (1, 2) if shared else (2,)
    limit = layout.fold(bound, "bound")
    require(limit.shape[-1] == 1 and (limit >= 0).all(), "bound must be one number, or one per frame, and not negative")
    limit, high = limit.amax(axes, keepdim=True), (frames @ atoms.mT).abs().amax(axes, keepdim=True) + 1e-300
    low, codes = high * 1e-7, frames.new_zeros(*frames.shape[:2], atoms.shape[1])
    spent = torch.zeros_like(frames[..., 0], dtype=torch.long)
    for _ in range(MOST_STEPS):
        penalty = (low * high).sqrt()
        result = solve(frames, atoms, penalty=penalty, initial=codes, tol=tol / 10)
        codes, spent = result.codes, spent + result.iterations
        norm = codes.abs().sum(axes, keepdim=True)
        settled = ((norm - limit).abs() <= tol / 10 * limit) | (high <= (1 + tol / 10) * low)
        if settled.all():
            break
        low, high = penalty.where((norm > limit) | settled, low), penalty.where((norm <= limit) | settled, high)
    codes = codes * (limit / norm).nan_to_num(0).clamp(max=1)
    return layout.result(SparseCode(codes.to(layout.frames), result.converged & settled[..., 0], spent))
