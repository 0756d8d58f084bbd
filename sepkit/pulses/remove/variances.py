"""The part of each pulse's sound that is new each time: only its power is known, so a Wiener filter takes it.

A pulse's power is first the median over the aligned pulses, wherever that stands out from the rest of the recording.
It is then drawn, in turn with the background's, from the pulses that are most like it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import Frames, blur
from sepkit.dsp.tensors import indices, power, tiny
from sepkit.pulses.fits import Fits

RESOLUTIONS_S = (0.006, 0.02, 0.064)
PASSES = 3
TAIL_S = 0.5
"""How long after a pulse's strong part its power is looked for."""
EXAMPLE_LEAD_S = 0.08
"""How long before its onset a pulse's power is looked for: a tick may have a faint first knock."""
MOST_COMPARED = 48
SIGNIFICANT = 1.8
"""Standard errors by which the pulses' usual level must exceed the background's."""
CLEAR = 40.0
"""A cell shows the background if it is this many times the pulses' usual power; single pulses stray far above that."""
EXCESS = 15.0
"""Under a pulse, power counts as the background's where it is over this many times the pulses'."""
STRENGTH = 2.5
"""Factor on the pulses' power in the gain. Their median and their filtered likes both fall short of their mean."""
KEPT_FLOOR = 0.2
"""The share of the background's floor below which nothing is filtered, so that no hole is left."""
SHARPNESS, OWN_SHARE = 9.0, 0.1
"""A pulse's likes weigh as their distance to the minus this power; and it supplies this share of its power itself."""
LOUDEST = 6.0
"""Times its usual energy that a pulse may have."""
LOWEST_HZ = 90.0
"""Rumble below this can keep step with the pulses by chance, and is taken only while they are strong."""
MEMORY = 0.7
"""Of the last pass's background in the next."""
MEMORY_S = 0.4
"""About how long the background keeps its level in a band."""
FADING = 8.0
"""How far an echo's power may rise again over its lowest so far."""
FEW = 8
"""With fewer pulses, their median holds too much of the background, and any examples bound it."""


@dataclass(frozen=True)
class Aligned:
    """The frames of a spectrogram that follow each pulse's onset.

    Attributes:
        place: (n_pulses, n_lags) frames.
        owned: Which of those come before the next pulse's.
        resting: Frames that show the background: away from the pulses if it `rests`, or else just before them.
        memory: `MEMORY_S` in samples.
        lead: The lag of the onset.
        fading: The lag from which only the echo is left.
    """

    frames: Frames
    place: Tensor
    owned: Tensor
    resting: Tensor
    rests: bool
    memory: float
    lead: int
    fading: int

    @classmethod
    def of(cls, frames: Frames, count: int, rate: int, pulses: Fits, lasts: int) -> "Aligned":
        gap = float(pulses.time.diff().median()) if len(pulses) > 1 else rate
        first = (pulses.time / frames.hop + 1).round().long()
        lead = max(3, round(min(EXAMPLE_LEAD_S * rate, 0.3 * gap) / frames.hop))
        place = (
            first[:, None] - lead + indices(round(min(lasts + TAIL_S * rate, 1.2 * gap) / frames.hop) + lead + 1, first)
        )
        owned = (
            (place < functional.pad(first[1:] - lead, (0, 1), value=count)[:, None]) & (place >= 0) & (place < count)
        )
        place = place.clamp(0, count - 1)
        near = place[:, : lead + round((lasts + 0.15 * rate) / frames.hop)].flatten()
        resting = torch.ones(count, dtype=torch.bool, device=place.device).index_fill_(0, near, False).nonzero()[:, 0]
        rests = len(resting) * frames.hop > 2 * MEMORY_S * rate
        return cls(
            frames,
            place,
            owned,
            resting if rests else place[:, :2].flatten(),
            rests,
            MEMORY_S * rate,
            lead,
            lead + 2 + round(2 * lasts / frames.hop),
        )

    def spread(self, values: Tensor, like: Tensor) -> Tensor:
        return torch.zeros_like(like).index_put_(
            (self.place.flatten(),), (values * self.owned[..., None]).flatten(0, 1), accumulate=True
        )

    def shown(self, examples: Tensor, rate: int) -> Tensor:
        """(n_examples, n_lags, n_bins) power of the examples' pulses at the same lags."""
        powers, first = (
            power(self.frames.stft(examples)),
            round(EXAMPLE_LEAD_S * rate / self.frames.hop + 1) - self.lead,
        )
        return functional.pad(powers, (0, 0, -first, first + self.place.shape[1] - powers.shape[1]))


def _beside(shown: Tensor, middle: Tensor, usual: Tensor) -> tuple[Tensor, Tensor]:
    """The examples' powers, moved in time and scaled to lie on the pulses' (n_lags, n_bins) median power.

    Where a shared sound has been taken out, only a part may be left. The second result is scaled to that part.
    """
    heard, typical = (middle - usual).clamp(min=0).sqrt(), shown.mean(0).sqrt()
    likeness = torch.fft.irfft((torch.fft.rfft(heard.T) * torch.fft.rfft(typical.T).conj()).sum(0), len(middle))
    shown = shown[:, (indices(len(middle), shown) - likeness.argmax()) % len(middle)]
    typical = blur(shown.mean(0), 2).flatten() + tiny(shown)
    cells = torch.stack([typical, typical * heard.flatten()]).topk(min(64, len(typical))).indices
    whole, part = (middle.flatten() / typical)[cells].median(1).values
    return shown * whole, typical.view_as(middle) * part.maximum(whole)


def _in_colour(colour: Tensor, excess: Tensor) -> Tensor:
    """As much of a (n_bins,) power spectrum as lies under (n_lags, n_bins) excess power in half of its own bands.

    An echo has the colour of the sound that the pulses share, which shows it in bands where a voice would hide it.
    """
    colour = blur(colour, min(64, len(colour) // 8)) + tiny(colour)
    ratios, order = (excess / colour).sort(1)
    place = ((colour.sqrt() / colour.sqrt().sum())[order].cumsum(1) < 0.5).sum(1, keepdim=True)
    return (2 * ratios.gather(1, place) * colour).minimum(excess).clamp(min=0)


def usual_power(
    heard: Tensor, aligned: Aligned, pulses: Fits, shown: Tensor | None = None, shared: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each pulse's (n_lags, n_bins) power at first sight; the background's floor; the examples at the pulses' level."""
    levels = (blur(heard, 2) + 1e-9 * heard.mean() + tiny(heard)).log()
    rest = levels[aligned.resting[:: 1 + len(aligned.resting) // 300]]
    low, usual = rest.quantile(rest.new_tensor([0.2, 0.5]), 0)
    gains = (pulses.gain / pulses.gain.median()).clamp(0.2, 5).square()[:, None, None]

    def quantiles(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        few = rows[:: 1 + len(rows) // MOST_COMPARED]
        own = (levels[aligned.place[few]] - gains[few].log()).masked_fill_(~aligned.owned[few, :, None], torch.nan)
        least, middle = own.nanquantile(own.new_tensor([0.12, 0.5]), 0).nan_to_num(-60)
        return least, middle, aligned.owned[few].to(own).sum(0)[:, None]

    def rise(level: Tensor, base: Tensor, error: Tensor, count: Tensor) -> Tensor:
        standing = blur((level - base) / (1.5 * error), 2) * (count > 2)
        return (level.exp() - base.exp()).clamp(min=0) * (standing - SIGNIFICANT).mul(2).sigmoid() * (standing > 1)

    def echo_of(rows: Tensor, least: Tensor, middle: Tensor, count: Tensor) -> Tensor:
        """The rise of the whole cycle over the rest of the recording. Unlike a voice, an echo never pauses."""
        # The background keeps its level for a while, so this is measured far less often than there are pulses.
        per_moment = aligned.memory / aligned.frames.hop
        moments = count.clamp(min=1, max=max(3, int(aligned.owned[rows].sum() / per_moment)))
        error = 1 / moments + aligned.rests * per_moment / len(aligned.resting)
        return rise(middle.minimum(least + 1.5), usual, (usual - low + 0.1) * error.sqrt(), count)

    pooled = quantiles(everyone := indices(len(pulses), heard))
    common = echo_of(everyone, *pooled)
    expected, examples = heard.new_zeros(*aligned.place.shape, heard.shape[1]), []
    # Kinds with few pulses are too rare for a median of their own.
    kinds = pulses.kind.where((pulses.kind[:, None] == pulses.kind).sum(1) >= FEW // 2, pulses.kind.mode().values)
    for kind in kinds.unique():
        rows = (kinds == kind).nonzero()[:, 0]
        least, middle, count = pooled if len(rows) == len(pulses) else quantiles(rows)
        echo = common.maximum(echo_of(rows, least, middle, count)) if len(rows) >= 2 * FEW else common
        if shared is not None and len(rows) >= 2 * FEW:
            colour = (shared[aligned.place[rows]] * aligned.owned[rows, :, None]).mean((0, 1))
            echo = echo.maximum(_in_colour(colour, (middle.minimum(least + 1.5).exp() - usual.exp()) * (count > 2)))
        lowest = blur(middle[count[:, 0] >= count.max() / 2], 2, -2).amin(0).maximum(usual)
        # The background may vary more under these pulses than elsewhere.
        spread = (usual - low).maximum(0.7 * (middle - least).median(0).values) + 0.1
        mean = rise(middle, lowest, spread / count.clamp(min=1).sqrt(), count).maximum(echo.minimum(2 * middle.exp()))
        # An echo only fades, so a rise that comes after a gap is the background's.
        mean[aligned.fading :] = mean[aligned.fading :].minimum(
            FADING * blur(blur(mean, 4), 2, -2)[aligned.fading :].cummin(0).values
        )
        if shown is not None:
            own, most = _beside(shown, middle.exp(), usual.exp())
            mean = mean.maximum(blur(own.mean(0), 2).minimum(2 * middle.exp()))
            mean = mean.minimum(EXCESS * blur(most, 4, -2)) if len(rows) < FEW else mean
            examples.append(own.minimum(10 * blur(middle.exp(), 1, -2)))
        expected[rows] = (mean * gains[rows]).to(expected)
    return expected, low.exp(), torch.cat(examples) if examples else None


def filled(heard: Tensor, unwanted: Tensor, floor: Tensor) -> Tensor:
    """The background's power: as heard where the pulses are weak, and under them as it is around them."""
    smooth = blur(blur(heard, 1), 1, -2) + 0.1 * floor
    wide = blur(blur(unwanted, 1), 1, -2)
    weight = (1 / (1 + (CLEAR * wide / smooth) ** 4))[None]
    layers = [torch.cat([weight * smooth.log(), weight])]
    for size in ((2, 1), (2, 1), (2, 2), (2, 2), (1, 2)):
        layers.append(functional.avg_pool2d(layers[-1], size, ceil_mode=True))
    level = floor.log().expand(1, 1, -1)
    for layer in reversed(layers):
        level = functional.interpolate(level[None], layer.shape[1:], mode="bilinear")[0]
        level = (layer[:1] + 0.1 * level) / (layer[1:] + 0.1)
    return (1.5 * level[0].exp()).minimum(smooth).maximum(smooth - EXCESS * wide)


def from_their_like(own: Tensor, expected: Tensor, aligned: Aligned, pulses: Fits, shown: Tensor | None) -> Tensor:
    """Each pulse's power as a mean over the others', by likeness, and a little of its own."""
    seen = torch.where(aligned.owned[..., None], own, expected)
    sizes = seen.sum((1, 2), keepdim=True) + tiny(seen)
    usual = expected.sum((1, 2), keepdim=True)
    pool = (
        seen / sizes
        if shown is None
        else torch.cat([seen / sizes, shown / (shown.sum((1, 2), keepdim=True) + tiny(seen))])
    )
    shapes = (pool.flatten(1) + 1e-12).sqrt()
    distance = (1 - shapes[: len(seen)] @ shapes.T).clamp(min=1e-3)
    distance.diagonal().fill_(10)
    weights = (-SHARPNESS * distance.log()).softmax(1)
    others = (weights @ pool.flatten(1)).view_as(seen) * sizes.minimum(LOUDEST * usual) * (len(pool) > 1)
    return others.lerp(blur(seen, 4), OWN_SHARE).minimum(CLEAR * blur(blur(expected, 4), 4, -2))


def unshared_sound(
    audio: Tensor, rate: int, pulses: Fits, lasts: int, examples: Tensor | None, shared: Tensor, *, sharp: bool
) -> tuple[Tensor, Tensor, int]:
    """What the filter takes from 1-D audio; the expected error's energy in each frame; and those frames' hop.

    `shared` is the sound that has been taken out of it already. With `sharp` onsets, nothing sounds before them.
    """
    scales, taken = [], torch.zeros_like(audio)
    for seconds in RESOLUTIONS_S:
        spectra = (frames := Frames.lasting(seconds, rate)).stft(audio)
        aligned = Aligned.of(frames, len(spectra), rate, pulses, lasts)
        shown = None if examples is None else aligned.shown(examples, rate)
        expected, floor, shown = usual_power(power(spectra), aligned, pulses, shown, power(frames.stft(shared)))
        late = round((EXAMPLE_LEAD_S * rate + 2 * lasts) / frames.hop) + 3
        expected[:, late:, : 1 + round(LOWEST_HZ * frames.size / rate)] = 0
        expected[:, : max(0, aligned.lead - 2) * sharp] = 0
        scales.append((aligned, spectra, expected, floor, shown))
    for count in range(PASSES + 1):
        before, taken = taken, torch.zeros_like(audio)
        for aligned, spectra, expected, floor, shown in scales:
            frames, heard = aligned.frames, power(spectra)
            if count:
                sound = frames.stft(before)
                expected = from_their_like(power(sound[aligned.place]), expected, aligned, pulses, shown)
            unwanted = aligned.spread(expected, heard)
            wanted = filled(heard, unwanted, floor)
            if count:
                wanted = wanted.lerp(blur(power(spectra - sound), 4, -2), MEMORY)
            gain = (wanted + tiny(heard)) / (wanted + STRENGTH * unwanted + tiny(heard))
            if count == PASSES:
                gain = gain.maximum((KEPT_FLOOR * floor / (blur(blur(heard), 1, -2) + tiny(heard))).sqrt().clamp(max=1))
            taken += frames.istft(spectra * (1 - gain), len(audio)) / len(scales)
    return taken, (gain.square() * unwanted + (1 - gain).square() * wanted).mean(1) * frames.hop, frames.hop
