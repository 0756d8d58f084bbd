"""Find pulses by the rise and fall of their bands, for sources whose waveform is never the same twice."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.events import burst_numbers
from sepkit.dsp.framing import Frames, cut_at, fast_size, frame, sine_window
from sepkit.dsp.tensors import add_at, indices, power, ramp, tiny, unit
from sepkit.pulses.detect.scan import peaks, summit
from sepkit.pulses.examples.reading import ExamplePulses, period_of
from sepkit.pulses.fits import Fits
from sepkit.pulses.rhythm import Rhythm

N_BANDS = 28
LOWEST_HZ = 60.0
LONGEST_CYCLE_S = 0.4
FRAME_S = 0.012
FLOOR = 0.03
"""Of a band's mean power. A clean example decays far below what any recording lets through."""
AUDIBLE = 10.0
STEEPNESS = 14.0
"""Log odds per unit of score."""
CHANCE_SCORE = 0.4
"""About the best that speech or music scores against a foreign envelope, once a second."""


def band_powers(audio: Tensor, rate: int) -> tuple[Tensor, int]:
    """(n_bands, n_frames) power of 1-D audio in logarithmic bands, and the hop. Frame i is centred on i·hop."""
    frames = Frames.lasting(FRAME_S, rate, 8)
    spectra = power(
        torch.fft.rfft(frame(audio, frames.size, frames.hop)[3:] * sine_window(frames.size, audio).square())
    )
    hertz = (ramp(spectra.shape[-1], audio) * rate / frames.size).clamp(min=LOWEST_HZ)
    band = ((hertz / LOWEST_HZ).log() * (N_BANDS / math.log(0.51 * rate / LOWEST_HZ))).long()
    return (spectra @ functional.one_hot(band.unique(return_inverse=True)[1]).to(audio)).T, frames.hop


def loudness(powers: Tensor) -> Tensor:
    return (powers + FLOOR * powers.mean(1, keepdim=True) + 1e-7 * powers.mean() + tiny(powers)).log()


@dataclass(frozen=True)
class EnvelopeDetector:
    """Each kind's envelope in every band, and the source's rhythm.

    Attributes:
        shapes: (n_kinds, n_bands, n_frames) loudness over a cycle, of mean 0 and norm 1 in each band.
        weights: (n_kinds, n_bands), scaled so that a typical pulse of the example scores 1.
        powers: Like `shapes`: the mean power.
        before: Frames of a cycle that precede the onset.
    """

    shapes: Tensor
    weights: Tensor
    powers: Tensor
    before: int
    rate: int
    rhythm: Rhythm
    sensitivity: float = 1.0

    @classmethod
    def of(cls, example: ExamplePulses, sensitivity: float = 1.0) -> "EnvelopeDetector":
        audio, pulses, rate = example.audio / example.audio.abs().max(), example.pulses, example.templates.rate
        powers, hop = band_powers(audio, rate)
        gap = float(pulses.time.diff().median()) if len(pulses) > 1 else len(audio)
        size = max(12, round(min(gap, LONGEST_CYCLE_S * rate) / hop))
        # A pulse that dies away early in its cycle is not judged by the rest that follows.
        so_far = cut_at(powers.sum(0), (pulses.time / hop).round().long(), size * 3 // 4).sum(0).cumsum(0)
        size = max(12, min(size, 3 * int((so_far < 0.995 * so_far[-1]).sum())))
        levels, before = loudness(powers), size // 4
        place = ((pulses.time / hop).round().long()[:, None] - before + indices(size, audio)).clamp(
            0, powers.shape[1] - 1
        )
        cycles = levels[:, place].movedim(1, 0)
        cycles = unit(cycles - cycles.mean(-1, keepdim=True))
        member = functional.one_hot(pulses.kind).T.to(audio)
        member /= member.sum(1, keepdim=True).clamp(min=1)
        shapes = unit(torch.tensordot(member, cycles, 1))
        agreement = (member @ (cycles * shapes[pulses.kind]).sum(-1)).clamp(0, 0.9)
        weights = agreement.square() / (1 - agreement.square())
        weights /= (weights * agreement).sum(1, keepdim=True) + tiny(audio)
        rhythm = replace(example.rhythm or Rhythm.of(pulses.time / rate, len(audio) / rate), stray_rate=0.1)
        return cls(
            shapes,
            weights,
            torch.tensordot(member, powers[:, place].movedim(1, 0), 1),
            before,
            rate,
            rhythm,
            sensitivity,
        )

    def scores(self, powers: Tensor) -> Tensor:
        """(n_kinds, n_frames) weighted mean, over bands, of the correlation with each envelope."""
        size, count = self.shapes.shape[-1], powers.shape[1]
        levels = loudness(powers)
        levels = functional.pad(
            levels - levels.mean(1, keepdim=True), (self.before, size - self.before - 1), mode="replicate"
        )
        sums = functional.pad(torch.stack([levels, levels.square()]).double().cumsum(-1), (1, 0))
        first, second = sums[..., size:] - sums[..., :-size]
        spread = (second - first.square() / size).clamp(min=1e-3 * size).sqrt().to(powers)
        wide = fast_size(levels.shape[1])
        match = torch.fft.irfft(torch.fft.rfft(levels, wide) * torch.fft.rfft(self.shapes, wide).conj(), wide)[
            ..., :count
        ]
        # Bands in which the recording is far louder than the source could be say nothing about it.
        audible = self.powers.mean(-1) / (powers.mean(1) + 1e-6 * powers.mean() + tiny(powers))
        weights = self.weights * (AUDIBLE * audible / audible.amax(1, keepdim=True)).clamp(max=1)
        weights *= self.weights.sum(1, keepdim=True) / (weights.sum(1, keepdim=True) + tiny(powers))
        return (weights[..., None] * match / spread).sum(1)

    def scores_at(self, audio: Tensor, pulses: Fits) -> Tensor:
        powers, hop = band_powers(audio, self.rate)
        return self.scores(powers)[pulses.kind, (pulses.time / hop).round().long().clamp(0, powers.shape[1] - 1)]

    def band_ratios(self, audio: Tensor, pulses: Fits) -> Tensor:
        """(n_pulses, n_bands) power of 1-D audio at each pulse over the example's; NaN in the source's weak bands."""
        powers, hop = band_powers(audio, self.rate)
        own = self.powers[pulses.kind].double()
        heard = cut_at(powers, (pulses.time / hop).round().long() - self.before, own.shape[-1])
        loud = own.sum(-1) > 1e-3 * own.sum(-1).amax(-1, keepdim=True)
        return ((heard * own).sum(-1) / own.square().sum(-1)).where(loud, torch.nan).to(audio)

    def find(self, audio: Tensor) -> Fits:
        """The pulses in 1-D audio, with their scores as evidence."""
        powers, hop = band_powers(audio, self.rate)
        scores = self.scores(powers)
        score, kind = scores.max(0)
        place = (
            peaks(score, max(2, self.shapes.shape[-1] * (3 if self.rhythm.period else 1) // 5)) & (score > 0.1)
        ).nonzero()[:, 0]
        place = place[place * hop < len(audio)]
        fraction, top = summit(*(score[(place + step).clamp(0, len(score) - 1)] for step in (-1, 0, 1)))
        pulses = replace(Fits.at((place + fraction.double()) * hop, kind[place], torch.ones_like(top)), evidence=top)
        chance = CHANCE_SCORE
        for _ in range(2):
            support = STEEPNESS * (top - chance) + math.log(self.sensitivity)
            odds = self.rhythm.log_odds(pulses.time / self.rate, support - 2)
            # Where the source scores well, a middling score is no longer like it.
            chance = max(chance, float(top[odds > 0].median().nan_to_num(0)) - 0.28)
        confidence = odds.sigmoid() * (STEEPNESS * scores[:, place]).softmax(0).amax(0)
        pulses, support = replace(pulses, confidence=confidence)[odds > 0], support[odds > 0]
        burst = burst_numbers(pulses.time / self.rate, self.rhythm.period)
        pulses = pulses[
            add_at(torch.zeros_like(support), burst, support)[burst] > STEEPNESS * (1.0 if self.rhythm.period else 0.2)
        ]
        return (
            replace(pulses, gain=self.band_ratios(audio, pulses).nanquantile(0.25, -1).sqrt())
            if len(pulses)
            else pulses
        )

    def convincing(self, pulses: Fits) -> bool:
        """Whether these are the source's. Syllables rise and fall too, but not as strictly in time or in level."""
        if len(pulses) < 3:
            return False
        score = float(pulses.evidence.median()) + math.log(self.sensitivity) / STEEPNESS
        wander = float(pulses.gain.log().diff().abs().median())
        gaps = pulses.time.diff() / pulses.time.diff().median()
        # Tick and tock may be unevenly spaced, so a gap may also match the last but one.
        on_time = ((gaps - gaps.round()).abs() < 0.08) | ((gaps / gaps.roll(2) - 1).abs() < 0.03)
        steady = on_time.float().mean() > 0.65 or Rhythm.of(pulses.time / self.rate, 1).steadiness > 0.65
        if self.rhythm.period:
            beats = float(pulses.time.diff().median()) / self.rate / self.rhythm.period
            steady = steady and min(abs(beats / n - 1) for n in (0.5, 1, 2)) < 0.15
        if steady and len(pulses) >= 5:
            return score > 0.62 or (score > 0.45 and wander < 0.25)
        return not self.rhythm.period and score > 0.85 and wander < 0.3


def steady_beats(audio: Tensor, rate: int) -> Fits:
    """With no example: the moments at which the bands of 1-D audio rise together, if they keep a period."""
    powers, hop = band_powers(audio, rate)
    levels = loudness(powers)
    rises = functional.pad(levels[:, 4:] - levels[:, :-4], (2, 2)).clamp(min=0).mean(0)
    period = period_of(functional.avg_pool1d(rises[None], 5, 1, 2)[0], 12)
    place = peaks(rises, round(0.6 * period)).nonzero()[:, 0] if period else indices(0, audio)
    return Fits.at(place * hop, torch.zeros_like(place), torch.ones_like(place, dtype=audio.dtype))
