"""Find a known source's pulses in one block of audio."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from sepkit.dsp.tensors import add_at, indices, ramp
from sepkit.pulses import background
from sepkit.pulses.detect.fitting import Fitter
from sepkit.pulses.detect.neighbours import (
    GainPrior,
    around,
    burst_numbers,
    expected_times,
    gain_odds,
    gain_priors,
    neighbour_lags,
    pooled,
    student,
    usual_gains,
    with_neighbours_kinds,
    without_reflections,
)
from sepkit.pulses.detect.scan import scan
from sepkit.pulses.examples.reading import compare
from sepkit.pulses.fits import Fits
from sepkit.pulses.rhythm import Rhythm, rhythm_odds
from sepkit.pulses.templates import Templates

CLEAR = 50.0
"""Evidence that speech, music and ambience almost never give to a template that is not in them."""
LEAST_Z = 3.2
WRONG_GAIN = -3.0
"""Log odds of a gain that is not the source's usual."""
MOST_SKIPPED = 4


def chance_rate(evidence: Tensor) -> Tensor:
    """Log of how often a background yields a candidate with this evidence, per second and nat.

    Noise explains the steep part. The long tail comes from glottal pulses, drums and crackle.
    """
    above = evidence.clamp(min=5) - 10
    return torch.logaddexp(-above / 1.5 - 1, -above / 4.5 - 1.2)


def strongest(pulses: Fits, score: Tensor, radius: float, unlike: Tensor | None = None) -> Tensor:
    """Which of the sorted pulses outscore their neighbours within `radius` samples.

    Clear pulses of kinds that are marked `unlike`, (n_kinds, n_kinds), may coincide.
    """
    if not len(pulses):
        return score > 0
    score = score.double() + 1e-9 * indices(len(score), score)
    near = neighbour_lags(pulses).abs() < radius
    if unlike is not None:
        near &= ~(unlike[pulses.kind[:, None], around(pulses.kind, 0)] & (pulses.evidence[:, None] > CLEAR))
    return score >= around(score, -math.inf).masked_fill(~near, -math.inf).amax(1)


@dataclass(frozen=True)
class Detector:
    """Templates, and what is known of the source's gains and rhythm.

    Attributes:
        usual_evidence: The median evidence of its pulses.
        jitter: Samples by which a pulse strays from where its neighbours put it.
        sensitivity: Factor on every candidate's prior odds.
        fine: See `Fitter`.
    """

    templates: Templates
    gains: GainPrior = field(default_factory=GainPrior)
    rhythm: Rhythm = field(default_factory=Rhythm)
    usual_evidence: float = CLEAR
    jitter: float = math.inf
    sensitivity: float = 1.0
    fine: bool = False

    @cached_property
    def fitter(self) -> Fitter:
        return Fitter(self.templates, self.fine)

    @cached_property
    def width(self) -> int:
        """Samples within which two candidates are taken for one pulse."""
        width = max(0.002 * self.templates.rate, self.templates.reach(0.9))
        return max(4, round(min(width, 0.6 * self.rhythm.period * self.templates.rate or width)))

    @cached_property
    def unlike(self) -> Tensor:
        waves = self.templates.waves
        return compare(waves[:, waves.norm(dim=(0, 2)).argmax()], self.width)[0] < 0.4

    @cached_property
    def usual(self) -> Tensor:
        return usual_gains([self.gains], len(self.templates.names), self.templates.waves)[0]

    def gain_odds(self, gain: Tensor, variance: Tensor, kind: Tensor) -> Tensor:
        return gain_odds(gain, variance, self.usual[kind], gain.new_tensor(self.gains.spread))

    def learned_from(self, pulses: Fits, length: int) -> "Detector":
        pulses = without_reflections(pulses, self.templates.rate)
        rate, usual = self.templates.rate, float(pulses.evidence.median()) if len(pulses) else CLEAR
        gains, rhythm = gain_priors(pulses, len(self.templates.names))[0], Rhythm.of(pulses.time / rate, length / rate)
        jitter = math.inf
        if rhythm.period:
            jitter = 0.25 + 1.5 * float((pulses.time - expected_times(pulses)).abs().nanmedian().nan_to_num(math.inf))
        return replace(self, gains=gains, rhythm=rhythm, usual_evidence=max(usual, 12.0), jitter=jitter)

    def refit(
        self,
        residual: Tensor,
        missing: Tensor | None,
        pulses: Fits,
        *,
        removed: bool = False,
        search: bool = True,
        expected: Tensor | None = None,
    ) -> Fits:
        """`Fitter.refit` under this source's priors; `expected` holds times that the rhythm predicts, or NaN."""

        def prior(rows: Tensor, kind: Tensor, fit: dict[str, Tensor]) -> Tensor:
            odds = self.gain_odds(fit["gain"], fit["gain_variance"], kind)
            if expected is None:
                return odds
            beats_off = ((fit["time"] - expected[rows, None]) / self.jitter).nan_to_num(0).to(odds)
            return odds + student(beats_off, torch.ones_like(odds))

        return self.fitter.refit(residual, missing, pulses, removed=removed, prior=prior, radius=self.width * search)

    def candidates(self, residual: Tensor, missing: Tensor | None) -> Fits:
        """Peaks of the matched filter, each fitted and weighed on its own."""
        found = scan(residual, self.templates, spacing=self.width // 2, least_z=LEAST_Z)
        # Where the audio ends within a pulse, its own cut matches as well as any.
        found = found[found.time < residual.shape[-1] - self.width - background.ORDER]
        # A peak that is both low and of the wrong gain cannot be accepted, whatever its fit shows.
        if missing is None:
            found = found[found.evidence + 1.5 * self.gain_odds(found.gain, found.gain_variance, found.kind) > 3]
        fitted = self.refit(residual, missing, found, search=False)
        # A high peak that fits badly is often a true pulse, taken for the wrong kind or a ring period off.
        doubtful = (found.evidence > 12) & (fitted.evidence < (found.evidence / 2).clamp(max=CLEAR))
        return Fits.joined([fitted[~doubtful], self.refit(residual, missing, found[doubtful])]).in_order()

    def on_the_beat(self, residual: Tensor, missing: Tensor | None, pulses: Fits) -> Fits:
        """Candidates wherever the rhythm calls for a pulse and there is none."""
        period = self.rhythm.period * self.templates.rate
        if not period or not self.gains.usual or not len(pulses):
            return pulses[:0]
        gaps = pulses.time.diff(append=pulses.time[-1:] + math.inf)[:, None]
        beats, steps = (gaps / period).round(), ramp(MOST_SKIPPED, gaps) + 1
        even = (beats <= MOST_SKIPPED + 1) & ((gaps / beats / period - 1).abs() < 0.1)
        inner = torch.where(even & (steps < beats), gaps * steps / beats, torch.nan)
        after = torch.where(~even & (gaps > 1.5 * period), period, torch.nan)
        times = pulses.time[:, None] + torch.cat([inner, after, -after.roll(1, 0)], 1)
        wanted = (times > 0) & (times < residual.shape[-1] - self.width)
        kind = pulses.kind[:, None].expand_as(times)[wanted]
        guesses = Fits.at(times[wanted], kind, self.usual[kind])
        return self.refit(residual, missing, guesses, expected=guesses.time)

    def left_over(self, pulses: Fits) -> Tensor:
        """Which are mere traces beside a clear pulse. In digital silence, even its fitting error looks like one."""
        if not len(pulses):
            return pulses.gain > 0
        size = self.templates.sizes(pulses)
        near = neighbour_lags(pulses).abs() < self.fitter.size
        return size < 0.02 * (around(size * (pulses.evidence > CLEAR), 0.0) * near).amax(1)

    def accepted(self, pulses: Fits) -> Fits:
        """Those of the sorted candidates that are likelier than not to be pulses, with their confidence."""
        odds_ = self.gain_odds(pulses.gain, pulses.gain_variance, pulses.kind)
        alone = strongest(pulses, pulses.evidence + odds_, self.width, self.unlike)
        alone &= ~self.left_over(pulses)
        pulses, evidence = pulses[alone], pulses.evidence[alone].clamp(min=1)
        # Under a loud background, little evidence is just what a true pulse would give.
        usual = torch.full_like(evidence, self.usual_evidence)
        if self.gains.usual:
            usual = usual.minimum(self.usual[pulses.kind].square() / pulses.gain_variance / 2).clamp(min=4)
        as_pulse = -(evidence.clamp(min=4) * 1.6 * (1 + 4 * (evidence / usual).log().square())).log()
        support = as_pulse - chance_rate(evidence) + odds_[alone] + math.log(self.sensitivity)
        if self.rhythm.period:  # a source that has moved keeps its beat, and a stray of the wrong size has none
            support = support.where(odds_[alone] > WRONG_GAIN, support.clamp(max=math.log(self.sensitivity) + 0.5))
        odds = rhythm_odds([self.rhythm], pulses.time / self.templates.rate, pulses.rows, support)
        return replace(pulses, confidence=odds.sigmoid())[odds > 0]

    def refined(self, audio: Tensor, missing: Tensor | None, pulses: Fits, *, skip_settled: bool = False) -> Fits:
        """Refit each pulse with the others taken out.

        A pulse is settled when its rivals were tried and lost clearly, and no other pulse is in its segment.
        """
        if not len(pulses):
            return pulses
        apart = neighbour_lags(pulses).abs() > 0.6 * self.fitter.size
        clear = (
            (pulses.evidence > 2 * CLEAR)
            & (pulses.margin > 6)
            & (pulses.margin.isfinite() | (len(self.templates.names) == 1))
        )
        settled = clear & ((~apart).sum(1) == 1) & skip_settled
        residual, expected = self.templates.residual(audio, pulses), expected_times(pulses)[~settled]
        again = self.refit(residual, missing, pulses[~settled], removed=True, expected=expected)
        return Fits.joined([pulses[settled], again]).in_order()

    def find(self, audio: Tensor, missing: Tensor | None) -> Fits:
        """The pulses in (n_channels, length) audio, in order of time."""
        pulses = self.accepted(self.candidates(audio, missing))
        if not len(pulses):
            return pulses
        pulses = self.refined(audio, missing, pulses)
        # With the clear pulses gone, the background model no longer hides the faint and overlapped ones.
        residual = self.templates.residual(audio, pulses)
        faint = [self.candidates(residual, missing), self.on_the_beat(residual, missing, pulses)]
        pulses = self.accepted(Fits.joined([pulses, *faint]).in_order())
        pulses = self.accepted(self.refined(audio, missing, pulses, skip_settled=True))
        pulses = self.in_credible_bursts(pulses, 3 if not self.gains.usual else 1)  # no gain to tell them apart by
        n_kinds = len(self.templates.names)
        pulses = pooled(with_neighbours_kinds(self.refit_doubtful(audio, missing, pulses), n_kinds), n_kinds)
        return replace(pulses, confidence=pulses.confidence * pulses.margin.sigmoid())

    def fitted_at(self, audio: Tensor, missing: Tensor | None, listed: Fits) -> Fits:
        """Gains and exact times for pulses whose kinds are given, and their times to a millisecond."""
        found = listed if not self.gains.usual else replace(listed, gain=self.usual[listed.kind])

        def prior(rows: Tensor, kind: Tensor, fit: dict[str, Tensor]) -> Tensor:
            return torch.where(kind == listed.kind[rows, None], 0, -torch.inf)

        for removed in (False, True):
            residual = self.templates.residual(audio, found) if removed else audio
            found = self.fitter.refit(
                residual, missing, found, removed=removed, prior=prior, radius=self.templates.lead // 2 + 1
            )
        return pooled(replace(found, margin=listed.margin), len(self.templates.names))

    def refit_doubtful(self, audio: Tensor, missing: Tensor | None, pulses: Fits) -> Fits:
        """Refit the pulses whose kind or gain is in doubt with the fine background model."""
        doubtful = (pulses.margin < 6) | (pulses.gain_variance > (0.04 * pulses.gain).square())
        if not doubtful.any():
            return pulses
        gains = gain_priors(pulses, len(self.templates.names), least_spread=0.02)[0]
        closer = replace(self, gains=gains, fine=True).refit(
            self.templates.residual(audio, pulses), missing, pulses[doubtful], removed=True, search=False
        )
        return Fits.joined([pulses[~doubtful], replace(closer, evidence=pulses.evidence[doubtful])]).in_order()

    def in_credible_bursts(self, pulses: Fits, caution: float = 1.0) -> Fits:
        """Drop the short, weak runs that a voice at the source's own pitch can produce."""
        burst = burst_numbers(pulses, self.templates.rate, [self.rhythm.period])
        worth = (
            pulses.evidence.clamp(max=2 * CLEAR)
            - min(0.4 * self.usual_evidence, 0.6 * CLEAR)
            + math.log(self.sensitivity)
        )
        # Speech gives a lone match of CLEAR every few minutes.
        least = 10 + min(CLEAR / 2, self.usual_evidence / 10) * caution
        return pulses[add_at(torch.zeros_like(worth), burst, worth)[burst] > least]
