"""Split a matrix of frames into a low-rank part and the rest (the semi-blind MCA paper, eqs. 2 to 4)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.errors import require
from sepkit.kernels import tiny


@dataclass(frozen=True)
class Split:
    """frames = low_rank + codes @ atoms, and the relative misfit after each ten steps."""

    low_rank: Tensor
    codes: Tensor
    misfits: list[float]
    converged: bool


def truncated_svd(frames: Tensor, rank: int) -> Tensor:
    """The matrix of at most this rank that is nearest to (n_frames, frame_size) frames (Eckart and Young 1936)."""
    require(rank >= 1, f"rank is {rank}, but must be at least 1")
    left, values, right = torch.linalg.svd(frames, full_matrices=False)
    return left[:, :rank] * values[:rank] @ right[:rank]


def _shrink_singular_values(matrix: Tensor, amount: Tensor) -> Tensor:
    if len(matrix) < matrix.shape[1]:
        return _shrink_singular_values(matrix.T, amount).T
    squares, vectors = torch.linalg.eigh(matrix.T @ matrix)
    return matrix @ (vectors * (1 - amount * squares.clamp(min=tiny(squares)).rsqrt()).clamp(min=0) @ vectors.T)


def low_rank_plus_sparse(
    frames: Tensor, atoms: Tensor | None = None, *, penalty: float | None = None, tol: float = 1e-4, max_iter: int = 500
) -> Split:
    """Minimise ‖L‖_* + penalty·‖codes‖₁ subject to frames = L + codes @ atoms, by linearised ADMM.

    Without atoms this is robust PCA (Candès et al. 2011); with them, the problem of Mardani et al. (2013).

    Args:
        frames: (n_frames, frame_size).
        atoms: (n_atoms, frame_size), or None for the identity.
        penalty: By default 1 / √max(n_frames, frame_size).
        tol: Relative misfit and change at which to stop.
        max_iter: Most steps.
    """
    level = frames.double().norm() + 1e-300
    target, basis = frames.double() / level, None if atoms is None else atoms.double()
    penalty = max(frames.shape) ** -0.5 if penalty is None else penalty
    step = 1.0 if basis is None else float(torch.linalg.matrix_norm(basis, 2)) ** -2
    softness = 4 * target.abs().mean() + tiny(target)
    threshold, misfits = float(softness) * penalty * step, []
    codes = target.new_zeros(len(target), target.shape[1] if basis is None else len(basis))
    sparse, dual = torch.zeros_like(target), torch.zeros_like(target)
    for count in range(1, max_iter + 1):
        low, before = _shrink_singular_values(target - sparse + dual, softness), sparse
        pull = target - low - sparse + dual
        codes = functional.softshrink(codes + step * (pull if basis is None else pull @ basis.T), threshold)
        sparse = codes if basis is None else codes @ basis
        dual += (misfit := target - low - sparse)
        if count % 10 == 0:
            misfits.append(float(torch.maximum(misfit.norm(), (sparse - before).norm())))
            if misfits[-1] <= tol:
                break
    return Split((low * level).to(frames), (codes * level).to(frames), misfits, bool(misfits and misfits[-1] <= tol))
