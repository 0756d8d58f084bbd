"""Find a known source's pulses in blocks of audio."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from sepkit.dsp.lockstep import batched
from sepkit.dsp.ragged import Signals, each, length_class
from sepkit.dsp.tensors import ramp
from sepkit.pulses import background
from sepkit.pulses.detect.acceptance import CLEAR, Acceptance, strongest
from sepkit.pulses.detect.fitting import Fitter
from sepkit.pulses.detect.neighbours import (
    GainPrior,
    expected_times,
    gain_priors,
    neighbour_lags,
    pooled,
    student,
    with_neighbours_kinds,
)
from sepkit.pulses.detect.scan import scan
from sepkit.pulses.detect.segments import Layout
from sepkit.pulses.fits import Fits
from sepkit.pulses.rhythm import Rhythm
from sepkit.pulses.templates import Templates

__all__ = ["CLEAR", "Detector", "Matching", "strongest"]

LEAST_Z = 3.2
MOST_SKIPPED = 4


@dataclass(frozen=True)
class Detector:
    """Templates, and what is known of the source's gains and rhythm in one recording.

    Attributes:
        usual_evidence: The median evidence of its pulses.
        jitter: Samples by which a pulse strays from where its neighbours put it.
        sensitivity: Factor on every candidate's prior odds.
    """

    templates: Templates
    gains: GainPrior = field(default_factory=GainPrior)
    rhythm: Rhythm = field(default_factory=Rhythm)
    usual_evidence: float = CLEAR
    jitter: float = math.inf
    sensitivity: float = 1.0

    @property
    def width(self) -> int:
        """Samples within which two candidates are taken for one pulse."""
        width = max(0.002 * self.templates.rate, self.templates.reach(0.9))
        return max(4, round(min(width, 0.6 * self.rhythm.period * self.templates.rate or width)))

    def find(self, audio: Tensor, missing: Tensor | None) -> Fits:
        return _found(self, audio, missing)

    def refit(self, audio: Tensor, missing: Tensor | None, pulses: Fits) -> Fits:
        return _fitted(self, audio, missing, pulses, by=Matching.refit)

    def refined(self, audio: Tensor, missing: Tensor | None, pulses: Fits) -> Fits:
        return _fitted(self, audio, missing, pulses, by=Matching.refined)

    def learned_from(self, pulses: Fits, length: int) -> Detector:
        return _learned(self, pulses, length)


def spacing_for(detector: Detector) -> int:
    """Samples between proposals: up to half the width, in steps coarse enough for recordings to share them."""
    power = 2 ** (detector.width.bit_length() - 2)
    return 3 * power // 2 if 3 * power <= detector.width else power


def fit_key(detector: Detector, audio: Tensor, missing: Tensor | None, *_: object) -> Hashable:
    """What recordings must have in common for their pulses to be fitted together."""
    return detector.templates.key, Layout.of(detector.templates), length_class(audio.shape[-1]), missing is None


def search_key(detector: Detector, audio: Tensor, missing: Tensor | None, *_: object) -> Hashable:
    """The same, for their pulses to be found together."""
    return fit_key(detector, audio, missing), spacing_for(detector), Layout.of(detector.templates, fine=True)


@dataclass(frozen=True)
class Matching(Acceptance):
    """The detectors at work on their recordings' (n_channels, length) audio, of which some samples may be `missing`."""

    audio: Signals
    missing: Signals | None
    fine: bool = False

    @classmethod
    def of(cls, detectors: list[Detector], audio: list[Tensor], missing: list[Tensor | None]) -> Matching:
        masks = [x for x in missing if x is not None]
        return cls(detectors, Signals.of(audio), Signals.of(masks) if masks else None)

    @cached_property
    def fitter(self) -> Fitter:
        return Fitter(self.bank, self.fine)

    def refit(
        self,
        pulses: Fits,
        residual: Signals | None = None,
        *,
        removed: bool = False,
        search: bool = True,
        expected: Tensor | None = None,
    ) -> Fits:
        """`Fitter.refit` under the detectors' priors; `expected` holds times that the rhythm predicts, or NaN."""
        jitter = each([x.jitter for x in self.detectors], pulses.time)

        def prior(rows: Tensor, kind: Tensor, fit: dict[str, Tensor]) -> Tensor:
            odds = self.gain_odds(fit["gain"], fit["gain_variance"], owner := pulses.owner[rows, None], kind)
            if expected is None:
                return odds
            beats_off = ((fit["time"] - expected[rows, None]) / jitter[owner]).nan_to_num(0).to(odds)
            return odds + student(beats_off, torch.ones_like(odds))

        radii = [x.width for x in self.detectors] * search
        return self.fitter.refit(
            residual or self.audio, self.missing, pulses, removed=removed, prior=prior, radii=radii
        )

    def candidates(self, residual: Signals, most: int | None = None) -> Fits:
        """Peaks of the matched filter, or each recording's highest few, each fitted and weighed on its own."""
        found = scan(residual, self.bank, spacing=spacing_for(self.detectors[0]), least_z=LEAST_Z)
        # Where the audio ends within a pulse, its own cut matches as well as any.
        wanted = found.time < (residual.ends - self.width.long() - background.ORDER)[found.owner]
        # A peak that is both low and of the wrong gain cannot be accepted, whatever its fit shows.
        if self.missing is None:
            wanted &= (
                found.evidence + 1.5 * self.gain_odds(found.gain, found.gain_variance, found.owner, found.kind) > 3
            )
        if most:
            wanted &= found.rows.rank(found.evidence) < most
        fitted = self.refit(found := found[wanted], residual, search=False)
        # A high peak that fits badly is often a true pulse, taken for the wrong kind or a ring period off.
        doubtful = (found.evidence > 12) & (fitted.evidence < (found.evidence / 2).clamp(max=CLEAR))
        return Fits.joined([fitted[~doubtful], self.refit(found[doubtful], residual)]).in_order()

    def on_the_beat(self, residual: Signals, pulses: Fits) -> Fits:
        """Candidates wherever the rhythm calls for a pulse and there is none."""
        periods = [
            x.rhythm.period * self.rate if x.rhythm.period and x.gains.usual else math.nan for x in self.detectors
        ]
        period, since = each(periods, pulses.time)[pulses.owner, None], pulses.rows.steps(pulses.time, math.inf)
        gaps, steps = since.roll(-1)[:, None], ramp(MOST_SKIPPED, since) + 1
        beats = (gaps / period).round()
        even = (beats <= MOST_SKIPPED + 1) & ((gaps / beats / period - 1).abs() < 0.1)
        inner = torch.where(even & (steps < beats), gaps * steps / beats, torch.nan)
        lonely = ~even & (gaps > 1.5 * period)
        after, before = (
            period.where(lonely, torch.nan),
            -period.where(lonely.roll(1, 0) | since.isinf()[:, None], torch.nan),
        )
        times = pulses.time[:, None] + torch.cat([inner, after, before], 1)
        rows, columns = ((times > 0) & (times < (residual.ends - self.width.long())[pulses.owner, None])).nonzero().T
        kind, owners = pulses.kind[rows], pulses.rows[rows]
        guesses = Fits.at(times[rows, columns], kind, self.usual[owners.owner, kind], owners)
        return self.refit(guesses, residual, expected=guesses.time)

    def refined(self, pulses: Fits, *, skip_settled: bool = False) -> Fits:
        """Refit each pulse with the others taken out.

        A pulse is settled when its rivals were tried and lost clearly, and no other pulse is in its segment.
        """
        alone = (neighbour_lags(pulses).abs() <= 0.6 * self.fitter.size).sum(1) == 1
        clear = (pulses.evidence > 2 * CLEAR) & (pulses.margin > 6) & (pulses.margin.isfinite() | (self.n_kinds == 1))
        settled = clear & alone & skip_settled
        residual, expected = self.bank.residual(self.audio, pulses), expected_times(pulses)[~settled]
        again = self.refit(pulses[~settled], residual, removed=True, expected=expected)
        return Fits.joined([pulses[settled], again]).in_order()

    def find(self) -> Fits:
        """The pulses, in order of time."""
        reach = self.fitter.size
        if not len(pulses := self.accepted(self.candidates(self.audio), reach)):
            return pulses
        pulses = self.refined(pulses)
        # With the clear pulses gone, the background model no longer hides the faint and overlapped ones.
        residual = self.bank.residual(self.audio, pulses)
        faint = Fits.joined([self.candidates(residual), self.on_the_beat(residual, pulses)])
        pulses = self.accepted(Fits.joined([pulses, faint[pulses.rows.sizes[faint.owner] > 0]]).in_order(), reach)
        pulses = self.in_credible_bursts(self.accepted(self.refined(pulses, skip_settled=True), reach), caution=3)
        pulses = pooled(with_neighbours_kinds(self.refit_doubtful(pulses), self.n_kinds), self.n_kinds)
        return replace(pulses, confidence=pulses.confidence * pulses.margin.sigmoid())

    def fitted_at(self, listed: Fits) -> Fits:
        """Gains and exact times for pulses whose kinds are given, and their times to a millisecond."""
        usual = self.usual[listed.owner, listed.kind]
        found, radii = replace(listed, gain=listed.gain.where(usual.isnan(), usual)), [self.bank.own[0].lead // 2 + 1]

        def prior(rows: Tensor, kind: Tensor, fit: dict[str, Tensor]) -> Tensor:
            return torch.where(kind == listed.kind[rows, None], 0, -torch.inf)

        for removed in (False, True):
            residual = self.bank.residual(self.audio, found) if removed else self.audio
            found = self.fitter.refit(
                residual, self.missing, found, removed=removed, prior=prior, radii=radii * len(self.detectors)
            )
        return pooled(replace(found, margin=listed.margin), self.n_kinds)

    def refit_doubtful(self, pulses: Fits) -> Fits:
        """Refit the pulses whose kind or gain is in doubt with the fine background model."""
        doubtful = (pulses.margin < 6) | (pulses.gain_variance > (0.04 * pulses.gain).square())
        if not len(unsure := pulses[doubtful]):
            return pulses
        gains = gain_priors(pulses, self.n_kinds, least_spread=0.02)
        closer = replace(
            self, detectors=[replace(x, gains=y) for x, y in zip(self.detectors, gains, strict=True)], fine=True
        )
        refitted = closer.refit(unsure, self.bank.residual(self.audio, pulses), removed=True, search=False)
        return Fits.joined([pulses[~doubtful], replace(refitted, evidence=unsure.evidence)]).in_order()


@batched(search_key)
def _found(detectors: list[Detector], audio: list[Tensor], missing: list[Tensor | None]) -> list[Fits]:
    return Matching.of(detectors, audio, missing).find().apart()


@batched(fit_key)
def _fitted(
    detectors: list[Detector],
    audio: list[Tensor],
    missing: list[Tensor | None],
    pulses: list[Fits],
    *,
    by: Callable[[Matching, Fits], Fits],
) -> list[Fits]:
    return by(Matching.of(detectors, audio, missing), Fits.packed(pulses)).apart()


@batched(lambda detector, *_: detector.templates.key)
def _learned(detectors: list[Detector], pulses: list[Fits], lengths: list[int]) -> list[Detector]:
    return Acceptance(detectors).learned_from(Fits.packed(pulses), lengths)
