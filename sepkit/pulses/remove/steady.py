"""Sounds with no pulses to count: the lines of a hum, and the noise of an engine that an example shows."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import Frames, blur
from sepkit.dsp.tensors import indices, power, ramp, tiny, unit
from sepkit.dsp.wiener import PowerEstimate, enhance
from sepkit.pulses.remove.exemplars import Exemplars
from sepkit.pulses.remove.variances import LOWEST_HZ

LINE_FRAME_S, LINE_OVER_FLOOR, LINE_NEIGHBOURS, LOWEST_LINE_HZ = 1.0, 8.0, 30, 20.0
"""A line stands this many times above the median of so many bins on each side, in frames this long."""
LINE_SHARE = 0.3
"""Of the power, that lines must hold to count as a source."""
SHORTEST_S, EXAMPLE_S = 0.8, 6.0
LEAST_SHARE = 0.02
"""Of an example's power, or a recording's, below which its steady part is not worth removing."""
BETWEEN_PULSES = PowerEstimate(threshold=5.0, memory=0.0, weight=2.0)
RUMBLE_RANGE = 16.0
"""Times the example's power that its rumble may have in the recording."""
WHOLE = 0.4
"""From this share on, an example is removed as a whole."""
WINDOW_S, STEP_S, N_BANDS = 2.0, 0.064, 32
SAME_DB, SAME_BANDS, WITH_PULSES = 4.0, 0.55, 0.2
"""The noise is there if this share of the bands lie within so much of one level over the example's; or this
smaller share, if the example's pulses have been found."""
MOST_BANDS, SAME_PEAKS = 0.75, 0.5
"""Without pulses to vouch for it, it needs this share, or this correlation of its spectrum's fine detail."""


def _around(powers: Tensor) -> Tensor:
    padded = functional.pad(powers[None], (LINE_NEIGHBOURS,) * 2, mode="replicate")[0]
    return padded.unfold(-1, 2 * LINE_NEIGHBOURS + 1, 1).kthvalue(LINE_NEIGHBOURS // 2, -1).values * 2


@dataclass(frozen=True)
class Lines:
    """`bins` marks the frequencies of a steady periodic sound."""

    frames: Frames
    bins: Tensor
    rate: int

    @classmethod
    def of(cls, audio: Tensor, rate: int, least_share: float = LINE_SHARE) -> "Lines | None":
        """Those that last through three quarters of (n_channels, length) audio, if they are much of it."""
        frames = Frames.lasting(LINE_FRAME_S, rate)
        powers = power(frames.stft(audio - audio.mean(-1, keepdim=True))).sum(0)[3:-3]
        if len(powers) < 3:
            return None
        lasting = powers.kthvalue(1 + len(powers) // 4, 0).values
        bins = lasting > LINE_OVER_FLOOR * _around(powers.median(0).values)
        bins[: round(LOWEST_LINE_HZ * frames.size / rate)] = False
        share = float((lasting * bins).sum() / (powers.mean(0).sum() + tiny(powers)))
        return (
            cls(frames, functional.max_pool1d(bins[None].to(powers), 9, 1, 4)[0], rate) if share > least_share else None
        )

    def is_in(self, audio: Tensor) -> bool:
        own = Lines.of(audio, self.rate, LEAST_SHARE)
        shared = replace(self, bins=own.bins * self.bins).heard_in(audio) if own else None
        return shared is not None and bool(shared.var(-1).sum() > LEAST_SHARE * audio.var(-1).sum())

    def heard_in(self, audio: Tensor) -> Tensor:
        return torch.stack([self._heard_in(x - x.mean()) for x in audio])

    def _heard_in(self, audio: Tensor) -> Tensor:
        spectra = self.frames.stft(audio)
        heard = power(spectra)
        floor = _around(heard.median(0).values)
        lasting = functional.pad(heard.T[None], (4, 4), mode="replicate")[0].unfold(1, 9, 1).median(-1).values.T
        own = (lasting - 2 * floor).clamp(min=0) * self.bins
        return self.frames.istft(spectra * (own / (own + floor + tiny(own))), len(audio))


def _quiet(powers: Tensor) -> Tensor:
    """The power that each band keeps up, over the last axis."""
    return powers.kthvalue(1 + powers.shape[-1] // 4, -1).values


def _coarse_powers(audio: Tensor, rate: int) -> Tensor:
    """(n_bands, n) power in steps of `STEP_S`, without the rumble."""
    frames = Frames.lasting(STEP_S, rate, 2)
    powers = power(frames.stft(audio))[1:-1] if len(audio) > 2 * frames.size else power(frames.stft(audio))
    lowest = round(LOWEST_HZ * frames.size / rate / 2)
    bands = ((ramp(powers.shape[1], audio) / powers.shape[1]).sqrt() * N_BANDS).long()[lowest:]
    return blur((powers[:, lowest:] @ functional.one_hot(bands.unique(return_inverse=True)[1]).to(audio)).T, 2)


def _fine_levels(audio: Tensor, rate: int) -> Tensor:
    powers = blur(power(Frames.lasting(2 * STEP_S, rate, 2).stft(audio)), 1, -2)
    return (_quiet(powers.T) + 1e-12 * powers.mean() + tiny(powers)).log()


@dataclass(frozen=True)
class Drone:
    """What an example keeps up all the time.

    Attributes:
        example: That part of it, at a power near 1.
        quiet: The power that it keeps up in each band.
        exemplars: Its moments, if it is the whole example.
        vouched: Whether the example's pulses were found in the recording.
    """

    example: Tensor
    rate: int
    quiet: Tensor
    exemplars: Exemplars | None
    vouched: bool

    @classmethod
    def of(cls, example: Tensor, rate: int, *, vouched: bool) -> "Drone | None":
        if len(example) < SHORTEST_S * rate:
            return None
        example, frames = example[: round(EXAMPLE_S * rate)] / example.std(), Frames.lasting(0.032, rate)
        spectra = frames.stft(example)
        heard = blur(blur(power(spectra)), 2, -2)
        usual = heard.median(0).values
        excess = (heard / (usual + tiny(usual))).median(1).values
        resting = (functional.max_pool1d(excess[None], 5, 1, 2)[0] < 2) & (excess > 0.2)
        moments = example[: len(example) // frames.hop * frames.hop].view(-1, frames.hop).square().mean(1)
        whole = bool(usual.sum() > WHOLE * heard.mean(0).sum() and moments.median() > WHOLE / 2 * moments.mean())
        if not whole:
            length = (int(resting.sum()) - 3) * frames.hop
            if not vouched or length < SHORTEST_S / 4 * rate:
                return None
            if (example := frames.istft(spectra[resting], length)).var() < LEAST_SHARE:
                return None
        exemplars = Exemplars.of(example, rate) if whole else None
        return cls(example, rate, _quiet(_coarse_powers(example, rate)), exemplars, vouched)

    @property
    def whole(self) -> bool:
        """Whether it is most of the example, so that any pulses are removed with it."""
        return self.exemplars is not None

    def _power(self, frames: Frames) -> Tensor:
        powers = blur(power(frames.stft(self.example)), 2)
        return powers.mean(0, keepdim=True).maximum(powers.quantile(0.97, 0) / 3)

    def _sound_in(self, audio: Tensor) -> Tensor:
        rumble = self._rumble_in(audio)
        audio = audio - rumble
        if self.exemplars:
            return rumble + self.exemplars.heard_in(audio)
        return rumble + audio - enhance(audio, self.rate, self._power, BETWEEN_PULSES)

    def _rumble_in(self, audio: Tensor) -> Tensor:
        """Rumble keeps no level from moment to moment, so it is taken whole where the example has about as much."""
        frames = Frames.lasting(2 * STEP_S, self.rate)
        spectra = frames.stft(audio)
        share = blur(power(frames.stft(self.example)).mean(0)) / (blur(power(spectra).mean(0)) + tiny(audio))
        low = ramp(len(share), share) < LOWEST_HZ * frames.size / self.rate
        return frames.istft(spectra * (low * (RUMBLE_RANGE * share).clamp(max=1).square()), len(audio))

    def levels(self, audio: Tensor, bands: float = SAME_BANDS) -> Tensor:
        """Its amplitude over the example's in each window of 1-D audio, or 0 where it is not there."""
        rate = self.rate
        powers, count = _coarse_powers(audio, rate), round(WINDOW_S * rate / Frames.lasting(STEP_S, rate, 2).hop)
        windows = powers.unfold(1, min(count, powers.shape[1]), count // 4)
        ratios = 10 * ((_quiet(windows) + tiny(powers)) / (self.quiet[:, None] + tiny(powers))).log10()
        # Other sounds only add, so the level is among the lower ratios. Strong bands count for more.
        weights = self.quiet**0.4 / (self.quiet**0.4).sum()
        ordered, order = ratios.sort(0)
        level = ordered.gather(0, (weights[order].cumsum(0) < 0.3).sum(0, keepdim=True))[0]
        alike = weights @ ((ratios - level).abs() < SAME_DB).to(level) > (WITH_PULSES if self.vouched else bands)
        worth = 10 ** (level / 10) * self.example.var() > LEAST_SHARE / 2 * audio.var()
        there = functional.avg_pool1d((alike & worth)[None].to(level), 5, 1, 2, count_include_pad=False)[0]
        there = there > (0 if self.vouched else 0.3)
        return 10 ** (level / 20) * there

    def is_in(self, audio: Tensor) -> bool:
        return any(self._is_in(x - x.mean()) for x in audio)

    def _is_in(self, audio: Tensor) -> bool:
        """Music and babble can have its rough colour, so it must have most of that, or its peaks and dips."""
        there = self.levels(audio) > 0
        if self.vouched or not there.any() or self.levels(audio, MOST_BANDS).any():
            return bool(there.any())
        heard = audio[there[indices(len(audio), audio) * len(there) // len(audio)]]
        own, theirs = (_fine_levels(x, self.rate) for x in (self.example, heard))
        over, weights = blur(theirs - own, 16), (0.15 * (own - own.max())).exp()
        weights *= (-(over - over[weights > 0.3].quantile(0.1)).clamp(min=0) / 1.5).exp()  # where nothing hides it
        own, theirs = (unit(blur(x - blur(x, 120), 1) * weights.sqrt()) for x in (own, theirs))
        return bool(own @ theirs > SAME_PEAKS)

    def heard_in(self, audio: Tensor) -> Tensor:
        sound = torch.zeros_like(audio)
        for heard, own in zip(audio - audio.mean(-1, keepdim=True), sound, strict=True):
            if (levels := self.levels(heard)).any():
                curves = torch.stack([levels.where(levels > 0, levels[levels > 0].median()), (levels > 0).to(levels)])
                level, gate = functional.interpolate(curves[None], len(heard), mode="linear")[0]
                own += self._sound_in(heard / level) * level * gate
        return sound


Steady = Lines | Drone
