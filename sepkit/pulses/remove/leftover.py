"""Whether templates have removed their pulses, or have left an echo or something that is new each time."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import Frames, blur
from sepkit.dsp.lockstep import batched
from sepkit.dsp.ragged import Ragged
from sepkit.dsp.stretches import Grid, Stretches, audio_key, bounded, joined
from sepkit.dsp.tensors import gaussian, generator, indices, power, tiny
from sepkit.pulses.fits import Fits
from sepkit.pulses.remove.train import FRAME_S, Basis, Train, Weights

NEGLIGIBLE = 0.004
"""Of `left_over`. Exact templates leave under half of this, and a room over four times as much."""
SLIGHT = 0.08
"""Of `left_over`. A still room leaves less, and then nothing is new each time, so a filter could only do harm."""
OVER_CHANCE, FAR_ABOVE = 3.0, 1e4
"""A still echo agrees by more than this many times what scrambled signs give; and a moving one keeps a pulse's weighted
energy well under this."""


@batched(audio_key)
@bounded(lambda audio, *_: 4 * len(audio))
def left_over(audios: list[Tensor], sounds: list[Tensor], lists: list[Fits], *, rate: int) -> list[float | None]:
    """What the pulses still show in 1-D audio less their sound, over what that sound showed, in its own band.

    It is None for a sound that is silent.
    """
    (stretches, audio), sound, pulses = Stretches.of(audios), joined(sounds), Fits.packed(lists)
    level = stretches.centred(sound)[1]
    scale = stretches.held(level.where(level > 0, 1))
    residual, sound = stretches.centred(audio - sound)[0] / scale, sound / scale
    pulses = replace(pulses, gain=pulses.gain / pulses.rows.median(pulses.gain)[pulses.owner])
    grid = Grid(Frames.lasting(FRAME_S, rate), stretches)
    weights = Weights.of(residual, grid, 0.0, 1e-6 * stretches.mean(sound.square()) + tiny(sound))
    colour = grid.sum(own := power(grid.stft(sound)))
    band = (30 * blur(colour) / colour.amax(1, keepdim=True)).clamp(max=1)
    whole = (grid.sum(own.mul_(weights.precision)) * band).sum(1)
    fresh = _new_each_time(residual, sound, Grid(Frames.lasting(FRAME_S / 4, rate), stretches), pulses, band)
    shares = (_shared(residual, weights, pulses, band, whole) + fresh).nan_to_num(0)
    return [share if heard > 0 else None for share, heard in torch.stack([shares, level], 1).tolist()]


def _shared(residual: Tensor, weights: Weights, pulses: Fits, band: Tensor, whole: Tensor) -> Tensor:
    """The weighted energy on which each recording's pulses agree, over the `whole` of their sound's."""
    size, rows = weights.grid.frames.size, pulses.rows
    basis = Basis.of(pulses.owner, pulses.kind, torch.zeros_like(pulses.kind), residual)
    clicks, before = residual.new_ones(rows.count, 1, 1), pulses.kind.new_zeros(rows.count)
    train = Train(pulses, clicks, basis.shares, before, 4 * size, weights.grid.stretches)
    certainty = basis.shares.transposed.pow(2) @ weights.under(train).mul_(pulses.gain.square()[:, None, None]) + 1e-9
    pulls, columns = train.matched(weights(residual)), Ragged(basis.owner, rows.count)

    def agreeing(pulls: Tensor) -> Tensor:
        agreement = basis.agreement(Frames(size, 2).stft(train.gathered(pulls)), certainty)
        return columns.sum((((agreement - 1) * (agreement > 1.5 * basis.chance)).sum(1) * band[basis.owner]).sum(1))

    found = agreeing(pulls)
    shared = 2 * found / whole
    # Held notes agree by more than noise does, whatever the pulses' signs. So does a moving source's echo, but that
    # leaves much, and keeps the templates from standing far above what is left.
    doubted = (found > 0) & ((shared < SLIGHT) | (whole > FAR_ABOVE * rows.sizes))
    if not doubted.any():
        return shared
    drawn = {count: gaussian((2, count), generator(0), residual) for count in set(rows.counts)}
    first, second = (agreeing(pulls * x) for x in torch.cat([drawn[x] for x in rows.counts], 1).sign()[..., None])
    return shared.masked_fill(doubted & (found <= OVER_CHANCE * (first + second) / 2), 0)


def _new_each_time(residual: Tensor, sound: Tensor, short: Grid, pulses: Fits, band: Tensor) -> Tensor:
    """It shows as a rise from just before each pulse to just after it."""
    band = functional.adaptive_avg_pool1d(band, short.frames.size // 2 + 1)[pulses.owner]
    place = (pulses.time / short.frames.hop).round().long()[:, None] + indices(4, band) + 1
    after, before, heard = (
        (power(short.stft(signal, short.at(pulses.owner, place - back)[0])).sum(1) * band).sum(1)
        for signal, back in ((residual, 0), (residual, 6), (sound, 0))
    )
    return pulses.rows.padded((after - 2 * before) / (heard + tiny(heard)), torch.nan).nanquantile(0.4, 1).clamp(min=0)
