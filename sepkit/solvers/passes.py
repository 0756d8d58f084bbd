"""Operations that a GPU does in one pass over its memory, where a CPU is faster with two."""

import torch
from torch import Tensor

from sepkit.dsp.products import inner


def excess(values: Tensor, floor: Tensor | None, threshold: Tensor, out: Tensor | None = None) -> Tensor:
    """What soft thresholding takes away from `values`: they are clamped."""
    if floor is None:
        return torch.minimum(values, threshold, out=out)
    if not values.is_cpu:  # whose `clamp` is not vectorised for limits that broadcast
        return torch.clamp(values, floor, threshold, out=out)
    capped = torch.minimum(values, threshold, out=out)
    return torch.maximum(capped, floor, out=capped)


def add_inner_(target: Tensor, rows: Tensor, others: Tensor, kept: float = 1) -> Tensor:
    """Set (n_groups, n, m) `target` to `kept * target + rows @ others.mT`."""
    if target.is_cpu:
        return torch.add(inner(rows, others), target, alpha=kept, out=target)
    return target.baddbmm_(rows, others.mT, beta=kept)
