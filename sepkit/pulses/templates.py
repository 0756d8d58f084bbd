"""Pulse shapes, and the signal that they make at given times."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import delay, fade, fast_size
from sepkit.dsp.lockstep import batched
from sepkit.dsp.ragged import Signals, each, length_class, stacked
from sepkit.dsp.tensors import indices, threaded_rows, tiny
from sepkit.pulses.fits import Fits

LEAD_S = 0.002
LONGEST_S = 0.25


@dataclass(frozen=True)
class Templates:
    """The kinds of pulse, as heard on each channel.

    Attributes:
        waves: (n_kinds, n_channels, length). Each onset lies `lead` samples in.
    """

    waves: Tensor
    names: tuple[str, ...]
    rate: int

    @property
    def lead(self) -> int:
        return max(4, round(LEAD_S * self.rate))

    @property
    def length(self) -> int:
        return self.waves.shape[-1]

    @property
    def key(self) -> Hashable:
        """What the templates in one `Bank` have in common."""
        return self.waves.device, self.rate, self.waves.shape[:2]

    @cached_property
    def _energy_so_far(self) -> np.ndarray:
        return _energies_so_far(self.waves)

    def reach(self, share: float) -> int:
        """Samples after the onset within which every kind has spent this share of its energy."""
        return max(1, int(self._energy_so_far.searchsorted(share)) + 1 - self.lead)

    def sized(self, length: int) -> Templates:
        more = length - self.length
        return replace(self, waves=functional.pad(self.waves, (0, more))) if more else self

    def head(self, seconds: float) -> Templates:
        """Faded out by this long after the onset."""
        size = min(self.length, self.lead + round(seconds * self.rate))
        return replace(self, waves=self.waves[..., :size] * fade(2 * size, size // 3, self.waves)[size:])

    def trimmed(self, share: float = 1e-6) -> Templates:
        """Without the tail that holds only this share of the energy."""
        return self.sized(min(self.length, self.lead + self.reach(1 - share) + self.lead // 2))

    def render(self, pulses: Fits, length: int) -> Tensor:
        """(n_channels, length) sound of the pulses."""
        return _rendered(self, pulses, length)

    def residual(self, audio: Tensor, pulses: Fits) -> Tensor:
        return _residuals(self, audio, pulses)


@dataclass(frozen=True)
class Bank:
    """The templates of several recordings, which have one `key`."""

    own: Sequence[Templates]

    @cached_property
    def waves(self) -> Tensor:
        """(n_recordings, n_kinds, n_channels, longest)."""
        return stacked([x.waves for x in self.own])

    def sizes(self, pulses: Fits) -> Tensor:
        """The norm of each pulse's sound."""
        return pulses.gain * self.waves.norm(dim=(2, 3))[pulses.owner, pulses.kind]

    def render(self, pulses: Fits, like: Signals) -> Signals:
        """The sound of the pulses, in signals of these lengths."""
        lengths, starts, longest = [x.length for x in self.own], pulses.time.floor(), self.waves.shape[-1] + 1
        sounds, sizes = (
            self.waves.new_zeros(len(pulses), self.waves.shape[2], longest),
            [fast_size(x + 2) for x in lengths],
        )
        within = indices(longest, starts) <= each(lengths, pulses.kind)[:, None, None]
        # A delay rings around its transform, whose size must therefore not depend on the other recordings.
        for size in set(sizes):
            spectra, own = torch.fft.rfft(self.waves, size), each(sizes, pulses.kind)[pulses.owner] == size
            for rows in filter(len, own.nonzero()[:, 0].split(threaded_rows(spectra[0, 0].numel(), spectra))):
                moved = delay((pulses.time - starts)[rows].to(pulses.gain), size) * pulses.gain[rows, None]
                waves = torch.fft.irfft(spectra[owner := pulses.owner[rows], pulses.kind[rows]] * moved[:, None], size)
                sounds[rows, :, :size] = waves[..., :longest] * within[owner, :, :size]
        return like.placed(sounds, pulses.owner, starts.long() - self.own[0].lead)

    def residual(self, audio: Signals, pulses: Fits) -> Signals:
        """The audio less the pulses, and less the offset that their own mean leaves in it."""
        left = replace(audio, samples=audio.samples - self.render(pulses, audio).samples)
        return left.like(left.samples.sub_(left.mean()))


@batched(lambda waves: (waves.device, waves.shape[:2]))
def _energies_so_far(waves: list[Tensor]) -> list[np.ndarray]:
    """The least share of its energy that any kind has spent by each sample."""
    energy = stacked(waves).cpu().double().square().sum(2).cumsum(-1)
    shares = (energy / energy[..., -1:].clamp(min=tiny(energy))).amin(1).numpy()
    return [own[: x.shape[-1]] for own, x in zip(shares, waves, strict=True)]


@batched(lambda templates, _, length: (templates.key, length_class(length)))
def _rendered(templates: list[Templates], pulses: list[Fits], lengths: list[int]) -> list[Tensor]:
    silence = Signals(templates[0].waves.new_zeros(1).expand(len(lengths), max(lengths)), tuple(lengths))
    return Bank(templates).render(Fits.packed(pulses), silence).apart()


@batched(lambda templates, audio, _: (templates.key, length_class(audio.shape[-1])))
def _residuals(templates: list[Templates], audio: list[Tensor], pulses: list[Fits]) -> list[Tensor]:
    return Bank(templates).residual(Signals.of(audio), Fits.packed(pulses)).apart()


def together(parts: list[Templates]) -> Templates:
    if len(parts) == 1:
        return parts[0]
    length = max(part.length for part in parts)
    waves = torch.cat([part.sized(length).waves for part in parts])
    return Templates(waves, tuple(name for part in parts for name in part.names), parts[0].rate)
