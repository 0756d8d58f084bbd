"""Separate frames of a mixture by one linear programme over all sources' dictionaries (the paper's §4)."""

import torch
from torch import Tensor

from sepkit.solvers import Pursuit, basis_pursuit


def separate_frames(
    frames: Tensor,
    mixing: Tensor,
    dictionaries: list[Tensor],
    *,
    tol: float,
    smoothing: float = 0.0,
    noise: float = 0.0,
) -> tuple[Tensor, Pursuit]:
    """Minimise ‖codes‖₁ subject to frame = Σⱼ codesⱼ @ (mixing column j ⊗ dictionary j). Differentiable.

    Args:
        frames: (n_channels, n_frames, frame_size).
        mixing: (n_channels, n_sources).
        dictionaries: Each (n_atoms, frame_size).
        tol, smoothing, noise: As for `basis_pursuit`.

    Returns:
        (n_sources, n_frames, frame_size) sources, and how each frame's programme ended.
    """
    # A source costs the same whatever the scale of its column.
    lengths = mixing.norm(dim=0)
    columns = (mixing / lengths).T
    atoms = torch.cat(
        [(column[:, None] * own[:, None]).flatten(1) for column, own in zip(columns, dictionaries, strict=True)]
    )
    found = basis_pursuit(frames.transpose(0, 1).flatten(1), atoms, tol=tol, smoothing=smoothing, noise=noise)
    codes = found.codes.split([len(own) for own in dictionaries], -1)
    sources = torch.stack([part @ own for part, own in zip(codes, dictionaries, strict=True)])
    return sources / lengths[:, None, None], found
