"""What the pulses say about each other: the gains to expect, and pooled gains and times.

Pulses are in order, and may be those of several recordings, of which each keeps to itself.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.events import burst_gap
from sepkit.dsp.ragged import Ragged, each
from sepkit.dsp.tensors import add_at, indices, tiny
from sepkit.pulses.fits import Fits

FEWEST = 8
"""Pulses needed before their scatter means anything."""
REFLECTION_S = 0.02
OPTIMISM = 2.0
"""A background model fitted to the very segment that it weighs overstates certainty about this much."""
NEIGHBOURS = 4


def student(deviation: Tensor, variance: Tensor, freedom: float = 4.0) -> Tensor:
    """Log-density of Student's t, up to a constant that is near −1."""
    return -variance.log() / 2 - (freedom + 1) / 2 * torch.log1p(deviation.square() / (freedom * variance))


@dataclass(frozen=True)
class GainPrior:
    """Each kind's usual gain, if those are known, and the spread of the gains' logarithms."""

    usual: tuple[float, ...] = ()
    spread: float = 1.0


def _of_each_kind(pulses: Fits, values: Tensor, n_kinds: int) -> Tensor:
    """(n_kinds, n) values, with NaN for the pulses of other kinds."""
    return values.where(pulses.kind == indices(n_kinds, values)[:, None], torch.nan)


def gain_priors(pulses: Fits, n_kinds: int, least_spread: float = 0.15) -> list[GainPrior]:
    rows, own = pulses.rows, _of_each_kind(pulses, pulses.gain, n_kinds)
    usual = torch.where(rows.sum(own.isfinite()) >= 3, rows.median(own), rows.median(pulses.gain))
    deviations = rows.median((pulses.gain / usual[pulses.kind, pulses.owner]).log().abs())
    return [
        GainPrior(tuple(gains), max(least_spread, 1.5 * deviation, 2 / count)) if count >= 3 else GainPrior()
        for count, (deviation, *gains) in zip(rows.counts, torch.cat([deviations[None], usual]).T.tolist(), strict=True)
    ]


def usual_gains(priors: Sequence[GainPrior], n_kinds: int, like: Tensor) -> Tensor:
    """(n_recordings, n_kinds), with NaN where they are unknown."""
    return each([x.usual or (math.nan,) * n_kinds for x in priors], like)


def gain_odds(gain: Tensor, variance: Tensor, usual: Tensor, spread: Tensor) -> Tensor:
    """How much likelier a gain is from the source than from the background, whose gains have no scale.

    The floor lets clear pulses through when the source has moved nearer or further away.
    """
    deviation = (gain / usual).clamp(min=1e-3).log()
    odds = student(deviation, spread.square() + OPTIMISM * variance / usual.square()) + 0.6
    return odds.clamp(min=-7).masked_fill(usual.isnan(), 0)


def shrinkage(deviation: Tensor, variance: Tensor, rows: Ragged) -> Tensor:
    """The share of each measured deviation that is error, by empirical Bayes. Outliers are left alone, as is NaN."""
    variance = variance + tiny(variance)
    steps = torch.logspace(-8, 0.5, 35, device=variance.device, dtype=variance.dtype)
    spreads = rows.mean(deviation.square())[rows.owner] * steps[:, None]
    best = rows.sum(student(deviation, variance + spreads, 8).masked_fill(deviation.isnan(), 0)).argmax(0)
    total = variance + spreads.gather(0, best[None, rows.owner])[0]
    return (variance / total).where(deviation.square() < 36 * total, 0)


def without_reflections(pulses: Fits, rate: int) -> Fits:
    """Where many pulses come in twos and threes, and not as a fast train, only the first of each is the source's."""
    follows = pulses.rows.steps(pulses.time, math.inf) < REFLECTION_S * rate
    share = pulses.rows.mean(follows.float())[pulses.owner]
    return pulses[~(follows & (share > 0.15) & (share < 0.8))]


def burst_numbers(pulses: Fits, rate: int, periods: Sequence[float]) -> Tensor:
    """Each pulse's burst, counted from 0 through all the recordings. A period is 0 for a source with no rhythm."""
    gaps = each([burst_gap(period) * rate for period in periods], pulses.time)
    return (pulses.rows.steps(pulses.time, math.inf) > gaps[pulses.owner]).cumsum(0) - 1


def burst_sums(values: Tensor, pulses: Fits, rate: int, periods: Sequence[float]) -> Tensor:
    """For each pulse, the sum of the values of its burst's pulses."""
    burst = burst_numbers(pulses, rate, periods)
    return add_at(torch.zeros_like(values), burst, values)[burst]


def around(values: Tensor, fill: float) -> Tensor:
    """(n, 2·NEIGHBOURS + 1): each value with those before and after it."""
    return functional.pad(values, (NEIGHBOURS, NEIGHBOURS + 1), value=fill).unfold(0, 2 * NEIGHBOURS + 1, 1)[:-1]


def neighbour_lags(pulses: Fits, missing: float = math.inf) -> Tensor:
    """Samples from each pulse to those `around` it; `missing` where its recording has none."""
    lags = around(pulses.time, 0.0) - pulses.time[:, None]
    return lags.masked_fill_(around(pulses.owner, -1) != pulses.owner[:, None], missing)


def expected_times(pulses: Fits) -> Tensor:
    """Where its neighbours in a steady train put each pulse; NaN where there is no such train."""
    lags = neighbour_lags(pulses, math.nan)
    period = lags.diff().nanmedian(1, keepdim=True).values
    beats = (lags / period).round()
    usable = ((lags - beats * period).abs() < 0.1 * period) & (beats != 0) & (beats.abs() <= 2 * NEIGHBOURS)
    variances = around(pulses.time_variance.double(), 1.0)
    weight = usable / (variances + pulses.rows.median(pulses.time_variance)[pulses.owner, None])
    beats, lags = beats.nan_to_num(0, 0, 0), lags.nan_to_num(0)
    count, first, second = weight.sum(1), (weight * beats).sum(1), (weight * beats.square()).sum(1)
    intercept = second * (weight * lags).sum(1) - first * (weight * beats * lags).sum(1)
    return torch.where(usable.sum(1) >= 3, pulses.time + intercept / (count * second - first.square()), torch.nan)


def with_neighbours_kinds(pulses: Fits, n_kinds: int) -> Fits:
    """Let each pulse's neighbours vote on its kind, as far as kinds come in runs or take turns."""
    if len(pulses) < FEWEST or n_kinds == 1:
        return pulses
    rows, share = pulses.rows, pulses.margin.sigmoid()[:, None]
    belief = share * functional.one_hot(pulses.kind, n_kinds) + (1 - share) * functional.one_hot(pulses.rival, n_kinds)
    belief = rows.padded(belief.T, 0).permute(1, 2, 0)
    pairs = belief[:, :-1].mT @ belief[:, 1:] + 1
    shares = pairs.sum(1, keepdim=True)
    lift = pairs * pairs.sum((1, 2), keepdim=True) / (pairs.sum(2, keepdim=True) * shares)
    votes = functional.pad(belief[:, :-1] @ lift, (0, 0, 1, 0)), functional.pad(belief[:, 1:] @ lift.mT, (0, 0, 0, 1))
    before, after = (x.where(x > 0, 1) for x in votes)  # an end has no neighbour
    odds = (before * after * shares).log()[rows.owner, rows.place]
    lead = (odds.gather(1, pulses.kind[:, None]) - odds.gather(1, pulses.rival[:, None]))[:, 0]
    margin = pulses.margin + lead * (enough := rows.sizes[rows.owner] >= FEWEST)
    return replace(pulses, margin=margin).swapped((margin < 0) & enough)


def pooled(pulses: Fits, n_kinds: int) -> Fits:
    """Draw uncertain gains and times towards what the other pulses agree on, as far as they agree.

    Gains are drawn to their kind's mean. Times are drawn to a steady beat, and to the sample grid, which
    digitally generated pulses keep to. Where the pulses really scatter, nothing moves.
    """
    if len(pulses) < FEWEST:
        return pulses
    rows, owner, gain, variance = pulses.rows, pulses.owner, pulses.gain, pulses.gain_variance
    sizes, mean = rows.sizes[owner], rows.median(_of_each_kind(pulses, gain, n_kinds))[pulses.kind, owner]
    for _ in range(2):
        weight = shrinkage(gain - mean, variance, rows) / variance
        total, weights = (rows.by_kind(x, pulses.kind, n_kinds)[owner, pulses.kind] for x in (weight * gain, weight))
        mean = (total / weights).where(weights > 0, mean)
    gain = gain.lerp(mean, shrinkage(gain - mean, variance, rows) * (sizes >= FEWEST))

    time, variance = pulses.time, pulses.time_variance.double()
    deviation = (time - expected_times(pulses)).nan_to_num(math.nan, math.nan, math.nan)
    steady = rows.sum(deviation.isfinite())[owner] >= FEWEST
    time = time - shrinkage(deviation, variance, rows) * deviation.nan_to_num(0) * steady
    weight, angle = 1 / (variance + rows.median(variance)[owner]), 2 * torch.pi * time
    cosine, sine = (rows.sum(weight * torch.stack([angle.cos(), angle.sin()])) / rows.sum(weight))[:, owner]
    deviation = (time - sine.atan2(cosine) / (2 * torch.pi) + 0.5) % 1 - 0.5
    on_grid = (sizes >= 2 * FEWEST) & (sine.hypot(cosine) > 0.75)
    time = (time - shrinkage(deviation, variance, rows) * deviation).where(on_grid, time)
    return replace(
        pulses, gain=gain, time=time, rival_time=time.where((pulses.rival_time - time).abs() < 1, pulses.rival_time)
    )
