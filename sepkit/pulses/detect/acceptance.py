"""Which candidates are pulses, by their evidence and by what is known of the source's gains and rhythm."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from sepkit.dsp.ragged import each
from sepkit.pulses.detect.neighbours import (
    around,
    burst_sums,
    expected_times,
    gain_odds,
    gain_priors,
    neighbour_lags,
    usual_gains,
    without_reflections,
)
from sepkit.pulses.detect.scan import compare
from sepkit.pulses.fits import Fits
from sepkit.pulses.rhythm import rhythm_odds, rhythms
from sepkit.pulses.templates import Bank
lazy from sepkit.pulses.detect.matched import Detector

CLEAR = 50.0
"""Evidence that speech, music and ambience almost never give to a template that is not in them."""
WRONG_GAIN = -3.0
"""Log odds of a gain that is not the source's usual."""


def chance_rate(evidence: Tensor) -> Tensor:
    """Log of how often a background yields a candidate with this evidence, per second and nat.

    Noise explains the steep part. The long tail comes from glottal pulses, drums and crackle.
    """
    above = evidence.clamp(min=5) - 10
    return torch.logaddexp(-above / 1.5 - 1, -above / 4.5 - 1.2)


def strongest(pulses: Fits, score: Tensor, radius: float | Tensor, unlike: Tensor | None = None) -> Tensor:
    """Which of the sorted pulses outscore their neighbours within `radius` samples, which may be (n, 1).

    Clear pulses of kinds that are marked `unlike`, (n_recordings, n_kinds, n_kinds), may coincide.
    """
    score = score.double() + 1e-9 * pulses.rows.place
    near = neighbour_lags(pulses).abs() < radius
    if unlike is not None:
        differ = unlike[pulses.owner[:, None], pulses.kind[:, None], around(pulses.kind, 0)]
        near &= ~(differ & (pulses.evidence[:, None] > CLEAR))
    return score >= around(score, -math.inf).masked_fill(~near, -math.inf).amax(1)


@dataclass(frozen=True)
class Acceptance:
    """The detectors of recordings whose templates have one key, at work on their packed and sorted pulses."""

    detectors: Sequence[Detector]

    @cached_property
    def bank(self) -> Bank:
        return Bank([x.templates for x in self.detectors])

    @property
    def rate(self) -> int:
        return self.detectors[0].templates.rate

    @property
    def n_kinds(self) -> int:
        return len(self.detectors[0].templates.names)

    @cached_property
    def width(self) -> Tensor:
        return each([x.width for x in self.detectors], self.bank.waves)

    @cached_property
    def usual(self) -> Tensor:
        return usual_gains([x.gains for x in self.detectors], self.n_kinds, self.bank.waves)

    @cached_property
    def spread(self) -> Tensor:
        return each([x.gains.spread for x in self.detectors], self.bank.waves)

    @cached_property
    def unlike(self) -> Tensor | None:
        if self.n_kinds == 1:
            return None
        loudest = self.bank.waves.norm(dim=(1, 3), keepdim=True).argmax(2, keepdim=True)
        waves = self.bank.waves.take_along_dim(loudest, 2)[:, :, 0]
        return compare(waves, max(x.width for x in self.detectors), self.width)[0] < 0.4

    def gain_odds(self, gain: Tensor, variance: Tensor, owner: Tensor, kind: Tensor) -> Tensor:
        return gain_odds(gain, variance, self.usual[owner, kind], self.spread[owner])

    def learned_from(self, pulses: Fits, lengths: Sequence[int]) -> list[Detector]:
        pulses = without_reflections(pulses, self.rate)
        strays = (pulses.time - expected_times(pulses)).abs()
        usual, astray = pulses.rows.median(torch.stack([pulses.evidence.double(), strays]))
        learned = zip(
            self.detectors,
            gain_priors(pulses, self.n_kinds),
            rhythms(pulses.time / self.rate, pulses.rows, [length / self.rate for length in lengths]),
            usual.nan_to_num(CLEAR).clamp(min=12).tolist(),
            (0.25 + 1.5 * astray).nan_to_num(math.inf).tolist(),
            strict=True,
        )
        return [
            replace(x, gains=gains, rhythm=rhythm, usual_evidence=usual, jitter=jitter if rhythm.period else math.inf)
            for x, gains, rhythm, usual, jitter in learned
        ]

    def left_over(self, pulses: Fits, reach: int) -> Tensor:
        """Which are mere traces beside a clear pulse. In digital silence, even its fitting error looks like one."""
        size, near = self.bank.sizes(pulses), neighbour_lags(pulses).abs() < reach
        return size < 0.02 * (around(size * (pulses.evidence > CLEAR), 0.0) * near).amax(1)

    def accepted(self, pulses: Fits, reach: int) -> Fits:
        """The candidates that are likelier than not to be pulses, with their confidence. `reach` is a fit's."""
        for_gain = self.gain_odds(pulses.gain, pulses.gain_variance, pulses.owner, pulses.kind)
        alone = strongest(pulses, pulses.evidence + for_gain, self.width[pulses.owner, None], self.unlike)
        alone = (alone & ~self.left_over(pulses, reach)).nonzero()[:, 0]
        pulses, for_gain = pulses[alone], for_gain[alone]
        known = [(x.usual_evidence, math.log(x.sensitivity), x.rhythm.period) for x in self.detectors]
        evidence, (usual, eagerness, period) = pulses.evidence.clamp(min=1), each(known, for_gain)[pulses.owner].T
        # Under a loud background, little evidence is just what a true pulse would give.
        usual = usual.fmin(self.usual[pulses.owner, pulses.kind].square() / pulses.gain_variance / 2).clamp(min=4)
        as_pulse = -(evidence.clamp(min=4) * 1.6 * (1 + 4 * (evidence / usual).log().square())).log()
        support = as_pulse - chance_rate(evidence) + for_gain
        # A source that has moved keeps its beat, and a stray of the wrong size has none.
        support = support.where((period == 0) | (for_gain > WRONG_GAIN), support.clamp(max=0.5)) + eagerness
        odds = rhythm_odds([x.rhythm for x in self.detectors], pulses.time / self.rate, pulses.rows, support)
        return replace(pulses, confidence=odds.sigmoid())[odds > 0]

    def in_credible_bursts(self, pulses: Fits, caution: float = 1.0) -> Fits:
        """Drop the short, weak runs that a voice at the source's own pitch can produce.

        `caution` counts where no gain is known to tell them apart by. Speech gives a lone match of `CLEAR` every few
        minutes.
        """
        costs = [
            (
                min(0.4 * x.usual_evidence, 0.6 * CLEAR) - math.log(x.sensitivity),
                10 + min(CLEAR / 2, x.usual_evidence / 10) * (1 if x.gains.usual else caution),
            )
            for x in self.detectors
        ]
        cost, least = each(costs, pulses.evidence)[pulses.owner].T
        worth, periods = pulses.evidence.clamp(max=2 * CLEAR) - cost, [x.rhythm.period for x in self.detectors]
        return pulses[burst_sums(worth, pulses, self.rate, periods) > least]
