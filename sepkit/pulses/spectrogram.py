"""The spectrogram in which sounds of any sort are matched, and the match itself."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import blur, fast_size, frame, sine_window
from sepkit.dsp.lockstep import batched
from sepkit.dsp.ragged import Signals, length_class, stacked, unstacked
from sepkit.dsp.tensors import indices, power, ramp, tiny
from sepkit.pulses.series import distinct, in_pieces, sort_, to_device

FRAME_S, N_BANDS = 0.016, 72
LOWEST_BAND = 2
"""Below it a frame holds less than two cycles, so a steady hum would seem to pulse."""
BEFORE = 8
"""Frames of a pattern that precede its onset. The quiet there is as telling as the sound after it."""
FLOOR_SHARE, AUDIBLE = 0.08, 7.0
"""A band's floor is this quantile of its power, and levels count from this many times the floor."""
RECENT, MEMORY = 6, 0.8
"""A level is taken against this share of the mean of so many earlier frames, which voices change little over."""
RIDGE = 4.0
"""Keeps the whitening across bands from erasing what all bands share, which is all that a click has."""
PLAIN_SHARE = 0.4
"""Of the unwhitened match in the score."""


def hop_at(rate: int) -> int:
    return max(16, fast_size(0.9 * FRAME_S * rate)) // 4


def band_powers(audio: Signals, rate: int) -> Signals:
    """(n, n_bands, n_frames) power of (n, n_channels, length) audio, of all channels. Frame i is centred on i hops."""
    hop, like = hop_at(rate), audio.samples
    place = torch.asinh(ramp(2 * hop + 1, like) * (2 / hop)) * ((N_BANDS - 0.01) / math.asinh(4))
    bands = functional.normalize(functional.one_hot(place.long().unique(return_inverse=True)[1]).to(like), 1, 0)
    window = sine_window(4 * hop, like).square()
    powers = (power(torch.fft.rfft(frame(x, 4 * hop, hop)[:, 1:-1] * window)) for x in like.unbind(1))
    total = (reduce(torch.add, powers) @ bands[:, LOWEST_BAND:]).mT.contiguous()
    return Signals(total, tuple(1 - length // -hop for length in audio.lengths)).like(total)


def as_levels(ratios: Tensor) -> Tensor:
    return (ratios / AUDIBLE).log1p_()


def rises(levels: Signals) -> Tensor:
    """Of (n, ..., n_bands, n_frames) levels, with each band's mean taken out."""
    now, count = levels.samples, levels.samples.shape[-1]
    past = torch.cat([now[..., :1].expand(*now.shape[:-1], RECENT + 1), now], -1)
    pairs = past[..., 1:] + past[..., :-1]
    recent = reduce(torch.add, (pairs[..., k : k + count] for k in range(0, RECENT, 2)))
    return levels.like(now.sub(recent, alpha=MEMORY / RECENT)).centred().samples


def features(changes: Tensor, whiteners: Tensor) -> Tensor:
    """(n, 2, m, n_bands, n_frames) rises, whitened and plain, from (n, m, n_bands, n_frames) plain ones."""
    return torch.stack([whiteners[:, None] @ changes, changes], 1)


def score_of(matches: Tensor) -> Tensor:
    """(n, ...) scores from (n, 2, ...) matches."""
    return torch.lerp(matches[:, 0], matches[:, 1], PLAIN_SHARE)


@dataclass(frozen=True)
class Spectrogram:
    """Band levels over each band's own floor.

    Attributes:
        levels: (n_bands, n_frames).
        own: (2, n_bands, n_frames) their `features`.
        floor: (n_bands, 1) power.
        whitener: (n_bands, n_bands), which plays down what the background's bands do together.
    """

    levels: Tensor
    own: Tensor
    floor: Tensor
    whitener: Tensor
    rate: int

    @staticmethod
    def of(audio: Tensor, rate: int, whitener: Tensor | None = None) -> Spectrogram:
        """From (n_channels, length) audio of about unit level."""
        return _spectrograms(audio, whitener, rate=rate)

    @property
    def hop(self) -> int:
        return hop_at(self.rate)

    @property
    def count(self) -> int:
        return self.levels.shape[-1]

    @property
    def device(self) -> torch.device:
        return self.levels.device

    @property
    def key(self) -> Hashable:
        """What spectrograms in one batch have in common."""
        return self.device, self.levels.dtype, self.rate, length_class(self.count)

    def match(self, patterns: Tensor) -> Tensor:
        """(2, ..., n_frames) correlation, whitened and plain, of (..., n_bands, size) levels with their onset there.

        Bands count by how much a pattern does in them. The result is Fisher's z, which is as precise high as low.
        """
        return _matches(self, patterns)


def with_levels(levels: Signals, others: Sequence[Spectrogram]) -> list[Spectrogram]:
    """Spectrograms of these levels, with the others' floors and whiteners."""
    own = features(rises(levels)[:, None], torch.stack([x.whitener for x in others]))[:, :, 0]
    parts = zip(levels.apart(), unstacked(own, levels.lengths), others, strict=True)
    return [Spectrogram(values, changes, x.floor, x.whitener, x.rate) for values, changes, x in parts]


@batched(lambda audio, given: (audio.device, audio.dtype, len(audio), length_class(audio.shape[-1]), given is None))
@in_pieces(lambda audio, _: 2 * audio.shape[-1])
def _spectrograms(audio: list[Tensor], given: list[Tensor], *, rate: int) -> list[Spectrogram]:
    powers = band_powers(Signals.of(audio), rate)
    floors = _floors(powers)
    levels = Signals(as_levels(powers.samples / floors), powers.lengths)
    changes = rises(levels)
    if given[0] is None:
        values, vectors = torch.linalg.eigh(changes @ changes.mT / levels.ends[:, None, None])
        scales = (values.clamp(min=0) + RIDGE * values.mean(1, keepdim=True) + tiny(values)).rsqrt()
        whiteners = vectors * scales[:, None] @ vectors.mT
    else:
        whiteners = torch.stack(given)
    own = unstacked(features(changes[:, None], whiteners)[:, :, 0], levels.lengths)
    return [Spectrogram(*x, rate) for x in zip(levels.apart(), own, floors.unbind(), whiteners.unbind(), strict=True)]


def _floors(powers: Signals) -> Tensor:
    """(n, n_bands, 1), from the means of four frames at a time, of which a long recording gives only some."""
    starts = to_device([np.arange(0, count, 4 + count // 1500) for count in powers.lengths], powers.samples, 2**30)
    frames, ends = (starts[..., None] + indices(4, starts))[:, None], powers.ends[:, None, None, None]
    index = frames.minimum(ends - 1).flatten(2).expand(*powers.samples.shape[:2], -1)
    few, real = powers.samples.gather(2, index).unflatten(2, (-1, 4)).mean(3), (frames < ends)[..., 0]
    counts = real.sum(2, keepdim=True)
    usual = (few * real).sum(2, keepdim=True) / counts
    lowest = few.where(real, torch.inf).topk(1 + int(FLOOR_SHARE * few.shape[2]), largest=False).values
    floor = lowest.gather(2, (FLOOR_SHARE * counts.double()).long().expand_as(usual))
    return floor + 1e-3 * usual + 1e-6 * usual.mean(1, keepdim=True) + tiny(floor)


@batched(lambda heard, patterns: (heard.key, patterns.shape[:-1], length_class(patterns.shape[-1])))
@in_pieces(lambda heard, patterns: 2 * heard.levels.numel() + 16 * patterns.numel())
def _matches(heard: list[Spectrogram], patterns: list[Tensor]) -> list[Tensor]:
    given, lead = Signals.of(patterns), patterns[0].shape[:-2]
    given = Signals(given.samples.reshape(len(given), -1, *given.samples.shape[-2:]), given.lengths)
    shapes = features(rises(given), torch.stack([x.whitener for x in heard]))
    energy = shapes.square().sum(-1)
    weights = (blur(energy, 2) / (energy.amax(-1, keepdim=True) + tiny(energy))).sqrt()
    counts, size = tuple(x.count for x in heard), shapes.shape[-1]
    count = max(counts)
    width = fast_size(min(6 * size, count + size))
    hop = width - size
    own = functional.pad(stacked([x.own for x in heard]), (BEFORE + 1, size + -count % hop - BEFORE))
    spectra = torch.fft.rfft(own[..., 1:].unfold(-1, width, hop))
    kernels = torch.fft.rfft(shapes * weights[..., None], width).conj()
    products = torch.fft.irfft(torch.einsum("rvnfk,rvfbk->rvnbk", kernels, spectra), width)[..., :hop].flatten(-2)

    def sums(so_far: Tensor) -> Tensor:
        """Over each recording's own size of pattern."""
        return so_far.unfold(-1, count, 1)[indices(len(given), own), :, :, given.ends].sub_(so_far[..., :count])

    squares = sums((weights @ own.square()).double().cumsum(-1)).to(own)
    spread = squares - weights / given.ends.view(-1, 1, 1, 1) @ sums(own.cumsum(-1)).square_()
    usual = Signals(spread, counts).like(spread.clamp_(min=0)).mean()
    norms = (spread + 0.03 * usual) * (weights * energy).sum(-1, keepdim=True)
    matches = (products[..., :count] / (norms.sqrt() + tiny(norms))).clamp_(-0.99, 0.99).atanh_()
    return unstacked(matches.reshape(len(heard), 2, *lead, count), counts)


def patches(levels: Sequence[Tensor], onsets: Tensor, size: int) -> Tensor:
    """(n, ..., size, n_bands) of n (n_bands, n_frames) levels, from `BEFORE` frames ahead of (n, ...) onset frames.

    Levels may have more axes before their bands, which then count as further bands.
    """
    stack, rows = distinct(levels)
    column = (-1, *[1] * onsets.ndim)
    last = torch.tensor([x.shape[-1] - 1 for x in levels], device=stack.device).view(column)
    frames = (onsets[..., None] + (indices(size, onsets) - BEFORE)).clamp_(min=0).minimum(last)
    return stack.flatten(1, -2)[rows.view(column), :, frames]


def _sizes(levels: Tensor, groups: list[np.ndarray], size: int) -> tuple[int, ...]:
    return len(groups), *levels.shape[:-1], 1 << (max(1, *map(len, groups)) - 1).bit_length(), size


@batched(lambda levels, *x: (levels.device, _sizes(levels, *x)[:-1], length_class(x[-1])))
@in_pieces(lambda *x: math.prod(_sizes(*x)))
def usual_patches(
    levels: list[Tensor], groups: list[list[np.ndarray]], sizes: list[int], *, share: float | None = None
) -> list[Tensor]:
    """(n_groups, ..., n_bands, size) medians, or another quantile, of the `patches` at each group of onset frames.

    An empty group gives NaN.
    """
    frames, most, size = [x for own in groups for x in own], _sizes(levels[0], groups[0], 0)[-2], max(sizes)
    onsets = to_device(frames, levels[0], math.inf, most)
    cuts = patches(levels, onsets.nan_to_num(posinf=0).long().view(len(groups), -1), size).reshape(*onsets.shape, -1)
    cuts = sort_(cuts.masked_fill_(onsets.isinf()[..., None], torch.inf))
    last = np.array([max(0, len(x) - 1) for x in frames])
    rank = last // 2 if share is None else share * last
    rows = to_device([np.floor(rank), np.ceil(rank), rank % 1], cuts, 0.0)
    below, above = cuts[indices(len(cuts), cuts), rows[:2].long()]
    usual = below.lerp(above, rows[2, :, None].to(cuts))
    return unstacked(usual.view(len(groups), -1, size, *levels[0].shape[:-1]).movedim(2, -1), sizes)
