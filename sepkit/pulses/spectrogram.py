"""The spectrogram in which sounds of any sort are matched, and the match itself."""

import math
from dataclasses import dataclass
from functools import cached_property, reduce

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import blur, fast_size, frame, sine_window
from sepkit.dsp.tensors import power, ramp, tiny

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


def band_powers(audio: Tensor, rate: int) -> Tensor:
    """(n_bands, n_frames) power of (n_channels, length) audio, over all channels. Frame i is centred on i hops."""
    hop = hop_at(rate)
    place = torch.asinh(ramp(2 * hop + 1, audio) * (2 / hop)) * ((N_BANDS - 0.01) / math.asinh(4))
    bands = functional.normalize(functional.one_hot(place.long().unique(return_inverse=True)[1]).to(audio), 1, 0)
    window = sine_window(4 * hop, audio).square()
    total = reduce(torch.add, (power(torch.fft.rfft(frame(x, 4 * hop, hop)[1:-1] * window)) for x in audio))
    return (total @ bands[:, LOWEST_BAND:]).T.contiguous()


def as_levels(ratios: Tensor) -> Tensor:
    return (ratios / AUDIBLE).log1p()


def rises(levels: Tensor) -> Tensor:
    padded = functional.pad(levels.reshape(-1, 1, levels.shape[-1]), (RECENT + 1, 0), mode="replicate")
    return levels - MEMORY * functional.avg_pool1d(padded, RECENT, 1)[..., : levels.shape[-1]].view_as(levels)


@dataclass(frozen=True)
class Spectrogram:
    """Band levels over each band's own floor.

    Attributes:
        floor: (n_bands, 1) power.
        whitener: (n_bands, n_bands), which plays down what the background's bands do together.
    """

    levels: Tensor
    floor: Tensor
    whitener: Tensor
    rate: int

    @classmethod
    def of(cls, audio: Tensor, rate: int, whitener: Tensor | None = None) -> "Spectrogram":
        """From audio of about unit level."""
        powers = band_powers(audio, rate)
        few = functional.avg_pool1d(powers, 4, 4 + powers.shape[1] // 1500, ceil_mode=True)
        usual = few.mean(1, keepdim=True)
        floor = few.kthvalue(1 + int(FLOOR_SHARE * few.shape[1]), 1, True).values + 1e-3 * usual + 1e-6 * usual.mean()
        levels = as_levels(powers / (floor := floor + tiny(floor)))
        if whitener is None:
            changes = rises(levels)
            values, vectors = torch.linalg.eigh(changes.cov(correction=0))
            whitener = vectors * (values.clamp(min=0) + RIDGE * values.mean() + tiny(values)).rsqrt() @ vectors.T
        return cls(levels, floor, whitener, rate)

    @property
    def hop(self) -> int:
        return hop_at(self.rate)

    def features(self, levels: Tensor) -> Tensor:
        """(2, ..., n_bands, n_frames) rises, whitened and plain, with each band's mean taken out."""
        changes = rises(levels)
        changes -= changes.mean(-1, keepdim=True)
        return torch.stack([self.whitener @ changes, changes])

    @cached_property
    def own(self) -> Tensor:
        return self.features(self.levels)

    def patches(self, onsets: Tensor, size: int) -> Tensor:
        """(n, n_bands, size) levels from `BEFORE` frames ahead of each onset frame."""
        place = onsets[:, None] - BEFORE + torch.arange(size, device=onsets.device)
        return self.levels[:, place.clamp(0, self.levels.shape[1] - 1)].movedim(1, 0)

    def match(self, patterns: Tensor) -> Tensor:
        """(2, n, n_frames) correlation, whitened and plain, of (n, n_bands, size) levels that have their onset there.

        Bands count by how much a pattern does in them. The result is Fisher's z, which is as precise high as low.
        """
        size, count = patterns.shape[-1], self.levels.shape[1]
        shapes = self.features(patterns)
        energy = shapes.square().sum(-1)
        weights = (blur(energy, 2) / (energy.amax(-1, keepdim=True) + tiny(energy))).sqrt()
        width = fast_size(8 * size)
        hop = width - size
        heard = functional.pad(self.own, (BEFORE, size + -count % hop - BEFORE))
        spectra = torch.fft.rfft(heard.unfold(-1, width, hop))
        kernels = torch.fft.rfft(shapes * weights[..., None], width).conj()
        products = torch.fft.irfft(torch.einsum("vnfk,vfbk->vnbk", kernels, spectra), width)[..., :hop].flatten(-2)
        means = functional.pad(heard, (1, 0)).cumsum(-1)
        means = (means[..., size:] - means[..., :-size])[..., :count]
        squares = functional.pad(weights @ heard.square(), (1, 0)).double().cumsum(-1)
        spread = (squares[..., size:] - squares[..., :-size])[..., :count].to(means) - weights @ means.square() / size
        spread = spread.clamp_(min=0) + 0.03 * spread.mean(-1, keepdim=True)
        norms = spread * (weights * energy).sum(-1, keepdim=True)
        return (products[..., :count] / (norms.sqrt() + tiny(norms))).clamp(-0.99, 0.99).atanh()


def score_of(matches: Tensor) -> Tensor:
    return torch.lerp(matches[0], matches[1], PLAIN_SHARE)
