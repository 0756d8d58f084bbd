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

from sepkit.dsp.framing import Frames, blur, cut_at, sine_window
from sepkit.dsp.tensors import indices, inner, power, ramp, tiny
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
    window, cell, parts = sine_window(frames.size, signal), max(1, rate // 125), []
    pieces = frames.cut(signal)
    for rows in indices(len(pieces), signal).split(max(1, 2 * near // frames.hop)):
        first = max(0, int(rows[0]) * frames.hop - near)
        pool = torch.cat([example, signal[first : (int(rows[-1]) + 1) * frames.hop + near]])
        pool = functional.pad(pool, (0, -len(pool) % cell + N_CYCLES * cell))
        energy = correlate(pool[None].square(), window.square()[None, None])
        norms = energy.clamp(min=1e-3 * energy.mean()) * pieces[rows].square().sum(1, keepdim=True)
        likeness = correlate(pool[None], (pieces[rows] * window)[:, None]) / (norms.sqrt() + tiny(pool))
        own = (rows[:, None] - 1) * frames.hop - first + len(example)
        likeness *= (indices(len(pool), pool) - own).abs() > LEAST_LAG_S * rate
        best, within = likeness.unflatten(1, (-1, cell)).max(-1)
        best, chosen = (best * (best == functional.max_pool1d(best, 7, 1, 3))).topk(N_CYCLES)
        matches = cut_at(pool, (chosen * cell + within.gather(1, chosen)).flatten(), frames.size).unflatten(
            0, best.shape
        )
        weight = (best > 0) / (1 - best.clamp(max=0.97).square())
        parts.append((weight[:, None] @ matches)[:, 0] * window / weight.sum(1, keepdim=True).clamp(min=1))
    return frames.join(torch.cat(parts), len(signal))


def similar_power(source: Tensor, other: Tensor, example: Tensor, frames: Frames, rate: int) -> Tensor:
    """The source's (n_frames, n_bins) power, as the mean over the example's most similar moments.

    Args:
        source: Estimated power of the source.
        other: Estimated power of everything else. Bands that it dominates count for little.
        example: The example's power, at half the hop.
        frames: The resolution.
        rate: The sample rate.
    """
    half = max(1, round(CONTEXT_S * rate / frames.hop / 2))
    stride, n_bins = max(1, half // 4), source.shape[-1]
    half //= stride
    bands = functional.one_hot(((ramp(n_bins, source) / n_bins).sqrt() * N_BANDS).long(), N_BANDS).to(source)

    def in_context(values: Tensor, step: int) -> Tensor:
        place = indices(len(values), values)[:, None] + step * (indices(2 * half + 1, values) - half)
        return values[(len(values) - 1 - (len(values) - 1 - place.abs()).abs()).clamp(min=0)]

    source, other, known = source @ bands, other @ bands, example @ bands
    usual = known.mean(0) + 1e-4 * known.mean(0).max() + tiny(known)
    weight = (
        in_context((source / (source + other + tiny(source))) ** 3, stride)
        * sine_window(2 * half + 1, source)[:, None] ** 2
    )
    wanted = (weight * in_context((source / usual) ** COMPRESSION, stride)).flatten(1)
    offered = in_context((known / usual) ** COMPRESSION, 2 * stride).flatten(1)
    sizes, parts = example.sqrt(), []
    for own, own_weight in zip(wanted.split(2048), weight.flatten(1).split(2048), strict=True):
        nearest = (
            (2 * inner(own, offered) - inner(own_weight, offered.square())).topk(min(N_MOMENTS, len(offered))).indices
        )
        parts.append(functional.embedding_bag(nearest, sizes, mode="mean"))
    return torch.cat(parts).square() * (4 / torch.pi)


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
    def of(cls, example: Tensor, rate: int) -> "Exemplars":
        frames = Frames.lasting(0.032, rate)
        guess, truth = frames.stft(predicted(example, example[:0], rate)), frames.stft(example)
        trust = (blur((guess.conj() * truth).real.sum(0), 2) / blur(power(guess).sum(0) + tiny(example), 2)).clamp(
            max=1.2
        )
        trust *= trust > 0.5
        return cls(example, example - frames.istft(guess * trust, len(example)), trust, rate)

    def heard_in(self, audio: Tensor) -> Tensor:
        """The source's part of (length,) audio that is at the example's level."""

        def unwanted(frames: Frames, mixture: Tensor, example: Tensor, rest: Tensor | None) -> Tensor:
            known = power(Frames(frames.size, 8).stft(example))
            if rest is None:
                heard, usual = power(frames.stft(mixture)), blur(known.mean(0))
                other = (blur(blur(heard), 2, -2) - 3 * usual).clamp(min=0)
                return similar_power(heard * usual / (usual + other + tiny(usual)), other, known, frames, self.rate)
            return similar_power(power(frames.stft(mixture - rest)), power(frames.stft(rest)), known, frames, self.rate)

        frames = Frames.lasting(0.032, self.rate)
        rest = enhance(audio, self.rate, partial(unwanted, mixture=audio, example=self.example, rest=None), ESTIMATE)
        for _ in range(PASSES):
            mixture = audio
            if self.repeatability.any():
                guess = frames.stft(predicted(audio - rest, self.example, self.rate))
                mixture = audio - frames.istft(guess * self.repeatability, len(audio))
            rest = enhance(
                mixture, self.rate, partial(unwanted, mixture=mixture, example=self.varying, rest=rest), ESTIMATE, rest
            )
        return audio - rest
