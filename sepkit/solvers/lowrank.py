"""Split a matrix of frames into a low-rank part and the rest (the semi-blind MCA paper, eqs. 2 to 4)."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from sepkit.dsp.tensors import real_tensor, tiny
from sepkit.errors import require
from sepkit.solvers.arguments import amount, count, without_autocast
from sepkit.solvers.implicit import differentiable_once, tracked
from sepkit.solvers.layout import LOSS, Layout, floating

STRIDE = 10


@dataclass(frozen=True)
class Split:
    """frames = low_rank + codes @ atoms, and the relative misfit after each ten steps."""

    low_rank: Tensor
    codes: Tensor
    misfits: list[float]
    converged: bool


@without_autocast
def truncated_svd(frames: Tensor, rank: int) -> Tensor:
    """The matrix of at most this rank that is nearest to (n_frames, frame_size) frames (Eckart and Young 1936).

    Differentiable once, also where singular values repeat, as those of silent frames do.
    """
    (frames, level), rank = _matrix(frames), count(rank, "rank")
    wanted = tracked(frames)
    left, values, right = torch.linalg.svd(frames.detach() / level, full_matrices=False)
    nearest = left[:, :rank] * values[:rank] @ right[:rank] * level
    if not wanted:
        return nearest

    def pullback(gradient: Tensor, frames: Tensor) -> tuple[Tensor, ...]:
        with torch.enable_grad():
            matrix = (frames.double() / level).requires_grad_()
            return torch.autograd.grad(_shrink_singular_values(matrix, 0.0, rank), matrix, gradient.double())

    return differentiable_once(nearest, "truncated_svd", pullback, frames)


def _matrix(frames: Tensor) -> tuple[Tensor, Tensor]:
    """Checked frames, and the power of two that brings their peak to between 1 and 2 without rounding."""
    frames = floating(frames, "frames")
    require(frames.ndim == 2, f"frames have shape {tuple(frames.shape)}, but must be a matrix")
    peak = frames.detach().abs().amax() if frames.numel() else frames.new_zeros(())
    require(peak.isfinite(), "frames contain NaN or infinity")
    return frames, (peak / (2 * peak.frexp().mantissa)).nan_to_num(1)


def _shrink_singular_values(matrix: Tensor, by: Tensor | float, rank: int | None = None) -> Tensor:
    """Lower the singular values, and keep the `rank` greatest. Only the first derivative is right."""
    if len(matrix) < matrix.shape[1]:
        return _shrink_singular_values(matrix.T, by, rank).T
    gram = matrix.T @ matrix
    squares, vectors = torch.linalg.eigh(gram.detach())
    roots = squares.clamp(min=tiny(squares)).sqrt()
    gains = (1 - by / roots).clamp(min=0)
    if rank is not None:
        gains[:-rank] = 0
    if not gram.requires_grad:
        return matrix @ (vectors * gains @ vectors.T)
    # The gains' divided differences (Daleckii and Krein), in a form that stays finite where values repeat.
    gaps, kept = squares[:, None] - squares, gains > 0
    across = torch.where(gaps.abs() > 1e-14 * squares[-1], (gains[:, None] - gains) / gaps, 0)
    slopes = torch.where(kept[:, None] & kept, by / (roots[:, None] * roots * (roots[:, None] + roots)), across)
    return matrix @ (vectors @ (gains.diag() + slopes * (vectors.T @ (gram - gram.detach()) @ vectors)) @ vectors.T)


@without_autocast
def low_rank_plus_sparse(
    frames: Tensor,
    atoms: Tensor | None = None,
    *,
    penalty: Tensor | float | None = None,
    tol: float = 1e-4,
    max_iter: int = 500,
) -> Split:
    """Minimise ‖L‖_* + penalty·‖codes‖₁ subject to frames = L + codes @ atoms, by linearised ADMM.

    Without atoms this is robust PCA (Candès et al. 2011); with them, the problem of Mardani et al. (2013).
    Both parts are differentiable once, implicitly, with respect to `frames`, `atoms` and `penalty`.

    Args:
        frames: (n_frames, frame_size).
        atoms: (n_atoms, frame_size), or None for the identity.
        penalty: By default 1 / √max(n_frames, frame_size).
        tol: Relative misfit and change at which to stop.
        max_iter: Most steps, of the solver and of its backward pass.
    """
    (frames, peak), tol, max_iter = _matrix(frames), amount(tol, "tol"), count(max_iter, "max_iter")
    penalty = max(*frames.shape, 1) ** -0.5 if penalty is None else penalty
    amount(penalty, "penalty")
    target, cost = frames.double() / peak, real_tensor(penalty, "penalty").to(frames.device, torch.float64).reshape(())
    level = target.detach().norm().clamp(min=1)
    inputs, length = [target / level, cost], 1.0
    if atoms is not None:
        basis = real_tensor(atoms, "atoms").to(target)
        require(basis.ndim == 2, f"atoms have shape {tuple(basis.shape)}, but must be a matrix")
        Layout.of(target[:0], basis)  # for its checks
        length = float(torch.linalg.matrix_norm(basis.detach(), 2)) or 1.0
        inputs = [inputs[0], cost / length, basis / length]
    wanted = tracked(*inputs)
    parts, state, misfits = _iterate(*(x.detach() for x in inputs), tol=tol, max_iter=max_iter)
    if wanted:
        pullback = partial(_pullback, state=state, tol=tol, max_iter=max_iter)
        parts = differentiable_once(parts, "low_rank_plus_sparse", pullback, *inputs)
    low, codes = (parts * level).split([frames.shape[1], state[0].shape[1]], 1)
    low, scaled = (low * peak).to(frames), (codes * (peak.double() / length)).to(frames)
    held = low.isfinite().all() & ((scaled.double() / peak * length - codes).norm() <= LOSS * level)
    return Split(low, scaled, misfits, bool(misfits and misfits[-1] <= tol and held))


def _softness(target: Tensor) -> float:
    """ADMM's step. It needs no gradient, since the answer does not depend on it."""
    return 4 * float(target.detach().abs().mean()) + tiny(target)


def _step(
    softness: float, codes: Tensor, dual: Tensor, sparse: Tensor, target: Tensor, cost: Tensor, *basis: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The next low-rank part, codes, dual and sparse part, given a basis of spectral norm 1 or none."""
    aim = target - sparse + dual
    low = _shrink_singular_values(aim, softness)
    moved, threshold = codes + ((aim - low) @ basis[0].T if basis else aim - low), softness * cost
    codes = moved - moved.minimum(threshold).maximum(-threshold)
    sparse = codes @ basis[0] if basis else codes
    return low, codes, dual + target - low - sparse, sparse


def _iterate(*inputs: Tensor, tol: float, max_iter: int) -> tuple[Tensor, tuple[Tensor, Tensor], list[float]]:
    """The low-rank part joined to the codes; the last codes and dual; and the misfits."""
    target, _, *basis = inputs
    codes, misfits = target.new_zeros(len(target), len(basis[0]) if basis else target.shape[1]), []
    sparse, dual, softness = torch.zeros_like(target), torch.zeros_like(target), _softness(target)
    for steps in range(1, max_iter + 1):
        before = sparse
        low, codes, dual, sparse = _step(softness, codes, dual, sparse, *inputs)
        if steps % STRIDE == 0:
            misfits.append(float(torch.maximum((target - low - sparse).norm(), (sparse - before).norm())))
            if misfits[-1] <= tol:
                break
    return torch.cat([low, codes], 1), (codes, dual), misfits


@torch.enable_grad()
def _pullback(
    gradient: Tensor, *inputs: Tensor, state: tuple[Tensor, Tensor], tol: float, max_iter: int
) -> tuple[Tensor, ...]:
    """Pass the gradient back through the last step again and again, until nothing is left (Christianson 1994)."""
    codes, dual, *given = (x.detach().requires_grad_() for x in (*state, *inputs))
    low, *after, _ = _step(_softness(given[0]), codes, dual, codes @ given[2] if given[2:] else codes, *given)
    gradient = gradient.detach()
    parts = torch.cat([low, after[0]], 1)
    left = torch.autograd.grad(parts, (codes, dual), gradient, retain_graph=True)
    total = [torch.zeros_like(x) for x in left]
    for steps in range(1, max_iter + 1):
        total = [x.add_(more) for x, more in zip(total, left, strict=True)]
        left = torch.autograd.grad(after, (codes, dual), left, retain_graph=True)
        if steps % STRIDE == 0 and left[0].norm() + left[1].norm() <= tol * gradient.norm():
            break
    return torch.autograd.grad([parts, *after], given, [gradient, *total])
