"""Remove a source whose pulses never repeat exactly, by finding each moment's likes in an example of it.

The source has two parts. Its waveform is predicted from the cycles that resemble it, in the bands where
that works on the example itself. What is left has a power that the example's closest moments supply,
and goes by a Wiener filter.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import Frames, blur, sine_window
from sepkit.dsp.lockstep import batched
from sepkit.dsp.products import inner
from sepkit.dsp.ragged import Signals, stacked
from sepkit.dsp.stretches import Grid, Stretches, abreast, audio_key, bounded, joined
from sepkit.dsp.tensors import chunk_rows, indices, power, ramp, tiny
from sepkit.dsp.wiener import PowerEstimate, enhance
from sepkit.pulses.detect.scan import correlate

ESTIMATE = PowerEstimate(threshold=4.0, memory=0.5, weight=1.8)
PASSES = 3
CYCLE_FRAME_S = 0.25
N_CYCLES = 14
LEAST_LAG_S = 0.0625
"""Nearer than this, a voice that leaked into the estimate would predict itself."""
NEARBY_S = 1.5
CONTEXT_S = 0.3
N_MOMENTS = 6
N_BANDS = 24
COMPRESSION = 0.2


def predicted(signal: Tensor, example: Tensor, rate: int) -> Tensor:
    """Each frame of a 1-D signal as the mean of its best matches, nearby in the signal or in the example."""
    frames, near = Frames.lasting(CYCLE_FRAME_S, rate, 2), round(NEARBY_S * rate)
    pieces, count = frames.cut(signal), max(1, 2 * near // frames.hop)

    def matched(row: int) -> Tensor:
        own, first = pieces[row : row + count], max(0, row * frames.hop - near)
        pool = torch.cat([example, signal[first : (row + len(own)) * frames.hop + near]])
        return _best_matches(pool, own, (row - 1) * frames.hop - first + len(example), rate=rate)

    rows = range(0, len(pieces), count)
    return frames.join(
        torch.cat(abreast(matched, rows, [count * (len(example) + 4 * near)] * len(rows), signal)), len(signal)
    )


@batched(audio_key)
@bounded(lambda pool, pieces, _: len(pool) * len(pieces))
def _best_matches(pools: list[Tensor], parts: list[Tensor], places: list[int], *, rate: int) -> list[Tensor]:
    """For (n, size) half-overlapped frames, the first of which lies at this place in the pool."""
    cell, pieces = max(1, rate // 125), stacked([x.T for x in parts]).mT
    lengths = tuple(len(x) + -len(x) % cell + N_CYCLES * cell for x in pools)
    pool, size = Signals(stacked(pools, max(lengths)), lengths), pieces.shape[-1]
    window, lags = sine_window(size, pieces), indices(max(lengths), pieces)
    energy = pool.like(correlate(pool.samples[:, None].square(), window.square()[None, None]))
    norms = energy.samples.clamp(min=1e-3 * energy.mean()) * pieces.square().sum(2, keepdim=True)
    likeness = correlate(pool.samples[:, None], (pieces * window)[:, :, None]) / norms.sqrt_().add_(tiny(pieces))
    own = (lags.new_tensor(places)[:, None] + indices(pieces.shape[1], lags) * (size // 2))[..., None]
    likeness.masked_fill_((lags >= own - int(LEAST_LAG_S * rate)) & (lags <= own + int(LEAST_LAG_S * rate)), 0)
    best, within = pool.like(likeness).samples.unflatten(2, (-1, cell)).max(-1)
    best, chosen = (best * (best == functional.max_pool1d(best, 7, 1, 3))).topk(N_CYCLES)
    owner = indices(len(pool), lags).repeat_interleave(best[0].numel())
    matches = pool.cut(owner, (chosen * cell + within.gather(2, chosen)).flatten(), size).unflatten(0, best.shape)
    weight = (best > 0) / (1 - best.clamp(max=0.97).square())
    means = (weight[:, :, None] @ matches)[:, :, 0] * window / weight.sum(2, keepdim=True).clamp(min=1)
    return [mean[: len(own)] for mean, own in zip(means, parts, strict=True)]


def similar_power(source: Tensor, other: Tensor, example: Tensor, grid: Grid, rate: int) -> Tensor:
    """The source's (n_frames, n_bins) power, as the mean over the example's most similar moments.

    Args:
        source: Estimated power of the source.
        other: Estimated power of everything else. Bands that it dominates count for little.
        example: The example's power, at half the hop.
        grid: The frames of the first two.
        rate: The sample rate.
    """
    half = max(1, round(CONTEXT_S * rate / grid.frames.hop / 2))
    stride, n_bins, rows = max(1, half // 4), source.shape[-1], grid.rows
    half //= stride
    bands = functional.one_hot(((ramp(n_bins, source) / n_bins).sqrt() * N_BANDS).long(), N_BANDS).to(source)

    def context(place: Tensor, last: Tensor | int, step: int) -> Tensor:
        place = place[:, None] + step * (indices(2 * half + 1, place) - half)
        return (last - (last - place.abs()).abs()).clamp(min=0)

    source, other, known = source @ bands, other @ bands, example @ bands
    usual = known.mean(0) + 1e-4 * known.mean(0).max() + tiny(known)
    around = context(rows.place, rows.sizes[rows.owner, None] - 1, stride) + rows.bounds[rows.owner, None]
    weight = ((source / (source + other + tiny(source))) ** 3)[around] * sine_window(2 * half + 1, source)[:, None] ** 2
    wanted = (weight * ((source / usual) ** COMPRESSION)[around]).flatten(1)
    offered = ((known / usual) ** COMPRESSION)[context(indices(len(known), known), len(known) - 1, 2 * stride)].flatten(
        1
    )
    sizes, parts, count = example.sqrt(), [], chunk_rows(256, source)
    for own, own_weight in zip(wanted.split(count), weight.flatten(1).split(count), strict=True):
        nearest = (
            (2 * inner(own, offered) - inner(own_weight, offered.square())).topk(min(N_MOMENTS, len(offered))).indices
        )
        parts.append(functional.embedding_bag(nearest, sizes, mode="mean"))
    return torch.cat(parts).square() * (4 / torch.pi)


@batched(lambda mixture, rest, example, frames: (audio_key(mixture), rest is None, id(example), frames))
@bounded(lambda mixture, *_: 4 * len(mixture))
def _unwanted(
    mixtures: list[Tensor], rests: list[Tensor], examples: list[Tensor], frames: list[Frames], *, rate: int
) -> list[Tensor]:
    """The source's power in the mixture, given a guess at the rest if there is one."""
    stretches, mixture = Stretches.of(mixtures)
    grid, known = Grid(frames[0], stretches), power(Frames(frames[0].size, 8).stft(examples[0]))
    if rests[0] is None:
        heard, usual = power(grid.stft(mixture)), blur(known.mean(0))
        other = (grid.blur(blur(heard), 2) - 3 * usual).clamp(min=0)
        source = heard * usual / (usual + other + tiny(usual))
    else:
        rest = joined(rests)
        source, other = power(grid.stft(mixture - rest)), power(grid.stft(rest))
    return list(similar_power(source, other, known, grid, rate).split(grid.counts))


@batched(lambda audio, gains: (audio_key(audio), len(gains)))
@bounded(lambda audio, _: 4 * len(audio))
def _coloured(audios: list[Tensor], gains: list[Tensor], *, frames: Frames) -> list[Tensor]:
    stretches, audio = Stretches.of(audios)
    grid = Grid(frames, stretches)
    return stretches.apart(grid.istft(grid.stft(audio) * torch.stack(gains)[grid.rows.owner]))


@dataclass(frozen=True)
class Exemplars:
    """A stretch of the source alone, split into the part that repeats and the part that does not.

    Attributes:
        example, varying: (length,) the stretch, and that second part.
        repeatability: Per frequency, how far a waveform predicted from other cycles can be trusted.
    """

    example: Tensor
    varying: Tensor
    repeatability: Tensor
    rate: int

    @classmethod
    def of(cls, example: Tensor, rate: int) -> Exemplars:
        frames = Frames.lasting(0.032, rate)
        guess, truth = frames.stft(predicted(example, example[:0], rate)), frames.stft(example)
        trust = (blur((guess.conj() * truth).real.sum(0), 2) / blur(power(guess).sum(0) + tiny(example), 2)).clamp(
            max=1.2
        )
        trust *= trust > 0.5
        return cls(example, example - frames.istft(guess * trust, len(example)), trust, rate)

    def heard_in(self, audio: Tensor) -> Tensor:
        """The source's part of (length,) audio that is at the example's level."""
        frames, rate, repeats = Frames.lasting(0.032, self.rate), self.rate, bool(self.repeatability.any())
        rest = enhance(audio, rate, partial(_unwanted, audio, None, self.example, rate=rate), ESTIMATE)
        for _ in range(PASSES):
            mixture = audio
            if repeats:
                mixture = audio - _coloured(
                    predicted(audio - rest, self.example, rate), self.repeatability, frames=frames
                )
            rest = enhance(mixture, rate, partial(_unwanted, mixture, rest, self.varying, rate=rate), ESTIMATE, rest)
        return audio - rest
