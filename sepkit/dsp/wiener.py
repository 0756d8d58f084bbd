"""Wiener filtering at several resolutions, and the level of a recording's steady noise."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sepkit.dsp.framing import Frames, blur
from sepkit.dsp.lockstep import batched
from sepkit.dsp.stretches import Grid, Stretches, audio_key, bounded, joined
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
    total = torch.zeros_like(audio)
    for frames in (Frames.lasting(seconds, rate) for seconds in RESOLUTIONS_S):
        total += _filtered(audio, unwanted(frames), previous, frames=frames, estimate=estimate)
    return total / len(RESOLUTIONS_S)


@batched(lambda audio, noise, previous: (audio_key(audio), noise.shape[:-2], noise.shape[-2] == 1, previous is None))
@bounded(lambda audio, *_: 4 * audio.numel())
def _filtered(
    audios: list[Tensor], noises: list[Tensor], previous: list[Tensor], *, frames: Frames, estimate: PowerEstimate
) -> list[Tensor]:
    (stretches, audio), channels = Stretches.of(audios), audios[0].shape[:-1]
    grid, noise = Grid(frames, stretches), joined(noises, -2)
    spectra, noise = grid.stft(audio), noise.expand(*channels, *noise.shape[-2:]).flatten(0, -2)
    noise, smooth = (noise[grid.rows.owner],) * 2 if noises[0].shape[-2] == 1 else (noise, grid.blur(noise, 2))
    wanted = grid.blur(power(spectra), 2).sub_(smooth, alpha=estimate.threshold).clamp_(min=0)
    if previous[0] is not None:
        wanted.lerp_(1.5 * power(grid.stft(Stretches.of(previous)[1])), estimate.memory)
    sound = grid.istft(spectra * (wanted / wanted.add(noise, alpha=estimate.weight).add_(tiny(audio))))
    return list(sound.view(*channels, -1).split(stretches.lengths[: len(audios)], -1))


@batched(audio_key)
@bounded(lambda audio: 2 * audio.numel())
def _noise_spectrum(audios: list[Tensor], *, rate: int) -> list[Tensor]:
    stretches, audio = Stretches.of(audios)
    grid = Grid(Frames.lasting(0.016, rate, 2), stretches)
    levels = power(grid.stft(audio))
    sounding = levels.sum(-1, keepdim=True) > 0  # digital silence says nothing
    spectrum = grid.rows.padded(levels.where(sounding, torch.nan).T, torch.nan).nanquantile(0.2, -1).T
    spectrum, smooth = spectrum.nan_to_num(0) / -math.log(0.8), grid.blur(blur(levels, 4), 4)
    # Other sounds can only raise the estimate, so start again from the cells that noise alone explains.
    for _ in range(3):
        quiet = sounding & (smooth < 1.6 * blur(spectrum, 30)[grid.rows.owner])
        mean = grid.sum(levels * quiet) / grid.sum(quiet)
        spectrum = (1.05 * mean).where(mean.isfinite(), spectrum)
    return list(blur(spectrum, 30).view(len(audios[0]), len(audios), 1, -1).unbind(1))


@dataclass(frozen=True)
class Noise:
    """Steady broadband noise: its (n_channels, 1, n_bins) power, on a coarse frequency grid."""

    spectrum: Tensor

    @classmethod
    def of(cls, audio: Tensor, rate: int) -> Noise:
        """Estimate from the quietest fifth of the time in each band of (n_channels, length) audio."""
        return cls(_noise_spectrum(audio, rate=rate))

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
