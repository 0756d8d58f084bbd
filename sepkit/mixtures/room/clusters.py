"""Cluster each frequency's cells by direction, with a complex angular central Gaussian mixture (Ito et al. 2016).

A cell's prior is how active each source is at that moment in other frequencies, so a source has the same number
at all of them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sepkit.dsp.framing import Frames
from sepkit.dsp.tensors import indices, power, ramp, tiny, unit
from sepkit.mixtures.room import hermitian
from sepkit.mixtures.room.cells import Cells, Memory, normalised

LEAST_PRIOR = 1e-3
"""Lets a source claim a cell at a moment when it seems silent."""
SHRINKAGE = 0.02
"""Times (n_channels − 1)², how far a covariance is drawn to the identity. With many microphones and few cells to a
source, a cluster would otherwise fit whatever cells it started with."""
LEVEL_SAY = 8.0
"""The weight of levels beside two correlations in time, when sources are matched across frequencies."""
N_BANDS = 16
"""Bands with an activity of their own: a vowel and a hiss can come from different talkers at once."""

type Prior = Callable[[Tensor], Tensor]
"""From (n_bins, n_sources, n_frames) shares, the next round's priors, which broadcast against them."""


@dataclass(frozen=True)
class Clusters:
    """A state of the mixture's EM.

    Attributes:
        shares: (n_bins, n_sources, n_frames) posteriors.
        distances: zᴴR⁻¹z for each of them.
        covariances: (n_bins, n_sources, n_channels²) packed R.
    """

    shares: Tensor
    distances: Tensor
    covariances: Tensor

    @classmethod
    def starting(cls, cells: Cells, activity: Tensor) -> Clusters:
        """From (n_sources, n_frames) shares that hold for all frequencies."""
        shares = activity.expand(len(cells.spectra), -1, -1)
        return cls(shares, torch.ones_like(shares), shares.new_zeros(*shares.shape[:2], cells.n_channels**2))

    def refined(
        self, cells: Cells, prior: Prior, rounds: int, memory: Memory, key: str, weights: Tensor | None = None
    ) -> Clusters:
        """Rounds of EM. `weights`, (n_bins, 1, n_frames), say how much each cell counts."""
        shares, distances, covariances = self.shares, self.distances, self.covariances
        for _ in range(rounds):
            counted = shares / distances if weights is None else (shares / distances).mul_(weights)
            sums = memory.pooled((key, "clusters"), counted @ cells.directions.mT)
            covariances = normalised(sums, SHRINKAGE * (cells.n_channels - 1) ** 2)
            inverses, log_determinants = hermitian.inverse(covariances)
            distances = (hermitian.probes(inverses) @ cells.directions).clamp_(min=1e-6)
            logs = distances.log().mul_(-cells.n_channels).sub_(log_determinants[..., None])
            shares = logs.add_(prior(shares).add(LEAST_PRIOR).log_()).softmax(1).clamp_(min=1e-12)
        return Clusters(shares, distances, covariances)

    def without(self, dropped: int, heir: int | None = None) -> Clusters:
        """With one source fewer. Its cells go to `heir`, or else to whichever source is next likeliest."""
        shares, kept = self.shares.clone(), [k for k in range(self.shares.shape[1]) if k != dropped]
        if heir is not None:
            shares[:, heir] += shares[:, dropped]
        shares = shares[:, kept]
        distances = self.distances[:, kept] if heir is None else torch.ones_like(shares)
        return Clusters(shares / shares.sum(1, keepdim=True), distances, self.covariances[:, kept])

    def variances(self, cells: Cells) -> Tensor:
        """(n_bins, n_sources, n_frames) factors on the covariances, as the full-rank model has them."""
        return self.shares * self.distances * (cells.power / cells.n_channels)

    def aligned(self, cells: Cells, weights: Tensor | float = 1.0) -> Clusters:
        """Renumber each frequency's sources to match all frequencies, then its neighbours (Sawada et al. 2011).

        They match by when they sound, and by which microphones hear them best. In a small array the latter is
        the same for all, and so has no say.
        """
        courses = (self.shares - 1 / self.shares.shape[1]) * weights
        courses = unit(courses - courses.mean(-1, keepdim=True))
        heard = power(cells.colouring @ cells.spectra)
        levels = unit(((self.shares * weights) @ (heard / (heard.sum(1, keepdim=True) + tiny(heard))).mT).sqrt())
        count, rows = len(courses), indices(len(courses), courses)[:, None]
        order = indices(courses.shape[1], courses).expand(count, -1)
        for step in range(6):
            ordered = courses[rows, order]
            if step < 2:
                wanted = 2 * unit(ordered.mean(0))
            else:
                wanted = unit(_around(ordered, max(3, count // 100))) + unit(_around(ordered, max(3, count // 12)))
            order = _assigned(wanted @ courses.mT + LEVEL_SAY * unit(levels[rows, order].mean(0)) @ levels.mT)
        return replace(self, shares=self.shares[rows, order], distances=self.distances[rows, order])


def _around(values: Tensor, reach: int) -> Tensor:
    """For each row, the sum of the others within reach."""
    places = ramp(len(values), values)
    apart = (places[:, None] - places).abs()
    return (((apart <= reach) & (apart > 0)).to(values.dtype) @ values.flatten(1)).view_as(values)


def _assigned(merit: Tensor) -> Tensor:
    """(n_bins, n) a column for each row of (n_bins, n, n), taking the best pair that is left each time."""
    size = merit.shape[-1]
    # What is common to a row or a column cannot matter. Without it, the greedy choice is exact for two sources.
    merit = merit - merit.mean(1, keepdim=True)
    merit = merit - merit.mean(2, keepdim=True)
    places = indices(size, merit)
    order = torch.zeros_like(merit[..., 0], dtype=torch.long)
    for _ in range(size):
        best = merit.flatten(1).argmax(1, keepdim=True)
        row, column = best // size == places, best % size == places
        order = torch.where(row, best % size, order)
        merit = merit.masked_fill(row[:, :, None] | column[:, None], -torch.inf)
    return order


def by_moment(shares: Tensor) -> Tensor:
    return shares.mean(0)


def by_frequency(shares: Tensor) -> Tensor:
    return shares.mean(2, keepdim=True)


def by_band(shares: Tensor) -> Tensor:
    """Halfway between the activity in a cell's band and that in all bands. Low bands are narrower."""
    places = (ramp(len(shares), shares) * (10 / len(shares))).asinh()
    weights = (1 - (places[:, None] * ((N_BANDS - 1) / places[-1]) - ramp(N_BANDS, shares)).abs()).clamp(min=0)
    activity = (weights / (weights.sum(0) + tiny(shares))).T @ shares.flatten(1)
    return (weights @ activity.lerp(activity.mean(0), 0.5)).view_as(shares)


def retimed(amounts: Tensor, frames: Frames, rate: float, cells: Cells, cells_rate: float) -> Tensor:
    """(n_sources, n_frames) shares on the frames of `cells`, from how much of each source sounds in other frames."""
    old = ((ramp(amounts.shape[-1], amounts) + 1) * frames.hop - frames.size / 2) / rate
    new = ((ramp(cells.spectra.shape[-1], amounts) + 1) * cells.frames.hop - cells.frames.size / 2) / cells_rate
    width = max(cells.frames.size / cells_rate, frames.size / rate) / 6
    lags = (new - old[:, None]) / width
    # Whoever spoke last is likely to be heard still, so the kernel has a long tail after its peak.
    kernel = (-0.5 * lags.square()).clamp(min=-30).exp() + 0.05 * (-0.2 * lags.abs()).clamp(min=-30).exp() * (lags > 0)
    spread = amounts @ kernel + tiny(amounts)
    return spread / spread.sum(0)
