"""Find pulses by their pattern in the spectrogram, whether or not their waveform repeats."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.tensors import indices, tiny
from sepkit.pulses.detect.neighbours import burst_sums, student
from sepkit.pulses.detect.scan import peaks, summit
from sepkit.pulses.fits import Fits
from sepkit.pulses.rhythm import Rhythm, rhythm_odds
from sepkit.pulses.spectrogram import BEFORE, Spectrogram, hop_at, score_of

STRONG_CELLS = 24
ANY_GAIN = -3.5
"""The least log odds that a gain gets."""
NEAREST = 4
"""Frames within which two peaks are always one."""
MASKED = 0.2
"""The share of pulses that something louder hides, and that score anywhere between chance and the usual."""
HELD = 50
"""Frames from which a sound counts as held."""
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
    def of(cls, own: Tensor, others: Tensor, seconds: float) -> "Scores":
        usual = float(own.median())
        deviation = float((own - usual).abs().mean())
        # A few pseudo-observations keep both laws sensible where the pulses are few, or fill the recording.
        spread = math.sqrt((len(own) * (1.25 * deviation) ** 2 + 3 * (0.2 * usual) ** 2) / (len(own) + 3))
        others = torch.cat([others, own.new_tensor([0.1, 0.2, 0.25, 0.3, 0.4]) * usual])
        chance, high = others.quantile(own.new_tensor([0.5, 0.9])).tolist()
        # Other starts in the background match better than its bulk, so the highest few set the tail too.
        highest = others.topk(max(3, min(12, len(others) // 4))).values
        tail = max((high - chance) / math.log(9), float(highest.mean() - highest[-1]), 0.025 * usual)
        middle = float(highest[-1]) - tail * math.log(len(others) / len(highest) / 2)
        return cls(usual, spread, max(chance, middle), tail, len(others) / seconds)

    def support(self, score: Tensor) -> Tensor:
        """Log odds that a peak is a pulse, where one pulse a second is expected."""
        low = (score - self.usual).clamp(max=0) / self.spread
        clear = 0.38 / self.spread * (1 + low.square() / 6) ** -3.5
        pulse = (1 - MASKED) * clear + MASKED / max(self.usual, 1e-3)
        above = (score - self.chance) / self.tail
        return pulse.log() + above.clamp(min=0) + math.log(2 * self.tail / self.per_second)


def near(count: int, frames: Tensor, radius: int) -> Tensor:
    marks = torch.zeros(count, dtype=torch.float32, device=frames.device).index_fill_(0, frames.clamp(0, count - 1), 1)
    return functional.max_pool1d(marks[None], 2 * radius + 1, 1, radius)[0] > 0


def strongest(score: Tensor, radius: int) -> Tensor:
    """The frames of a (n_frames,) score's positive peaks."""
    return (peaks(score, max(NEAREST, radius)) & (score > 0)).nonzero()[:, 0]


@dataclass(frozen=True)
class PatternDetector:
    """Each kind's patterns, and what is known of the source's scores and rhythm.

    Attributes:
        patterns: (n_kinds, n_bands, size) levels, as first guessed.
        learned: (n_kinds, 2, n_bands, size) levels from two halves of the recording's own pulses, if it has enough.
        share: Of the first guess in the score.
        level, wander: Each kind's usual gain, and the spread of the gains' logarithms.
        as_loud: The share of the background's best peaks whose gain is like a pulse's.
        late: Frames by which the sound starts after the patterns' onset.
        lasts: Frames after the onset for which a pulse is strong, and no other is looked for.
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
    level: Tensor | None = None
    wander: float = 1.0
    as_loud: float = 1.0

    def radius(self, heard: Spectrogram) -> int:
        period = self.rhythm.period * heard.rate / heard.hop
        return round(min(0.8 * self.lasts, 0.6 * period or math.inf))

    def find(self, heard: Spectrogram) -> Fits:
        scores = score_of(heard.match(self.patterns))
        if self.learned is not None:
            theirs = score_of(heard.match(self.learned.flatten(0, 1))).unflatten(0, (-1, 2)).mean(1)
            scores = moved(theirs, -self.late).lerp(scores, self.share)
        return self.at_onsets(self.accepted(heard, scores)[0], heard.rate)

    def at_onsets(self, pulses: Fits, rate: int) -> Fits:
        time = pulses.time + self.late * hop_at(rate)
        return replace(pulses, time=time, rival_time=time)

    def gains(self, heard: Spectrogram, place: Tensor, kind: Tensor) -> Tensor:
        """Amplitudes over the patterns', from the cells in which those are strong."""
        patterns = self.patterns if self.learned is None else self.learned.mean(1)
        strength, cells = patterns.flatten(1).topk(STRONG_CELLS)
        size, count = patterns.shape[-1], heard.levels.shape[1]
        frames = place[:, None] - BEFORE + self.late * (self.learned is not None) + cells[kind] % size
        found = (heard.levels[cells[kind] // size, frames.clamp(0, count - 1)].expm1() + 0.1) * heard.floor[
            cells[kind] // size, 0
        ]
        wanted = (strength.expm1() + 0.1) * self.floor[cells // size, 0]
        weight = (strength - strength[:, :1]).mul(0.5).exp()[kind]
        return ((found / wanted[kind]).log().mul(weight).sum(1) / weight.sum(1) / 2).exp()

    def gain_odds(self, pulses: Fits) -> Tensor:
        """The background's sounds come at any level, and a source's at about one, until it moves."""
        if self.level is None:
            return torch.zeros_like(pulses.gain)
        deviation = (pulses.gain / self.level[pulses.kind]).log()
        own = student(deviation / self.wander, torch.ones_like(deviation)) + 0.6
        return (own - math.log(self.as_loud)).clamp(min=ANY_GAIN)

    def accepted(self, heard: Spectrogram, scores: Tensor) -> tuple[Fits, Fits]:
        """The peaks of (n_kinds, n_frames) scores that are likelier than not to be pulses; and the others."""
        score, kind = scores.max(0)
        place = strongest(score, self.radius(heard))
        place = place[place < len(score) - self.lasts // 2]
        fraction, top = summit(*(score[(place + step).clamp(0, len(score) - 1)] for step in (-1, 0, 1)))
        pulses = Fits.at((place + fraction.double()) * heard.hop, kind[place], self.gains(heard, place, kind[place]))
        support = self.scores.support(top) + self.gain_odds(pulses) + math.log(self.sensitivity)
        odds = rhythm_odds([self.rhythm], pulses.time / heard.rate, pulses.rows, support)
        # Kinds peak at slightly different frames.
        nearby = functional.max_pool1d(scores[None], 5, 1, 2)[0][:, place]
        sure = (nearby * (KIND_ODDS / self.scores.usual)).softmax(0)[pulses.kind, indices(len(place), place)]
        pulses, kept = replace(pulses, evidence=top, confidence=odds.sigmoid() * sure), odds > 0
        # A burst's own pulses vouch for each other, so together they must outweigh the cost of starting one.
        worth = (support + math.log(max(1.0, 1 / (self.rhythm.period or 1))) * bool(self.rhythm.period))[kept]
        credible = burst_sums(worth, pulses[kept], heard.rate, [self.rhythm.period]) > -math.log(self.rhythm.stray_rate)
        kept = kept.masked_scatter(kept, credible)
        return pulses[kept], pulses[~kept]


def onset_frames(heard: Spectrogram, pulses: Fits) -> Tensor:
    return (pulses.time / heard.hop).round().long()


def moved(scores: Tensor, frames: int) -> Tensor:
    return functional.pad(scores, (max(0, frames), max(0, -frames))).narrow(-1, max(0, -frames), scores.shape[-1])


def extent(pattern: Tensor, anchor: int) -> tuple[int, int, int]:
    """Of the sound at a frame of (n_bands, size) levels, where it starts, is no longer strong, and has faded."""
    excess = (pattern - pattern.quantile(0.15, 1, keepdim=True)).clamp(min=0)
    # What is left of the background is faint, but in many bands.
    excess = (excess.amax(1) / (excess.max() + tiny(excess))) ** 4 @ excess.square()
    excess, frames = (excess - excess.quantile(0.1)).clamp(min=0), indices(pattern.shape[1], pattern)
    top = int((excess / (1 + (frames - anchor).abs() / (4 * BEFORE))).argmax())
    # A dip of a frame or two, as between a clock's two clicks, does not end a sound.
    sounding = functional.max_pool1d(excess[None], 5, 1, 2)[0] > 0.15 * excess[top]
    quiet = (~sounding & (frames < top)).nonzero()
    start = min(top, int(quiet[-1]) + 3) if len(quiet) else int(excess[: top + 1].argmin())
    smooth = functional.avg_pool1d(excess[None], 5, 1, 2)[0]
    strong, faded = (
        int(functional.pad(((smooth < share * smooth[top]) & (frames > top)).int(), (0, 1), value=1).argmax())
        for share in (0.25, 0.04)
    )
    # A held sound may be most of the pattern, and fill one band only, so its power shows it better than its levels.
    powers = (pattern - pattern[:, : max(1, anchor - 4)].median(1, keepdim=True).values).clamp(min=0).expm1()
    powers = powers[powers[:, anchor:].sum(1).argmax()].log1p()
    held = functional.max_pool1d(powers[None], 3, 1, 1)[0] > 0.4 * powers[anchor:].max()
    runs = (~held).cumsum(0)
    own = frames[held & (runs == runs[min(len(runs) - 1, anchor + HELD // 2)])]
    if len(own) > HELD:
        return int(own[0]), max(strong, int(own[-1])), max(faded, int(own[-1]))
    return start, strong, faded
