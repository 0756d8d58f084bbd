"""Sounds with no pulses to count: the noise of an engine that an example shows, besides the lines of a hum."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import Frames, blur
from sepkit.dsp.lockstep import batched, shared
from sepkit.dsp.ragged import Ragged, each
from sepkit.dsp.stretches import Grid, Stretches, audio_key, blur_kernel, bounded
from sepkit.dsp.tensors import dot, indices, power, ramp, tiny, unit, weighted_rows
from sepkit.dsp.wiener import PowerEstimate, enhance
from sepkit.pulses.remove.exemplars import Exemplars
from sepkit.pulses.remove.lines import LEAST_SHARE, by_channel, quiet
from sepkit.pulses.remove.lines import Lines as Lines
from sepkit.pulses.remove.variances import LOWEST_HZ

SHORTEST_S, EXAMPLE_S = 0.8, 6.0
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


def _coarse_powers(audios: list[Tensor], rate: int) -> tuple[Tensor, Ragged]:
    """(n, n_bands) power in steps of `STEP_S`, without the rumble; and whose each step is."""
    (stretches, audio), frames = Stretches.of(audios), Frames.lasting(STEP_S, rate, 2)
    grid, lowest = Grid(frames, stretches), round(LOWEST_HZ * frames.size / rate / 2)
    whole, rows = grid.inner([int(length > 2 * frames.size) for length in stretches.lengths])
    powers = power(grid.stft(audio, whole))
    bands = ((ramp(powers.shape[1], audio) / powers.shape[1]).sqrt() * N_BANDS).long()[lowest:]
    powers = powers[:, lowest:] @ functional.one_hot(bands.unique(return_inverse=True)[1]).to(audio)
    return weighted_rows(
        powers, *blur_kernel(rows.bounds[rows.owner], rows.place, rows.sizes[rows.owner], 2, powers)
    ), rows


def _windows(audios: list[Tensor], rate: int) -> tuple[Tensor, Ragged]:
    """(n, n_bands) power that is kept up in each window, and whose each window is."""
    (powers, rows), count = _coarse_powers(audios, rate), round(WINDOW_S * rate / Frames.lasting(STEP_S, rate, 2).hop)
    width = rows.sizes.clamp(max=count)[rows.owner]
    first = ((rows.place % (count // 4) == 0) & (rows.place + width <= rows.sizes[rows.owner])).nonzero()[:, 0]
    window, step = (indices(count, first) < width[first, None]).nonzero().unbind(1)
    return quiet(powers[first[window] + step], Ragged(window, len(first))), rows[first]


@batched(audio_key)
@bounded(lambda audio, _: 4 * len(audio))
def _levels(
    audios: list[Tensor], drones: list[Drone], *, rate: int, bands: float, vouched: bool
) -> list[Tensor | None]:
    """(2, n) amplitude over the example's in each window, and whether it is there; None if it is nowhere."""
    (powers, rows), (stretches, audio) = _windows(audios, rate), Stretches.of(audios)
    known = torch.stack([x.quiet for x in drones])[rows.owner]
    ratios = 10 * ((powers + tiny(powers)) / (known + tiny(powers))).log10()
    # Other sounds only add, so the level is among the lower ratios. Strong bands count for more.
    weights, (ordered, order) = known**0.4 / (known**0.4).sum(1, keepdim=True), ratios.sort()
    level = ordered.gather(1, (weights.gather(1, order).cumsum(1) < 0.3).sum(1, keepdim=True))
    alike = dot(weights, (ratios - level).abs() < SAME_DB)[:, 0] > (WITH_PULSES if vouched else bands)
    least = LEAST_SHARE / 2 * stretches.centred(audio)[1].square() / each([x.variance for x in drones], audio)
    level = 10 ** (level[:, 0] / 20)
    votes = functional.pad(
        rows.padded((alike & (level.square() > least[rows.owner])).to(level), torch.nan), (2, 2), value=torch.nan
    )
    there = votes.unfold(1, 5, 1).nanmean(2)[rows.owner, rows.place] > (0 if vouched else 0.3)
    usual = rows.median(level.where(there, torch.nan))
    curves = rows.apart(torch.stack([level.where(there, usual[rows.owner]), there.to(level)]), 1)
    return [curve if found else None for curve, found in zip(curves, usual.isfinite().tolist(), strict=True)]


@batched(audio_key)
@bounded(lambda audio, example: 2 * (len(audio) + len(example)))
def _same_peaks(audios: list[Tensor], examples: list[Tensor], *, rate: int) -> list[bool]:
    """Whether the fine detail of what the audio keeps up is the example's."""
    stretches, both = Stretches.of(examples + audios)
    grid = Grid(Frames.lasting(2 * STEP_S, rate, 2), stretches)
    powers = grid.blur(power(grid.stft(both)))
    own, theirs = (
        (quiet(powers, grid.rows) + 1e-12 * grid.mean(powers).mean(1, keepdim=True) + tiny(powers)).log().chunk(2)
    )
    over, weights = blur(theirs - own, 16), (0.15 * (own - own.amax(1, keepdim=True))).exp()
    least = over.where(weights > 0.3, torch.nan).nanquantile(0.1, 1, keepdim=True)
    weights *= (-(over - least).clamp(min=0) / 1.5).exp()  # where nothing hides it
    levels = torch.stack([own, theirs])
    return (dot(*unit(blur(levels - blur(levels, 120), 1) * weights.sqrt()))[:, 0] > SAME_PEAKS).tolist()


@batched(audio_key)
@bounded(lambda audio, _: 4 * len(audio))
def _rumble(audios: list[Tensor], colours: list[Tensor], *, rate: int) -> list[Tensor]:
    """Rumble keeps no level from moment to moment, so it is taken whole where the example has about as much."""
    stretches, audio = Stretches.of(audios)
    grid = Grid(Frames.lasting(2 * STEP_S, rate), stretches)
    share = torch.stack(colours) / (blur(grid.mean(power(spectra := grid.stft(audio)))) + tiny(audio))
    low = ramp(share.shape[1], share) < LOWEST_HZ * grid.frames.size / rate
    return stretches.apart(grid.istft(spectra * (low * (RUMBLE_RANGE * share).clamp(max=1).square())[grid.rows.owner]))


@batched(lambda example, frames: (id(example), frames))
def _upper_power(examples: list[Tensor], frames: list[Frames]) -> list[Tensor]:
    powers = blur(power(frames[0].stft(examples[0])), 2)
    return [powers.mean(0, keepdim=True).maximum(powers.quantile(0.97, 0) / 3)] * len(examples)


@dataclass(frozen=True)
class Drone:
    """What an example keeps up all the time.

    Attributes:
        example: That part of it, at a power near 1.
        variance: Its power.
        quiet: The power that it keeps up in each band.
        colour: Its mean power spectrum.
        exemplars: Its moments, if it is the whole example.
        vouched: Whether the example's pulses were found in the recording.
    """

    example: Tensor
    rate: int
    variance: float
    quiet: Tensor
    colour: Tensor
    exemplars: Exemplars | None
    vouched: bool

    @classmethod
    def of(cls, example: Tensor, rate: int, *, vouched: bool) -> Drone | None:
        return None if len(example) < SHORTEST_S * rate else cls._of(example, rate=rate, vouched=vouched)

    @staticmethod
    @shared
    def _of(example: Tensor, *, rate: int, vouched: bool) -> Drone | None:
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
        colour = blur(power(Frames.lasting(2 * STEP_S, rate).stft(example)).mean(0))
        return Drone(
            example, rate, float(example.var()), quiet(*_coarse_powers([example], rate))[0], colour, exemplars, vouched
        )

    @property
    def whole(self) -> bool:
        """Whether it is most of the example, so that any pulses are removed with it."""
        return self.exemplars is not None

    def _curves(self, audio: Tensor, bands: float = SAME_BANDS) -> Tensor | None:
        return _levels(audio, self, rate=self.rate, bands=bands, vouched=self.vouched)

    def is_in(self, audio: Tensor) -> bool:
        return any(map(self._is_in, audio - audio.mean(-1, keepdim=True)))

    def _is_in(self, audio: Tensor) -> bool:
        """Music and babble can have its rough colour, so it must have most of that, or its peaks and dips."""
        curves = self._curves(audio)
        if self.vouched or curves is None or self._curves(audio, MOST_BANDS) is not None:
            return curves is not None
        there = curves[1, indices(len(audio), audio) * curves.shape[1] // len(audio)] > 0
        return _same_peaks(audio[there], self.example, rate=self.rate)

    def heard_in(self, audio: Tensor) -> Tensor:
        return by_channel(self._heard_in, audio)

    def _heard_in(self, audio: Tensor) -> Tensor:
        if (curves := self._curves(audio)) is None:
            return torch.zeros_like(audio)
        level, gate = functional.interpolate(curves[None], len(audio), mode="linear")[0]
        audio = audio / level
        if self.exemplars:
            rest = audio - self.exemplars.heard_in(audio)
        else:
            rest = audio - _rumble(audio, self.colour, rate=self.rate)
            rest = enhance(rest, self.rate, partial(_upper_power, self.example), BETWEEN_PULSES)
        return (audio - rest) * level * gate


type Steady = Lines | Drone
