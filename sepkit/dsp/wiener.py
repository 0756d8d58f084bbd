"""Wiener filtering at several resolutions, and the level of a recording's steady noise."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sepkit.dsp.framing import Frames, blur
from sepkit.dsp.tensors import power, tiny

RESOLUTIONS_S = (0.016, 0.032, 0.064, 0.128)


@dataclass(frozen=True)
class PowerEstimate:
    """How a filter judges the wanted sound's power, given the unwanted sound's.

    Attributes:
        threshold: Smoothed power counts as wanted where it exceeds this many times the unwanted power.
        memory: The share taken instead from the previous estimate of the wanted sound.
        weight: Factor on the unwanted power in the Wiener gain.
    """

    threshold: float
    memory: float
    weight: float


def across_resolutions(audio: Tensor, grids: Sequence[Frames], change: Callable[[Frames, Tensor], Tensor]) -> Tensor:
    """Change the spectra of (..., length) audio on each grid, and average; each resolution makes different mistakes."""
    total = torch.zeros_like(audio)
    for frames in grids:
        total += frames.istft(change(frames, frames.stft(audio)), audio.shape[-1])
    return total / len(grids)


def enhance(
    audio: Tensor,
    rate: int,
    unwanted: Callable[[Frames], Tensor],
    estimate: PowerEstimate,
    previous: Tensor | None = None,
) -> Tensor:
    """One pass of Wiener filters, averaged over `RESOLUTIONS_S`.

    Args:
        audio: (..., length).
        rate: Its sample rate.
        unwanted: The power to remove, (..., 1 or n_frames, n_bins), at a given resolution.
        estimate: See `PowerEstimate`.
        previous: An earlier estimate of the wanted sound.
    """

    def filtered(frames: Frames, spectra: Tensor) -> Tensor:
        noise = unwanted(frames)
        wanted = (blur(power(spectra), 2, -2) - estimate.threshold * blur(noise, 2, -2)).clamp_(min=0)
        if previous is not None:
            wanted.lerp_(1.5 * power(frames.stft(previous)), estimate.memory)
        return spectra * (wanted / (wanted + estimate.weight * noise + tiny(audio)))

    return across_resolutions(audio, [Frames.lasting(seconds, rate) for seconds in RESOLUTIONS_S], filtered)


@dataclass(frozen=True)
class Noise:
    """Steady broadband noise: its (n_channels, 1, n_bins) power, on a coarse frequency grid."""

    spectrum: Tensor

    @classmethod
    def of(cls, audio: Tensor, rate: int) -> "Noise":
        """Estimate from the quietest fifth of the time in each band of (n_channels, length) audio."""
        levels = power(Frames.lasting(0.016, rate, 2).stft(audio))
        levels = torch.where(levels.sum(-1, keepdim=True) > 0, levels, torch.nan)  # digital silence says nothing
        spectrum = levels.nanquantile(0.2, 1, keepdim=True).nan_to_num(0) / -math.log(0.8)
        # Other sounds can only raise the estimate, so start again from the cells that noise alone explains.
        for _ in range(3):
            quiet = blur(blur(levels.nan_to_num(0), 4), 4, -2) < 1.6 * blur(spectrum, 30)
            mean = levels.where(quiet, torch.nan).nanmean(1, keepdim=True)
            spectrum = (1.05 * mean).where(mean.isfinite(), spectrum)
        return cls(blur(spectrum, 30))

    @property
    def rms(self) -> float:
        return float(self.spectrum.mean().sqrt())

    def at(self, frames: Frames) -> Tensor:
        return torch.nn.functional.interpolate(self.spectrum, frames.size // 2 + 1, mode="linear", align_corners=True)

    def removed_from(self, audio: Tensor, rate: int, guess: Tensor | None = None) -> Tensor:
        """The audio without this noise, refining a first guess if there is one."""
        guess = enhance(audio, rate, self.at, FIRST) if guess is None else guess
        return enhance(audio, rate, self.at, SECOND, guess)


FIRST = PowerEstimate(threshold=2.5, memory=0.0, weight=1.0)
SECOND = PowerEstimate(threshold=2.5, memory=0.7, weight=1.2)
