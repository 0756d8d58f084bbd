"""Bring pulses whose times are known to a millisecond or so into step, to a fraction of a sample."""

import torch
from torch import Tensor

from sepkit.dsp.framing import Frames, blur, cut_between, delay, fast_size
from sepkit.dsp.lockstep import batched
from sepkit.dsp.ragged import length_class
from sepkit.dsp.sparse import Sparse
from sepkit.dsp.stretches import Grid, Spacing, Stretches, as_complex, as_real, audio_key, bounded
from sepkit.dsp.tensors import indices, power, ramp, tiny, unit
from sepkit.pulses.detect.scan import summit
from sepkit.pulses.fits import Fits
from sepkit.pulses.remove.cycles import Aligned, Cycle, cycle_of
from sepkit.pulses.remove.usual import usual_power

DOUBT_S = 0.003
"""About the largest error of a time that the spectrogram gives."""
NEIGHBOURS = 3.0
"""A pulse this many places away weighs 1 / e as much as the next one."""
FINE = 4
ROUNDS = 3
MOST_S = 0.15
TRIED = 6
"""Pulses that all are first compared with."""


def aligned(audio: Tensor, rate: int, pulses: Fits, lasts: int) -> Tensor:
    """The time at which each pulse best matches the others of its kind, the nearest most."""
    clear = _cleared(audio, cycle_of(pulses, lasts, rate=rate), pulses, rate=rate)
    reach = max(2, round(2 * DOUBT_S * rate))
    span = min(round(MOST_S * rate), lasts + 4 * reach) + reach
    return _in_step(clear, pulses, span, size=fast_size(span + 2 * reach), reach=reach, rate=rate)


@batched(lambda audio, cycle, _: (audio.device, audio.dtype, length_class(cycle.length)))
@bounded(lambda audio, cycle, pulses: 4 * max(len(audio), cycle.length * len(pulses)))
def _cleared(audios: list[Tensor], cycles: list[Cycle], lists: list[Fits], *, rate: int) -> list[Tensor]:
    """The audio, weighted towards the cells that the pulses dominate."""
    stretches, audio = Stretches.of(audios)
    grid = Grid(Frames.lasting(0.016, rate), stretches)
    cells, heard = Aligned(grid, rate, Fits.packed(lists), cycles), power(spectra := grid.stft(audio))
    own = cells.spread(usual_power(heard, cells)[0])
    most = grid.rows.max(own.amax(1))[grid.rows.owner, None]
    weight = (
        own / (grid.blur(blur(heard)).maximum(own) + tiny(own)) ** 1.5 * own.sqrt().sqrt() / (most**0.25 + tiny(own))
    )
    return stretches.apart(grid.istft(spectra * weight))


def _shapes(audios: list[Tensor], pulses: Fits, spans: list[int], size: int, reach: int) -> Tensor:
    """The spectrum, of norm 1, of each pulse's span from `reach` before it."""
    stretches, audio = Stretches.of(audios)
    spacing, length = Spacing(stretches, (2 * size,) * (len(audios) + 1)), size - 2 * reach
    heard = cut_between(spacing.opened(audio), pulses.time - reach + spacing.starts[pulses.owner], length)
    rise = ramp(length, audio) + 0.5
    edges = (rise.minimum(stretches.whole(spans)[:, None] - rise) / (reach / 2)).clamp(0, 1)
    return as_complex(
        unit(as_real(torch.fft.rfft(heard * (edges * (torch.pi / 2)).sin().square()[pulses.owner], size)))
    )


@batched(audio_key)
@bounded(lambda _, pulses, span: 2 * TRIED * FINE * span * len(pulses))
def _in_step(
    audios: list[Tensor], lists: list[Fits], spans: list[int], *, size: int, reach: int, rate: int
) -> list[Tensor]:
    rows = (pulses := Fits.packed(lists)).rows
    shapes, lags = _shapes(audios, pulses, spans, size, reach), ramp(2 * FINE * reach + 1, pulses.gain) / FINE - reach
    prior = torch.exp(-(lags / (DOUBT_S * rate)).square() / 8)

    def best(references: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
        match = torch.fft.irfft(own * references.conj(), FINE * size)
        match = torch.cat([match[..., -FINE * reach :], match[..., : FINE * reach + 1]], -1) * prior
        place = match[..., 1:-1].argmax(-1, keepdim=True)
        fraction, top = summit(*(match.gather(-1, place + step) for step in range(3)))
        return (lags[place + 1] + fraction / FINE)[..., 0], top[..., 0] * (FINE * size / 2)

    def kin(places: Tensor) -> tuple[Tensor, Tensor]:
        """The pulses at these places in each one's recording, and which are others of its kind."""
        inside = places < rows.sizes[rows.owner, None]
        others = rows.bounds[rows.owner, None] + places * inside
        return others, inside & (places != rows.place[:, None]) & (pulses.kind[others] == pulses.kind[:, None])

    # Each pulse is first tried against a few others, and all start from the one that suits most.
    tried, alike = kin(indices(TRIED, shapes) * (1 + rows.sizes // TRIED)[rows.owner, None])
    moves, likeness = best(shapes[tried], shapes[:, None])
    moves = moves.gather(1, rows.sum((likeness * alike).T).argmax(0)[rows.owner, None])[:, 0]
    others, alike = kin(places := indices(max(rows.counts), shapes))
    nearness = (-(places - rows.place[:, None]).abs().to(moves) / NEIGHBOURS).exp() + 0.03
    weights = Sparse.of(others, alike * nearness, len(pulses))
    for count in range(ROUNDS):
        found, _ = best(as_complex(unit(weights @ as_real(shapes * delay(-moves, size)))), shapes)
        # Half move at a time, or neighbours would swap places.
        moves = found.where(rows.place % 2 == count % 2, moves) if count < ROUNDS - 1 else found
    return rows.apart(pulses.time + (moves - rows.median(moves)[rows.owner]))
