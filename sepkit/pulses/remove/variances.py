"""The part of each pulse's sound that is new each time: only its power is known, so a Wiener filter takes it.

A pulse's power is first the median over the aligned pulses, wherever that stands out from the rest of the recording.
It is then drawn, in turn with the background's, from the pulses that are most like it.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import Frames, blur
from sepkit.dsp.lockstep import batched
from sepkit.dsp.ragged import Ragged, length_class
from sepkit.dsp.stretches import Grid, Stretches, bounded, joined
from sepkit.dsp.tensors import indices, power, tiny, weighted_rows
from sepkit.pulses.fits import Fits
from sepkit.pulses.remove.cycles import EXAMPLE_LEAD_S as EXAMPLE_LEAD_S
from sepkit.pulses.remove.cycles import Aligned, Cycle, cycle_of
from sepkit.pulses.remove.usual import EXCESS, Shown, usual_power

RESOLUTIONS_S = (0.006, 0.02, 0.064)
PASSES = 3
CLEAR = 40.0
"""A cell shows the background if it is this many times the pulses' usual power; single pulses stray far above that."""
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


@dataclass(frozen=True)
class _Pyramid:
    """Spectrograms at ever coarser steps. `rows` says whose each frame of the finest is."""

    rows: Ragged
    like: Tensor

    @cached_property
    def _steps(self) -> list[tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]]:
        """For `weighted_rows`: the means of pairs of frames, and the linear interpolation back."""
        steps, fine, pair = [], self.rows, indices(2, self.like)
        for _ in range(4):
            coarse = fine[fine.place % 2 == 0]
            first, last = fine.bounds[coarse.owner, None], fine.bounds[coarse.owner + 1, None] - 1
            down = (first + 2 * coarse.place[:, None] + pair).minimum(last)
            place = ((fine.place + 0.5) * (coarse.sizes / fine.sizes)[fine.owner] - 0.5).clamp(min=0)[:, None]
            up = (coarse.bounds[fine.owner, None] + place.long() + pair).minimum(
                coarse.bounds[fine.owner + 1, None] - 1
            )
            steps.append(
                ((down, self.like.new_full(down.shape, 0.5)), (up, (1 - pair - place % 1).abs().to(self.like)))
            )
            fine = coarse
        return steps

    def mean(self, values: Tensor, weights: Tensor, otherwise: Tensor) -> Tensor:
        """Weighted means, over as wide an area as it takes to find weight; failing that, each stretch's `otherwise`."""
        layers = [(values * weights, weights)]
        for number, (down, _) in enumerate(self._steps):
            total, weight = (_pooled(weighted_rows(x, *down), number > 1) for x in layers[-1])
            layers.append((total, weight))
        layers.append((_pooled(total, True), _pooled(weight, True)))
        level = otherwise[self.rows.owner[self.rows.place % 2 ** len(self._steps) == 0]]
        for (total, weight), up in zip(layers[::-1], [None, None, *(x for _, x in self._steps[::-1])], strict=True):
            level = _widened(level, total)
            level = total.add_(weighted_rows(level, *up) if up else level, alpha=0.1).div_(weight + 0.1)
        return level


def _pooled(values: Tensor, across: bool) -> Tensor:
    return functional.avg_pool1d(values, 2, ceil_mode=True) if across else values


def _widened(values: Tensor, like: Tensor) -> Tensor:
    same = values.shape[1] == like.shape[1]
    return values if same else functional.interpolate(values[None], like.shape[1], mode="linear")[0]


@dataclass(frozen=True)
class _Scale:
    """The filter at one resolution.

    Attributes:
        expected: Each pulse's (n_lags, n_bins) power at first sight.
        floor: (n_stretches, n_bins) of the background.
    """

    aligned: Aligned
    spectra: Tensor
    expected: Tensor
    floor: Tensor
    shown: Shown | None

    @classmethod
    def of(cls, aligned: Aligned, audio: Tensor, shared: Tensor, examples: Tensor | None, sharp: Tensor) -> _Scale:
        frames, rate, spectra = aligned.grid.frames, aligned.rate, aligned.grid.stft(audio)
        shown = None if examples is None else aligned.shown(examples)
        expected, floor, seen = usual_power(power(spectra), aligned, shown, power(aligned.grid.stft(shared)))
        late = aligned.each(lambda x: round((EXAMPLE_LEAD_S * rate + 2 * x.lasts) / frames.hop) + 3)
        rumble, owner = expected[..., : 1 + round(LOWEST_HZ * frames.size / rate)], aligned.pulses.owner
        rumble.masked_fill_((aligned.lags >= late)[owner, :, None], 0)
        expected.masked_fill_((aligned.lags < (aligned.lead - 2) * sharp)[owner, :, None], 0)
        return cls(aligned, spectra, expected, floor, seen)

    @cached_property
    def _heard(self) -> Tensor:
        return self.aligned.grid.blur(blur(power(self.spectra)))

    @cached_property
    def _pyramid(self) -> _Pyramid:
        return _Pyramid(self.aligned.grid.rows, self.floor)

    @cached_property
    def _most(self) -> Tensor:
        return self.aligned.blur(blur(self.expected, 4), self.aligned.pulses.owner, 4).mul_(CLEAR)

    def _filled(self, unwanted: Tensor) -> Tensor:
        """The background's power: as heard where the pulses are weak, and under them as it is around them."""
        grid = self.aligned.grid
        smooth, wide = self.floor[grid.rows.owner].mul_(0.1).add_(self._heard), grid.blur(blur(unwanted))
        weight = (wide / smooth).square_().square_().mul_(CLEAR**4).add_(1).reciprocal_()
        level = self._pyramid.mean(smooth.log(), weight, self.floor.log())
        return level.exp_().mul_(1.5).clamp_(max=smooth).clamp_(min=smooth.sub(wide, alpha=EXCESS))

    def _from_their_like(self, sound: Tensor) -> Tensor:
        """Each pulse's power as a mean over the others', by likeness, and a little of its own."""
        rows = self.aligned.pulses.rows
        seen = power(sound)[self.aligned.place].where(self.aligned.owned[..., None], self.expected)
        sizes, usual = seen.sum((1, 2), keepdim=True) + tiny(seen), self.expected.sum((1, 2), keepdim=True)
        pool, table = seen / sizes, rows.padded(indices(len(seen), seen), -1)
        width = table.shape[1]
        if self.shown:
            examples = self.shown.powers / (self.shown.powers.sum((1, 2), keepdim=True) + tiny(seen))
            numbers = self.shown.rows.padded(indices(len(examples), seen) + len(seen), -1)
            pool, table = torch.cat([pool, examples]), torch.cat([table, numbers], 1)
        pool = pool.flatten(1)[table]
        shapes = (pool + 1e-12).sqrt_()
        distance = (1 - shapes[:, :width] @ shapes.mT).clamp_(min=1e-3)
        distance.diagonal(dim1=1, dim2=2).fill_(10)
        weights = (-SHARPNESS * distance.log()).masked_fill_(table[:, None] < 0, -torch.inf).softmax(2)
        # Weights that are next to nothing would give denormal products, which are slow.
        others = ((weights * (weights > 1e-9)) @ pool)[rows.owner, rows.place].view_as(seen)
        others *= sizes.minimum(LOUDEST * usual) * ((table >= 0).sum(1) > 1)[rows.owner, None, None]
        return others.lerp_(blur(seen, 4), OWN_SHARE).clamp_(max=self._most)

    def filtered(self, before: Tensor | None, *, last: bool) -> tuple[Tensor, Tensor | None]:
        """What is taken, refining what was taken `before`; and at `last`, the error's energy in each frame."""
        grid = self.aligned.grid
        sound = None if before is None else grid.stft(before)
        unwanted = self.aligned.spread(self.expected if sound is None else self._from_their_like(sound))
        wanted, error = self._filled(unwanted), None
        if sound is not None:
            wanted.lerp_(grid.blur(power(sound.sub_(self.spectra)), 4), MEMORY)
        share = unwanted / wanted.div(STRENGTH).add_(unwanted).add_(tiny(wanted))
        if last:
            kept = (KEPT_FLOOR * self.floor[grid.rows.owner] / (self._heard + tiny(wanted))).sqrt_().clamp_(max=1)
            share.clamp_(max=1 - kept)
            error = ((1 - share).square_() * unwanted + share.square() * wanted).mean(1) * grid.frames.hop
        return grid.istft(self.spectra * share), error


def unshared_sound(
    audio: Tensor, rate: int, pulses: Fits, lasts: int, examples: Tensor | None, shared: Tensor, *, sharp: bool
) -> tuple[Tensor, Tensor, int]:
    """What the filter takes from 1-D audio; the expected error's energy in each frame; and those frames' hop.

    `shared` is the sound that has been taken out of it already. With `sharp` onsets, nothing sounds before them.
    """
    return _filtered(audio, cycle_of(pulses, lasts, rate=rate), pulses, examples, shared, sharp, rate=rate)


@batched(lambda x, cycle, _, shown, *__: (x.device, x.dtype, length_class(cycle.length), shown is None or shown.shape))
@bounded(lambda audio, cycle, pulses, *_: 8 * max(len(audio), cycle.length * len(pulses)))
def _filtered(
    audios: list[Tensor],
    cycles: list[Cycle],
    lists: list[Fits],
    examples: list[Tensor],
    shared: list[Tensor],
    sharp: list[bool],
    *,
    rate: int,
) -> list[tuple[Tensor, Tensor, int]]:
    (stretches, audio), pulses, taken = Stretches.of(audios), Fits.packed(lists), None
    given = joined(shared), None if examples[0] is None else torch.stack(examples), stretches.whole(sharp)[:, None]
    grids = [Grid(Frames.lasting(seconds, rate), stretches) for seconds in RESOLUTIONS_S]
    scales = [_Scale.of(Aligned(grid, rate, pulses, cycles), audio, *given) for grid in grids]
    for count in range(PASSES + 1):
        sounds, errors = zip(*(scale.filtered(taken, last=count == PASSES) for scale in scales), strict=True)
        taken = mean = torch.stack(sounds).mean(0)
    hops = [grids[-1].frames.hop] * len(audios)
    return list(zip(stretches.apart(mean), errors[-1].split(grids[-1].counts), hops, strict=True))
