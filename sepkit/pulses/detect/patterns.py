"""Find pulses by their pattern in the spectrogram, whether or not their waveform repeats."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from sepkit.dsp.lockstep import batched
from sepkit.dsp.ragged import Ragged, Signals, each, stacked
from sepkit.dsp.tensors import indices
from sepkit.pulses.detect.neighbours import GainPrior, burst_sums, student, usual_gains
from sepkit.pulses.detect.scan import peaks, summit
from sepkit.pulses.fits import Fits
from sepkit.pulses.rhythm import Rhythm, rhythm_odds
from sepkit.pulses.series import advanced, distinct, widest
from sepkit.pulses.spectrogram import BEFORE, Spectrogram, hop_at, score_of

STRONG_CELLS = 24
ANY_GAIN = -3.5
"""The least log odds that a gain gets."""
LEAST_SCORE = 1e-3
NEAREST = 4
"""Frames within which two peaks are always one."""
MASKED = 0.2
"""The share of pulses that something louder hides, and that score anywhere between chance and the usual."""
KIND_ODDS = 12.0
"""Log odds between kinds for a difference in score as large as a pulse's usual score."""


@dataclass(frozen=True)
class Scores:
    """How this source's pulses score, and how the background's peaks do: a logistic tail, so many a second."""

    usual: float
    spread: float
    chance: float
    tail: float
    per_second: float

    @classmethod
    def of(cls, own: Tensor, others: Tensor, seconds: Sequence[float]) -> list[Scores]:
        """From rows of scores, one for each recording, which are padded with NaN."""
        usual = own.nanmedian(1, keepdim=True).values.nan_to_num(LEAST_SCORE)
        deviation = (own - usual).abs().nanmean(1, keepdim=True).nan_to_num(0)
        # A few pseudo-observations keep both laws sensible where the pulses are few, or fill the recording.
        others = torch.cat([others, each([0.1, 0.2, 0.25, 0.3, 0.4], own) * usual], 1)
        counts = [x.isfinite().sum(1, keepdim=True) for x in (own, others)]
        bulk = others.nanquantile(each([0.5, 0.9], own), 1).T
        highest = others.nan_to_num(-1).topk(min(12, others.shape[1])).values
        table = torch.cat([*counts, usual, deviation, bulk, highest], 1).tolist()
        return [cls._of(duration, *row) for duration, row in zip(seconds, table, strict=True)]

    @classmethod
    def _of(cls, seconds: float, *measures: float) -> Scores:
        count, n_others, usual, deviation, chance, high, *highest = measures
        spread = math.sqrt((count * (1.25 * deviation) ** 2 + 3 * (0.2 * usual) ** 2) / (count + 3))
        # Other starts in the background match better than its bulk, so the highest few set the tail too.
        highest = highest[: max(3, int(n_others) // 4)]
        tail = max((high - chance) / math.log(9), sum(highest) / len(highest) - highest[-1], 0.025 * usual)
        middle = highest[-1] - tail * math.log(n_others / len(highest) / 2)
        return cls(usual, spread, max(chance, middle), tail, n_others / seconds)


def _support(laws: Sequence[Scores], pulses: Fits) -> Tensor:
    """Log odds that a peak is a pulse, where one pulse a second is expected."""
    score = pulses.evidence
    table = each([(x.usual, x.spread, x.chance, x.tail, math.log(2 * x.tail / x.per_second)) for x in laws], score)
    usual, spread, chance, tail, rarity = table[pulses.owner].T
    low = (score - usual).clamp(max=0) / spread
    clear = 0.38 / spread * (1 + low.square() / 6) ** -3.5
    pulse = (1 - MASKED) * clear + MASKED / usual.clamp(min=LEAST_SCORE)
    return pulse.log() + ((score - chance) / tail).clamp(min=0) + rarity


@dataclass(frozen=True)
class PatternDetector:
    """Each kind's patterns, and what is known of the source's scores and rhythm.

    Attributes:
        patterns: (n_kinds, n_bands, size) levels, as first guessed.
        learned: (2·n_kinds, n_bands, size) levels from two halves of each kind's pulses here, if there are enough.
        share: Of the first guess in the score.
        prior: On the gains.
        as_loud: The share of the background's best peaks whose gain is like a pulse's.
        late: Frames by which the sound starts after the patterns' onset.
        lasts: Frames after the onset for which a pulse is strong, and no other is looked for.
        twin: Frames after a pulse, or before it if negative, at which its own sound matches again; or 0.
    """

    patterns: Tensor
    whitener: Tensor
    floor: Tensor
    lasts: int
    scores: Scores
    rhythm: Rhythm = field(default_factory=Rhythm)
    sensitivity: float = 1.0
    learned: Tensor | None = None
    share: float = 1.0
    late: int = 0
    prior: GainPrior = field(default_factory=GainPrior)
    as_loud: float = 1.0
    twin: int = 0

    @property
    def key(self) -> Hashable:
        """What detectors in one batch have in common."""
        return len(self.patterns), self.learned is None

    def radius(self, rate: int) -> int:
        period = self.rhythm.period * rate / hop_at(rate)
        return max(NEAREST + abs(self.twin), round(min(0.8 * self.lasts, 0.6 * period or math.inf)))

    def find(self, heard: Spectrogram) -> Fits:
        given = heard.match(self.patterns)
        return _found(heard, self, given, given if self.learned is None else heard.match(self.learned))

    def gains(self, heard: Spectrogram, place: Tensor, kind: Tensor) -> Tensor:
        """Amplitudes over the patterns', from the cells in which those are strong."""
        return _gains_at(heard, self, place, kind)


def joint_key(heard: Spectrogram, detector: PatternDetector, *_: object) -> Hashable:
    return heard.key, detector.key


def _gains(
    heard: Sequence[Spectrogram], detectors: Sequence[PatternDetector], owner: Tensor, place: Tensor, kind: Tensor
) -> Tensor:
    patterns = stacked([x.patterns if x.learned is None else x.learned for x in detectors])
    patterns = patterns.unflatten(1, (len(detectors[0].patterns), -1)).mean(2)
    strength, cells = patterns.flatten(2).topk(STRONG_CELLS)
    band, offset = cells // patterns.shape[-1], cells % patterns.shape[-1]
    floors = torch.stack([x.floor for x in heard]) / torch.stack([x.floor for x in detectors])
    scale = floors[..., 0].gather(1, band.flatten(1)).view_as(band) / (strength.expm1() + 0.1)
    weight = strength.mul(0.5).softmax(2)
    levels, rows = distinct([x.levels for x in heard])
    first, last = each([(x.late - BEFORE, y.count - 1) for x, y in zip(detectors, heard, strict=True)], place)[owner].T
    frames = ((place + first)[:, None] + offset[owner, kind]).clamp(min=0).minimum(last[:, None])
    found = levels[rows[owner, None], band[owner, kind], frames].expm1() + 0.1
    return ((found * scale[owner, kind]).log().mul(weight[owner, kind]).sum(1) / 2).exp()


@batched(joint_key)
def _gains_at(
    heard: list[Spectrogram], detectors: list[PatternDetector], places: list[Tensor], kinds: list[Tensor]
) -> list[Tensor]:
    rows = Ragged.of(places)
    return rows.apart(_gains(heard, detectors, rows.owner, torch.cat(places), torch.cat(kinds)))


def _gain_odds(detectors: Sequence[PatternDetector], pulses: Fits) -> Tensor:
    """The background's sounds come at any level, and a source's at about one, until it moves."""
    usual = usual_gains([x.prior for x in detectors], len(detectors[0].patterns), pulses.gain)
    wander, as_loud = each([(x.prior.spread, x.as_loud) for x in detectors], usual)[pulses.owner].T
    deviation = (pulses.gain / usual[pulses.owner, pulses.kind]).log()
    own = student(deviation / wander, torch.ones_like(deviation)) + 0.6
    return (own - as_loud.log()).clamp(min=ANY_GAIN).nan_to_num(0)


@dataclass(frozen=True)
class Peaks:
    """Every peak of some recordings' scores, with its height as its evidence.

    Attributes:
        place: Their frames.
        nearby: (n, n_kinds) each kind's best score there, since kinds peak at slightly different frames.
        score: (n_recordings, n_frames) the best of the kinds' scores.
    """

    pulses: Fits
    place: Tensor
    nearby: Tensor
    score: Tensor
    rate: int

    @classmethod
    def of(
        cls, heard: Sequence[Spectrogram], detectors: Sequence[PatternDetector], given: Tensor, theirs: Tensor
    ) -> Peaks:
        """From (n_recordings, 2, n_kinds, n_frames) matches of the first guesses, and of the learned patterns."""
        scores = score_of(theirs).lerp(score_of(given), each([x.share for x in detectors], given)[:, None, None])
        score = scores.amax(1)
        last, stop = torch.tensor(
            [(x.count - 1, x.count - y.lasts // 2) for x, y in zip(heard, detectors, strict=True)], device=score.device
        ).T
        early = indices(score.shape[1], score) < stop[:, None]
        owner, place = (peaks(score, NEAREST) & (score > 0) & early).nonzero().T.contiguous()
        around = (place[:, None] + (indices(5, place) - 2)).clamp(min=0).minimum(last[owner, None])
        nearby = scores[owner[:, None], :, around]
        fraction, top = summit(*nearby[:, 1:4].amax(2).T)
        kind, time = nearby[:, 2].argmax(1), (place + fraction.double()) * heard[0].hop
        pulses = Fits.at(time, kind, _gains(heard, detectors, owner, place, kind), Ragged(owner, len(heard)))
        return cls(replace(pulses, evidence=top), place, nearby.amax(1), score, heard[0].rate)

    def alone(self, detectors: Sequence[PatternDetector]) -> Tensor:
        """Which are the highest within a pulse's length."""
        highest = widest(self.score, [x.radius(self.rate) for x in detectors])
        return (highest == self.score)[self.pulses.owner, self.place]

    def judged(self, detectors: Sequence[PatternDetector]) -> tuple[Tensor, Tensor, Tensor]:
        """Which stand `alone`; which of those are likelier than not to be pulses; and their confidence."""
        alone, rhythms = self.alone(detectors), [x.rhythm for x in detectors]
        pulses = self.pulses[index := alone.nonzero()[:, 0]]
        table = [
            (x.sensitivity, 1 / min(1, x.rhythm.period or 1), 1 / x.rhythm.stray_rate, KIND_ODDS / x.scores.usual)
            for x in detectors
        ]
        sensitivity, beats, cost, sharpness = each(table, pulses.gain)[pulses.owner].T
        support = _support([x.scores for x in detectors], pulses) + _gain_odds(detectors, pulses) + sensitivity.log()
        odds = rhythm_odds(rhythms, pulses.time / self.rate, pulses.rows, support)
        sure = (self.nearby[index] * sharpness[:, None]).softmax(1).gather(1, pulses.kind[:, None])[:, 0]
        confidence = torch.zeros_like(self.pulses.gain).index_copy_(0, index, odds.sigmoid() * sure)
        # A burst's own pulses vouch for each other, so together they must outweigh the cost of starting one.
        own = (odds > 0).nonzero()[:, 0]
        worth = burst_sums((support + beats.log())[own], pulses[own], self.rate, [x.period for x in rhythms])
        return alone, torch.zeros_like(alone).index_copy_(0, index[own], worth > cost[own].log()), confidence


@batched(joint_key)
def _found(
    heard: list[Spectrogram], detectors: list[PatternDetector], given: list[Tensor], halves: list[Tensor]
) -> list[Fits]:
    late = [x.late for x in detectors]
    theirs = advanced(Signals.of(halves), late).unflatten(2, (len(detectors[0].patterns), -1)).mean(3)
    found = Peaks.of(heard, detectors, stacked(given), theirs)
    _, kept, confidence = found.judged(detectors)
    time = found.pulses.time + each(late, found.pulses.time)[found.pulses.owner] * heard[0].hop
    return replace(found.pulses, time=time, rival_time=time, confidence=confidence)[kept].apart()


def onset_frames(heard: Spectrogram, pulses: Fits) -> Tensor:
    return (pulses.time / heard.hop).round().long()
