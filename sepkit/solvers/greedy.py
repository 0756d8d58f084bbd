"""Orthogonal matching pursuit, and least squares on a chosen support."""

import torch
from torch import Tensor

from sepkit.dsp.products import inner
from sepkit.dsp.tensors import argmax_, chunk_rows, tiny, weighted_rows
from sepkit.errors import require
from sepkit.solvers.arguments import count, without_autocast
from sepkit.solvers.implicit import differentiable_as, tracked
from sepkit.solvers.layout import Layout
from sepkit.solvers.refit import refit
from sepkit.solvers.result import SparseCode


@without_autocast
def omp(frames: Tensor, atoms: Tensor, *, n_nonzero: int) -> SparseCode:
    """Approximate each frame by greedily chosen atoms (Pati et al. 1993), on the Gram matrix.

    Atoms are compared at norm 1. A frame stops early once no atom can improve it. The codes carry the
    derivatives, of every order, of least squares on the chosen atoms.

    Args:
        frames: (..., n_frames, frame_size) signals, each coded on its own.
        atoms: (..., n_atoms, frame_size) dictionary, one atom per row. Leading axes broadcast.
        n_nonzero: Most atoms that one frame may use.
    """
    layout, n_nonzero = Layout.of(frames, atoms), count(n_nonzero, "n_nonzero")
    n_groups, n_atoms, size = layout.atoms.shape
    require(n_nonzero <= n_atoms, f"n_nonzero is {n_nonzero}, but must be from 1 to the {n_atoms} atoms")
    wanted, frames, atoms = tracked(layout.frames, layout.atoms), layout.frames.detach(), layout.atoms.detach()
    norms = atoms.norm(dim=-1, keepdim=True).clamp(min=tiny(atoms))
    directions = atoms / norms
    gram = directions @ directions.mT
    codes = frames.new_zeros(*frames.shape[:2], n_atoms)
    step = max(1, 3 * chunk_rows(n_atoms, codes) // max(n_groups, 1))
    counts = []
    for part, out in zip(frames.split(step, 1), codes.split(step, 1), strict=True):
        support, values = _pursue(inner(part, directions), gram, min(n_nonzero, size))
        out.scatter_add_(-1, support, values / norms.mT.expand_as(out).gather(-1, support))
        counts.append((values != 0).sum(-1))
    used = torch.cat(counts, 1)
    if wanted:
        codes = differentiable_as(codes, _least_squares, layout.frames, layout.atoms, codes)
    return layout.result(SparseCode(codes, torch.ones_like(used, dtype=torch.bool), used))


def _least_squares(frames: Tensor, atoms: Tensor, codes: Tensor) -> Tensor:
    return refit(frames, atoms, 0.0, codes.sign())


@torch.inference_mode()
def _pursue(pull: Tensor, gram: Tensor, n_steps: int) -> tuple[Tensor, Tensor]:
    """Support and values, each (n_groups, n_frames, n_steps), by growing an inverse Cholesky factor."""
    n_groups, n_frames, n_atoms = pull.shape
    shape, eps = (n_groups, n_frames, n_steps), torch.finfo(pull.dtype).eps
    base = (n_atoms * torch.arange(n_groups, device=pull.device)).repeat_interleave(n_frames)
    pull, gram = pull.flatten(0, 1), gram.flatten(0, 1)
    # Frames lie along the last axis, so that the small triangular products vectorise across them.
    rows = base.repeat(n_steps, 1)
    values, inverse = pull.new_zeros(n_steps, len(pull)), pull.new_zeros(n_steps, n_steps, len(pull))
    left, spare = pull, torch.empty_like(pull)
    for k in range(n_steps):
        chosen = argmax_(torch.abs(left, out=spare))[:, 0]
        pulled = left.gather(-1, chosen[:, None])[:, 0]
        strength = pulled.abs()
        if k == 0:
            floor = 16 * eps * strength
        rows[k] += chosen
        known = inverse[:k, :k]
        within = (known * gram.flatten()[rows[:k] * n_atoms + chosen]).sum(1)
        novel = 1 - within.square().sum(0)
        scale = torch.where((novel > 16 * eps) & (strength > floor), novel.rsqrt(), 0)
        inverse[k, :k], inverse[k, k] = (known * within[:, None]).sum(0) * -scale, scale
        values.addcmul_(inverse[k], scale * pulled)
        if k < n_steps - 1:
            left = weighted_rows(gram, rows[: k + 1].T, -values[: k + 1].T.contiguous()).add_(pull)
    return (rows - base).T.reshape(shape), values.T.reshape(shape)


@without_autocast
def debias(frames: Tensor, atoms: Tensor, codes: Tensor, *, penalty: Tensor | float = 0.0) -> Tensor:
    """Refit the non-zero codes by least squares, undoing the lasso's shrinkage. Differentiable.

    Minimises ½‖frame − c @ atoms‖² + (penalty · sign(codes)) · c over the support of `codes`. Repeated
    atoms share their value. With the lasso's own penalty, the result is the lasso's solution again.
    """
    layout = Layout.of(frames, atoms)
    signs = layout.fold(codes, "codes").detach().sign().expand(-1, -1, layout.atoms.shape[1])
    cost = layout.scaled_penalty(layout.fold(penalty, "penalty")).where(signs != 0, 0)
    answer, held = layout.restored(refit(layout.frames, layout.atoms, cost, signs).to(layout.frames))
    require(held is None or held.all(), f"at this scale the codes do not fit in {answer.dtype}")
    return layout.unfold(answer)
