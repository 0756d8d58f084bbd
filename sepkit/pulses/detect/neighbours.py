"""What the pulses say about each other: the gains to expect, and pooled gains and times."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.tensors import indices, tiny
from sepkit.pulses.fits import Fits

FEWEST = 8
REFLECTION_S = 0.02
"""Pulses needed before their scatter means anything."""
OPTIMISM = 2.0
"""A background model fitted to the very segment that it weighs overstates certainty about this much."""
NEIGHBOURS = 4


def student(deviation: Tensor, variance: Tensor, freedom: float = 4.0) -> Tensor:
    """Log-density of Student's t, up to a constant that is near −1."""
    return -variance.log() / 2 - (freedom + 1) / 2 * torch.log1p(deviation.square() / (freedom * variance))


@dataclass(frozen=True)
class GainPrior:
    """Each kind's usual gain, (n_kinds,), and the spread of the gains' logarithms. Empty when unknown."""

    usual: Tensor | None = None
    spread: float = 1.0

    @classmethod
    def of(cls, pulses: Fits, n_kinds: int, least_spread: float = 0.15) -> "GainPrior":
        if len(pulses) < 3:
            return cls()
        own = torch.where(pulses.kind == indices(n_kinds, pulses.kind)[:, None], pulses.gain, torch.nan)
        usual = torch.where(own.isfinite().sum(1) >= 3, own.nanmedian(1).values, pulses.gain.median())
        deviation = float((pulses.gain / usual[pulses.kind]).log().abs().median())
        return cls(usual, max(least_spread, 1.5 * deviation, 2 / len(pulses)))

    def log_odds(self, gain: Tensor, variance: Tensor, kind: Tensor) -> Tensor:
        """How much likelier a gain is from the source than from the background, whose gains have no scale.

        The floor lets clear pulses through when the source has moved nearer or further away.
        """
        if self.usual is None:
            return torch.zeros_like(gain)
        usual = self.usual[kind]
        deviation = (gain / usual).clamp(min=1e-3).log()
        return (student(deviation, self.spread**2 + OPTIMISM * variance / usual.square()) + 0.6).clamp(min=-7)


def shrinkage(deviation: Tensor, variance: Tensor) -> Tensor:
    """The share of each measured deviation that is error, by empirical Bayes. Outliers are left alone."""
    variance = variance + tiny(variance)
    spreads = deviation.square().mean() * torch.logspace(-8, 0.5, 35, device=variance.device, dtype=variance.dtype)
    total = variance + spreads[student(deviation, variance + spreads[:, None], 8).sum(1).argmax()]
    return variance / total * (deviation.square() < 36 * total)


def without_reflections(pulses: Fits, rate: int) -> Fits:
    """Where many pulses come in twos and threes, and not as a fast train, only the first of each is the source's."""
    follows = pulses.time.diff(prepend=pulses.time[:1] - rate) < REFLECTION_S * rate
    share = follows.float().mean()
    return pulses[~(follows & (share > 0.15) & (share < 0.8))]


def around(values: Tensor, fill: float) -> Tensor:
    """(n, 2·NEIGHBOURS + 1): each value with those before and after it."""
    return functional.pad(values, (NEIGHBOURS, NEIGHBOURS), value=fill).unfold(0, 2 * NEIGHBOURS + 1, 1)


def neighbour_lags(pulses: Fits) -> Tensor:
    """Samples from each of the sorted pulses to those `around` it; infinite where there are none."""
    return around(pulses.time, torch.inf) - pulses.time[:, None]


def expected_times(pulses: Fits) -> Tensor:
    """Where its neighbours in a steady train put each pulse; NaN where there is no such train."""
    lags = around(pulses.time, torch.nan) - pulses.time[:, None]
    period = lags.diff().nanmedian(1, keepdim=True).values
    beats = (lags / period).round()
    usable = ((lags - beats * period).abs() < 0.1 * period) & (beats != 0) & (beats.abs() <= 2 * NEIGHBOURS)
    variances = around(pulses.time_variance.double(), 1.0)
    weight = usable / (variances + pulses.time_variance.median())
    beats, lags = beats.nan_to_num(0, 0, 0), lags.nan_to_num(0)
    count, first, second = weight.sum(1), (weight * beats).sum(1), (weight * beats.square()).sum(1)
    intercept = second * (weight * lags).sum(1) - first * (weight * beats * lags).sum(1)
    return torch.where(usable.sum(1) >= 3, pulses.time + intercept / (count * second - first.square()), torch.nan)


def with_neighbours_kinds(pulses: Fits, n_kinds: int) -> Fits:
    """Let each pulse's neighbours vote on its kind, as far as kinds come in runs or take turns."""
    if len(pulses) < FEWEST or n_kinds == 1:
        return pulses
    share = pulses.margin.sigmoid()[:, None]
    belief = share * functional.one_hot(pulses.kind, n_kinds) + (1 - share) * functional.one_hot(pulses.rival, n_kinds)
    pairs = belief[:-1].T @ belief[1:] + 1
    lift = pairs * pairs.sum() / (pairs.sum(1, keepdim=True) * pairs.sum(0))
    odds = functional.pad((belief[:-1] @ lift).log(), (0, 0, 1, 0)) + functional.pad(
        (belief[1:] @ lift.T).log(), (0, 0, 0, 1)
    )
    odds += pairs.sum(0).log()
    margin = pulses.margin + (odds.gather(1, pulses.kind[:, None]) - odds.gather(1, pulses.rival[:, None]))[:, 0]
    return replace(pulses, margin=margin).swapped(margin < 0)


def pooled(pulses: Fits, n_kinds: int) -> Fits:
    """Draw uncertain gains and times towards what the other pulses agree on, as far as they agree.

    Gains are drawn to their kind's mean. Times are drawn to a steady beat, and to the sample grid, which
    digitally generated pulses keep to. Where the pulses really scatter, nothing moves.
    """
    if len(pulses) < FEWEST:
        return pulses
    gain, variance = pulses.gain, pulses.gain_variance
    member = pulses.kind == indices(n_kinds, gain)[:, None]
    mean = torch.where(member, gain, torch.nan).nanmedian(1).values[pulses.kind]
    for _ in range(2):
        weight = member * shrinkage(gain - mean, variance) / variance
        mean = ((weight @ gain) / weight.sum(1))[pulses.kind].where(weight.sum(1)[pulses.kind] > 0, mean)
    gain = gain.lerp(mean, shrinkage(gain - mean, variance))

    time, variance = pulses.time, pulses.time_variance.double()
    deviation = time - expected_times(pulses)
    steady = deviation.isfinite()
    if steady.sum() >= FEWEST:
        share = shrinkage(deviation[steady], variance[steady])
        time = time.index_put((steady,), time[steady] - share * deviation[steady])
    weight = 1 / (variance + variance.median())
    turn = (weight * torch.exp(2j * torch.pi * time)).sum() / weight.sum()
    if len(pulses) >= 2 * FEWEST and turn.abs() > 0.75:
        deviation = (time - turn.angle() / (2 * torch.pi) + 0.5) % 1 - 0.5
        time = time - shrinkage(deviation, variance) * deviation
    return replace(
        pulses, gain=gain, time=time, rival_time=time.where((pulses.rival_time - time).abs() < 1, pulses.rival_time)
    )
