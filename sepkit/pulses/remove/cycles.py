"""The frames of a spectrogram that follow each pulse's onset."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from sepkit.dsp.lockstep import batched
from sepkit.dsp.ragged import Ragged
from sepkit.dsp.sparse import Sparse
from sepkit.dsp.stretches import Grid, blur_kernel
from sepkit.dsp.tensors import indices, power, weighted_rows
from sepkit.pulses.fits import Fits
from sepkit.pulses.remove.lists import same_device, usual_gap

TAIL_S = 0.5
"""How long after a pulse's strong part its power is looked for."""
EXAMPLE_LEAD_S = 0.08
"""How long before its onset a pulse's power is looked for: a tick may have a faint first knock."""
MEMORY_S = 0.4
"""About how long the background keeps its level in a band."""


class Cycle(NamedTuple):
    """Samples before and after an onset in which a pulse's power is looked for, and for which it is strong."""

    lead: float
    tail: float
    lasts: int

    @property
    def length(self) -> int:
        return round(self.lead + self.tail)


@batched(same_device)
def cycle_of(lists: list[Fits], lasting: list[int], *, rate: int) -> list[Cycle]:
    gaps = [rate if math.isnan(gap) else gap for gap in usual_gap(Fits.packed(lists))]
    return [
        Cycle(min(EXAMPLE_LEAD_S * rate, 0.3 * gap), min(lasts + TAIL_S * rate, 1.2 * gap), lasts)
        for gap, lasts in zip(gaps, lasting, strict=True)
    ]


@dataclass(frozen=True)
class Aligned:
    """Each pulse has as many lags as the longest of the stretches' cycles needs, of which its `own` come first."""

    grid: Grid
    rate: int
    pulses: Fits
    cycles: list[Cycle]

    def each(self, function: Callable[[Cycle], int]) -> Tensor:
        """(n_stretches, 1)."""
        return self.grid.stretches.whole([[function(x)] for x in self.cycles])

    def _frames_in(self, samples: float) -> int:
        return round(samples / self.grid.frames.hop)

    def _lead(self, cycle: Cycle) -> int:
        return max(3, self._frames_in(cycle.lead))

    def _count(self, cycle: Cycle) -> int:
        return self._lead(cycle) + self._frames_in(cycle.tail) + 1

    @cached_property
    def lead(self) -> Tensor:
        """The lag of the onset."""
        return self.each(self._lead)

    @cached_property
    def fading(self) -> Tensor:
        """The lag from which only the echo is left."""
        return self.each(lambda x: self._lead(x) + 2 + self._frames_in(2 * x.lasts))

    @cached_property
    def counts(self) -> Tensor:
        return self.each(self._count)

    @cached_property
    def lags(self) -> Tensor:
        return indices(max(map(self._count, self.cycles)), self.counts)

    @cached_property
    def own(self) -> Tensor:
        """(n_stretches, n_lags)."""
        return self.lags < self.counts

    @cached_property
    def _frames(self) -> tuple[Tensor, Tensor]:
        owner = self.pulses.owner
        first = (self.pulses.time / self.grid.frames.hop + 1).round()
        place, inside = self.grid.at(owner, first.long()[:, None] - self.lead[owner] + self.lags)
        return place, inside & self.own[owner] & (self.lags < self.pulses.rows.steps(first, math.inf).roll(-1)[:, None])

    @property
    def place(self) -> Tensor:
        """(n_pulses, n_lags) frames."""
        return self._frames[0]

    @property
    def owned(self) -> Tensor:
        """Which of those come before the next pulse's."""
        return self._frames[1]

    def resting(self) -> tuple[Tensor, Ragged, Tensor]:
        """Frames that show the background, and whose they are.

        They lie away from the pulses in the stretches that the last result marks, and in others just before them.
        """
        rows, owner = self.grid.rows, self.pulses.owner
        near = self.own & (self.lags < self.each(lambda x: self._lead(x) + self._frames_in(x.lasts + 0.15 * self.rate)))
        away = torch.ones_like(rows.owner, dtype=torch.bool).index_fill_(0, self.place[near[owner]], False)
        rests = rows.sum(away) * self.grid.frames.hop > 2 * MEMORY_S * self.rate
        frames = torch.cat([(away & rests[rows.owner]).nonzero()[:, 0], self.place[~rests[owner], :2].flatten()])
        frames = frames[rows.owner[frames].argsort(stable=True)]
        return frames, rows[frames], rests

    @cached_property
    def _spreading(self) -> Sparse:
        weights = self.owned.view(-1, 1).to(self.grid.stretches.like)
        return Sparse.of(self.place.view(-1, 1), weights, sum(self.grid.counts)).transposed

    def spread(self, values: Tensor) -> Tensor:
        """(n_pulses, n_lags, n_bins) values as a spectrogram."""
        return self._spreading @ values.flatten(0, 1)

    def blur(self, values: Tensor, owner: Tensor, passes: int, counts: Tensor | None = None) -> Tensor:
        """`blur` along the owners' own lags of (n, n_lags, n_bins) values, or along the first `counts` of them."""
        first, counts = (
            indices(len(values), owner)[:, None] * len(self.lags),
            self.counts[owner] if counts is None else counts,
        )
        return weighted_rows(values.flatten(0, 1), *blur_kernel(first, self.lags, counts, passes, values)).view_as(
            values
        )

    def shown(self, examples: Tensor) -> Tensor:
        """(n_stretches, n_examples, n_lags, n_bins) power of the examples' pulses at the same lags."""
        powers = power(self.grid.frames.stft(examples))
        place = round(EXAMPLE_LEAD_S * self.rate / self.grid.frames.hop + 1) - self.lead + self.lags
        nearest = place.clamp(0, powers.shape[2] - 1)
        return powers.take_along_dim(nearest[:, None, :, None], 2) * (self.own & (nearest == place))[:, None, :, None]
