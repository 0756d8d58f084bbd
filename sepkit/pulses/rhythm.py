"""A soft, learned prior on the interval between pulses, and each candidate's odds under it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import blur
from sepkit.dsp.lockstep import batched
from sepkit.dsp.ragged import Ragged, each
from sepkit.dsp.tensors import add_at, indices, ramp
from sepkit.pulses.series import to_device

SHORTEST_S, LONGEST_S = 0.001, 30.0
BIN = 0.004
"""Width of the interval histogram's bins, in natural logarithms."""
N_BINS = math.ceil(math.log(LONGEST_S / SHORTEST_S) / BIN)
REACH = 10
"""How many earlier pulses each one may follow."""
SWEEPS = 8
FEWEST_IN_RHYTHM = 5
LEAST_STRAY_RATE = 0.02
OTHER_RATE = 0.25
"""The prior probability that a source does not keep its example's beat."""
MOST_FOR_THE_BEAT = 4.5
"""Log odds, since some other sound may happen to keep the same beat."""
APART_S = 2.0**16
"""Longer than any block, so that times which are this much later for each recording are in order."""


def _bins(intervals: Tensor) -> Tensor:
    return ((intervals.clamp(min=SHORTEST_S) / SHORTEST_S).log() / BIN).long().clamp(max=N_BINS - 1)


def _centres(like: Tensor) -> Tensor:
    return SHORTEST_S * ((ramp(N_BINS, like) + 0.5) * BIN).exp()


def _widened(counts: Tensor) -> Tensor:
    """The histogram smoothed by a bell with a standard deviation of seven bins."""
    bell = ((ramp(65, counts) - 32).square() / -100).softmax(0)
    return functional.pad(counts, (32, 32)).unfold(-1, 65, 1) @ bell


def _earlier(times: Tensor, owner: Tensor, senders: Tensor) -> tuple[Tensor, Tensor]:
    """For each time, its recording's nearest earlier senders, (n, REACH), and the intervals since them (0 if none)."""
    order = times.add(owner, alpha=APART_S)
    place = torch.searchsorted(order[senders], order)[:, None] - 1 - indices(REACH, times)
    index = senders[place.clamp(min=0)]
    return index, (times[:, None] - times[index]) * ((place >= 0) & (owner[index] == owner[:, None]))


@dataclass(frozen=True)
class Rhythm:
    """Each pulse either follows an earlier one, or is a stray: the start of a burst, or one with no rhythm.

    Attributes:
        density: (N_BINS,) pulses per second expected at each interval after a pulse; None without a rhythm.
        stray_rate: Strays per second.
        period: The commonest interval in seconds, or 0.
        steadiness: The share of pulses that follow another.
    """

    density: Tensor | None = None
    stray_rate: float = LEAST_STRAY_RATE
    period: float = 0.0
    steadiness: float = 0.0

    @staticmethod
    @batched(lambda times, _: times.device)
    def of(times: list[Tensor], durations: list[float]) -> list[Rhythm]:
        return rhythms(torch.cat(times), Ragged.of(times), durations)

    @staticmethod
    @batched(lambda _, like: like.device)
    def with_gaps(gaps: list[np.ndarray], like: list[Tensor]) -> list[Rhythm]:
        """That of a source which goes on repeating these few intervals, on the device of `like`."""
        trains = [np.tile(x[:REACH], 2 * FEWEST_IN_RHYTHM).cumsum(dtype=float) for x in gaps]
        owner = np.repeat(np.arange(len(trains)), [len(x) for x in trains])
        times, rows = (torch.as_tensor(x, device=like[0].device) for x in (np.concatenate(trains), owner))
        return rhythms(times, Ragged(rows, len(trains)), [float(x[-1]) if len(x) else 1.0 for x in trains])


def rhythms(times: Tensor, rows: Ragged, durations: Sequence[float]) -> list[Rhythm]:
    """Learn from each recording's sorted times in seconds, by expectation-maximisation over who follows whom."""
    rates = [count / duration for count, duration in zip(rows.counts, durations, strict=True)]
    strays = [Rhythm(stray_rate=max(LEAST_STRAY_RATE, rate)) for rate in rates]
    if max(rows.counts) < FEWEST_IN_RHYTHM:
        return strays
    index, intervals = _earlier(times, rows.owner, indices(len(times), times))
    bins, real, centres = _bins(intervals), (intervals > SHORTEST_S) & (intervals < LONGEST_S), _centres(times)
    widths, cells = rows.sizes[:, None] * BIN * centres, bins + N_BINS * rows.owner[:, None]
    # Chance pairs come at the pulses' local rate, which is far above their mean rate within a burst.
    usual = rows.median(rows.steps(times, math.nan)).nan_to_num(1).clamp(min=SHORTEST_S)
    chance, prior = 0.5 / usual[rows.owner, None], real * 0.7 ** ramp(REACH, times) / widths.flatten()[cells]

    def histogram(links: Tensor) -> Tensor:
        return add_at(times.new_zeros(widths.numel()), cells.flatten(), links.flatten()).view_as(widths)

    links = real / (1 + ramp(REACH, times)).square()
    for _ in range(8):
        # A link gets no support from itself, which is the middle of the blur, so chance intervals die out.
        links = prior * (blur(histogram(links), 4).flatten()[cells] - links * (70 / 256)).clamp(min=0)
        links = links / (links.sum(1, keepdim=True) + chance)
        links = links / add_at(torch.zeros_like(times), index.flatten(), links.flatten())[index].clamp(min=1)
    counts, follows = histogram(links), links.sum(1)
    counts = 0.7 * blur(counts, 4) + 0.3 * _widened(counts)
    periods = centres[(counts / centres).argmax(1)]
    for beats, share in ((2, 0.1), (3, 0.03)):
        counts = counts + share * counts.roll(round(math.log(beats) / BIN), 1) * (centres > beats * SHORTEST_S)
    measures = torch.stack([periods, rows.mean(follows), rows.mean((follows < 0.3).to(follows))], 1).tolist()
    return [
        Rhythm(density, max(LEAST_STRAY_RATE, min(1 - steadiness, loose) * rate / 2), period, steadiness)
        if count >= FEWEST_IN_RHYTHM and steadiness >= 0.4
        else stray
        for density, (period, steadiness, loose), rate, count, stray in zip(
            counts / widths, measures, rates, rows.counts, strays, strict=True
        )
    ]


def rhythm_odds(known: Sequence[Rhythm], times: Tensor, rows: Ragged, support: Tensor) -> Tensor:
    """Log odds that each candidate is a pulse.

    Args:
        known: Each recording's rhythm.
        times: Sorted within each recording, in seconds.
        rows: Whose they are.
        support: Log odds where one pulse per second is expected.
    """
    rate = each([x.stray_rate for x in known], times)[rows.owner]
    if any(x.density is not None for x in known) and len(times):
        # Played backwards, the recordings are so many more.
        both = Ragged(torch.cat([rows.owner, 2 * rows.count - 1 - rows.owner.flip(0)]), 2 * rows.count)
        before, after = _expected(
            [*known, *reversed(known)], torch.cat([times, -times.flip(0)]), both, torch.cat([support, support.flip(0)])
        ).chunk(2)
        rate = rate + before + after.flip(0) + 5 * (before * after.flip(0)).sqrt()
    return support + rate.log().to(support)


def _expected(known: Sequence[Rhythm], times: Tensor, rows: Ragged, support: Tensor) -> Tensor:
    """The rate that earlier candidates predict at each time, by belief propagation along the chain.

    All candidates are updated at once, so belief travels one link in each sweep. A recording stops when it has settled.
    """
    none = times.new_zeros(N_BINS)
    density = torch.stack([none if x.density is None else x.density for x in known])
    stray_rate, period = each([(x.stray_rate, x.period or 1) for x in known], times)[rows.owner].T
    odds, rate, belief = support.double().clamp(max=40).exp(), torch.zeros_like(times), torch.zeros_like(times)
    for _ in range(SWEEPS):
        before, belief = belief, 1 - 1 / (1 + odds * (stray_rate + rate))
        moving = (rows.max((belief - before).abs()) >= 1e-3)[rows.owner]
        if not len(senders := ((belief > 0.003) & moving).nonzero()[:, 0]):
            break
        index, intervals = _earlier(times, rows.owner, senders)
        offered = density[rows.owner[:, None], _bins(intervals)] * (intervals > SHORTEST_S)
        # A pulse has one successor on each beat: rival claims to it weaken what it offers to each.
        beat = 4 * index + (intervals / period[:, None]).round().long().clamp(0, 3)
        claims = (offered * odds[:, None]).clamp(max=1e9)
        rivals = add_at(times.new_zeros(4 * len(times)), beat.flatten(), claims.flatten())[beat] - claims
        rate = (belief[index] * offered / (1 + rivals.clamp(min=0))).sum(1).where(moving, rate)
    return rate


def same_beat(times: Tensor, rows: Ragged, gaps: Sequence[np.ndarray], precision: float) -> list[float]:
    """Each recording's log-likelihood ratio for its intervals being its example's `gaps`, or two of them.

    The source may have run at another rate in the example, which bounds the cost of differing.
    """
    if not any(map(len, gaps)):
        return [0.0] * rows.count
    wanted = to_device([np.concatenate([x[:8], x[:8] + np.roll(x, 1)[:8]]) for x in gaps], times, math.nan)[rows.owner]
    width, steps = (precision / wanted).clamp(min=0.015), rows.steps(times, math.nan)
    ratios = (torch.exp(-(steps[:, None] / wanted).log().abs() / width) / (2 * width)).nan_to_num(0).amax(1)
    sums = rows.sum((0.5 * ratios + 0.3).log() * steps.isfinite()).clamp(max=MOST_FOR_THE_BEAT).tolist()
    return [
        math.log(OTHER_RATE + (1 - OTHER_RATE) * math.exp(same)) if len(own) else 0.0
        for same, own in zip(sums, gaps, strict=True)
    ]


def regularity(times: Tensor, rows: Ragged, precision: float) -> Tensor:
    """Each recording's log-likelihood ratio for a beat, with skips or a limp, against no rhythm at all."""
    gaps, counts = rows.padded(times, math.nan, 2).diff(), rows.sizes[:, None] - 1
    usual = gaps.nanmedian(1, keepdim=True).values
    beats = gaps / usual
    whole = beats.round().clamp(1, 3)
    last_but_one = gaps.gather(1, (indices(gaps.shape[1], gaps) - 2) % counts.clamp(min=1))
    off = torch.stack([(beats - whole).abs() * whole.sqrt(), (gaps / last_but_one).log().abs() * 1.5]).clamp(max=1)
    widths = (0.002 * 2.0 ** ramp(7, times)).maximum(precision / usual[..., None])
    ratios = (0.75 * torch.exp(-off[..., None] / widths) / (2 * widths) + 0.25).log().nan_to_num(0)
    return (ratios.sum(2) - ratios.amax(2).clamp(min=0)).amax((0, 2)).clamp(min=0) * (rows.sizes > 3)
