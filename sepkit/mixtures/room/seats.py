"""Tell whether two clusters are one talker who has moved a little.

A move of a few centimetres changes the phases at high frequencies altogether. It hardly changes the delays and
levels of the direct sound, measured against how much those differ around the table.
"""

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import fast_size
from sepkit.dsp.tensors import indices, tiny, unit
from sepkit.mixtures.room import hermitian

DELAY_SHARE, LEVEL_DB = 0.15, 4.0
"""Within one seat, delays differ by less than this share of their range, and levels by less than this."""
LEAST_RANGE_S = 2e-4
"""Microphones at one point have no delays to take a range from."""
TURN_FRAMES, TOGETHER = 16, 0.4
"""Clusters whose activities, summed over so many frames, are more alike than this talk at once."""
STRICTER = 4.0
"""Those had no time to move, and are one talker only if they are this much closer."""


def moved_pair(directions: Tensor, amounts: Tensor, first_bin: int, bin_hz: float) -> tuple[int, int] | None:
    """The two clusters that are most clearly in one seat, if any are.

    Args:
        directions: (n_bins, n_clusters, n_channels²) packed sums of zzᴴ over each cluster's cells.
        amounts: (n_clusters, n_frames) how much each sounds.
        first_bin: The number of the lowest bin, and `bin_hz` their spacing.
    """
    matrices = hermitian.unpacked(directions)
    levels = 10 * (matrices.diagonal(dim1=2, dim2=3).real.sum(0) + tiny(amounts)).log10()
    levels = levels[:, None] - levels
    # Only the loudest microphone's delays are clear in a spread-out set, so pairs count by the height of their peak.
    size = fast_size(8 * (first_bin + len(matrices)))
    phases = matrices.triu(1).flatten(2).sgn().permute(1, 2, 0)
    heights, places = torch.fft.irfft(functional.pad(phases, (first_bin, 0)), size).max(-1)
    delays = ((places + size // 2) % size - size // 2).to(amounts.dtype) / (size * bin_hz)
    weights = heights.clamp(min=0) ** 4
    span = 2 * ((delays.square() * weights).sum() / (weights.sum() + tiny(amounts))).sqrt()
    both = (weights[:, None] * weights).sqrt()
    shifts = ((delays[:, None] - delays).abs() / (DELAY_SHARE * span.clamp(min=LEAST_RANGE_S))).clamp(max=3)
    cost = torch.maximum(
        (shifts * both).sum(-1) / (both.sum(-1) + tiny(amounts)), (levels.amax(-1) - levels.amin(-1)) / LEVEL_DB
    )
    turns = unit(functional.avg_pool1d(amounts, TURN_FRAMES, TURN_FRAMES // 2, TURN_FRAMES // 2))
    order = indices(len(cost), cost)
    cost = cost.where(turns @ turns.T < TOGETHER, STRICTER * cost).masked_fill(order[:, None] >= order, torch.inf)
    least, place = cost.flatten().min(0)
    return divmod(int(place), len(cost)) if least < 1 else None
