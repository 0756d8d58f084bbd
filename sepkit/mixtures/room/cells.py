"""A multichannel spectrogram in the form that the room's models share, and what they keep from a fitting sample."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import Frames
from sepkit.dsp.tensors import power, tiny
from sepkit.mixtures.room import hermitian

SAMPLE_SHARE = 0.2
"""The sample's weight beside a block's: enough to hold a silent talker's place, little enough to follow a move."""
LOADING = 1e-4
"""No covariance has an eigenvalue below this share of its mean, which keeps its inverse within float32."""
FAINTEST = 1e-12
"""The power, in audio of about unit level, below which a cell has no direction."""


@dataclass(frozen=True)
class Memory:
    """What a fitting sample showed, by stage. It is written while `learning`, and afterwards only read."""

    learning: bool = True
    kept: dict[Hashable, Any] = field(default_factory=dict)

    def fixed[Value](self, key: Hashable, measure: Callable[[], Value]) -> Value:
        """A value that is measured on the sample, and then stays."""
        if self.learning:
            self.kept[key] = measure()
        return self.kept[key]

    def pooled(self, key: Hashable, sums: Tensor) -> Tensor:
        """Sums over a block's frames, with the sample's own as a prior."""
        kept = self.fixed(key, lambda: sums)
        return sums if self.learning else sums + SAMPLE_SHARE * kept


def planes(spectra: Tensor) -> Tensor:
    """(n_bins, 2, ...) real and imaginary parts."""
    return torch.stack([spectra.real, spectra.imag], 1)


def normalised(covariances: Tensor, loading: float = LOADING) -> Tensor:
    """Packed (..., n²) matrices, scaled to a mean eigenvalue of 1 and made safe to invert."""
    identity = hermitian.identity(covariances.shape[-1], covariances)
    return covariances / ((covariances @ identity)[..., None] / identity.sum() + tiny(covariances)) + loading * identity


def shared_out(total: Tensor, estimates: Tensor) -> Tensor:
    """(n_bins, n_sources, n_channels, n_frames) estimates that sum to the total: each takes its share of the rest."""
    powers = power(estimates).sum(2, keepdim=True) + tiny(total.real)
    return estimates + (total - estimates.sum(1))[:, None] * (powers / powers.sum(1, keepdim=True))


@dataclass(frozen=True)
class Cells:
    """A band of a spectrogram, whitened at each frequency so that close microphones are as well posed as far ones.

    Attributes:
        spectra: (n_bins, n_channels, n_frames) whitened.
        whitening: (n_bins, n_channels, n_channels); `colouring` is its inverse.
        band: Which of the transform's bins these are.
        length: Of the audio, in samples.
    """

    spectra: Tensor
    whitening: Tensor
    colouring: Tensor
    frames: Frames
    band: slice
    length: int

    @classmethod
    def of(cls, audio: Tensor, frames: Frames, memory: Memory, key: str, band: slice = slice(None)) -> Cells:
        """From (n_channels, length) audio. Every block is whitened as the sample was."""
        spectra = frames.stft(audio)[..., band].permute(2, 0, 1).contiguous()

        def factors() -> Tensor:
            directions = (spectra * (power(spectra).sum(1, keepdim=True) + FAINTEST).rsqrt()).to(torch.complex128)
            covariances = normalised(hermitian.packed(directions @ directions.mH), 1e-6)
            colouring = torch.linalg.cholesky_ex(hermitian.unpacked(covariances)).L
            return torch.stack([torch.linalg.inv_ex(colouring).inverse, colouring]).to(spectra.dtype)

        whitening, colouring = memory.fixed((key, frames, "whitening"), factors)
        return cls(whitening @ spectra, whitening, colouring, frames, band, audio.shape[-1])

    @property
    def n_channels(self) -> int:
        return self.spectra.shape[1]

    @cached_property
    def power(self) -> Tensor:
        """(n_bins, 1, n_frames)."""
        return power(self.spectra).sum(1, keepdim=True) + FAINTEST

    @cached_property
    def directions(self) -> Tensor:
        """(n_bins, n_channels², n_frames) packed zzᴴ of each cell's unit vector z."""
        return hermitian.outer(planes(self.spectra * self.power.rsqrt()))

    def analysed(self, images: Tensor) -> Tensor:
        """(n_bins, n_sources, n_channels, n_frames) whitened spectra of (n_sources, n_channels, length) audio."""
        return self.whitening[:, None] @ self.frames.stft(images)[..., self.band].permute(3, 0, 1, 2)

    def audio(self, spectra: Tensor) -> Tensor:
        """(..., length) from (n_bins, ..., n_frames) spectra in this band that are not whitened."""
        first, stop, _ = self.band.indices(count := self.frames.size // 2 + 1)
        return self.frames.istft(functional.pad(spectra.movedim(0, -1), (first, count - stop)), self.length)
