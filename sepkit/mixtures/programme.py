"""Separate frames of a mixture by one linear programme over all sources' dictionaries (the paper's §4)."""

import torch
from torch import Tensor

from sepkit.convoy import shared
from sepkit.solvers import basis_pursuit


@shared
def _pursue(frames: Tensor, atoms: Tensor, tol: float, smoothing: float, noise: float) -> tuple[Tensor, Tensor]:
    result = basis_pursuit(frames, atoms, tol=tol, smoothing=smoothing, noise=noise)
    return result.codes, result.iterations


def separate_frames(
    frames: Tensor,
    mixing: Tensor,
    dictionaries: list[Tensor],
    *,
    tol: float,
    smoothing: float = 0.0,
    noise: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Minimise ‖codes‖₁ subject to frame = Σⱼ codesⱼ @ (mixing column j ⊗ dictionary j). Differentiable.

    Args:
        frames: (n_channels, n_frames, frame_size).
        mixing: (n_channels, n_sources).
        dictionaries: Each (n_atoms, frame_size).
        tol, smoothing, noise: As for `basis_pursuit`.

    Returns:
        (n_sources, n_frames, frame_size) sources, and the steps spent on each frame.
    """
    # A source costs the same whatever the scale of its column.
    lengths = mixing.norm(dim=0)
    columns = (mixing / lengths).T
    atoms = torch.cat(
        [(column[:, None] * own[:, None]).flatten(1) for column, own in zip(columns, dictionaries, strict=True)]
    )
    joined, iterations = _pursue(frames.transpose(0, 1).flatten(1), atoms, tol, smoothing, noise)
    codes = joined.split([len(own) for own in dictionaries], -1)
    return torch.stack([part @ own for part, own in zip(codes, dictionaries, strict=True)]) / lengths[
        :, None, None
    ], iterations
