"""Pulse shapes, and the signal that they make at given times."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import delay, fade, fast_size, place_at
from sepkit.dsp.tensors import chunk_rows, indices, tiny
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

    @cached_property
    def _energy_so_far(self) -> Tensor:
        energy = self.waves.double().square().sum(1).cumsum(-1)
        return (energy / energy[:, -1:].clamp(min=tiny(energy))).amin(0).cpu()

    def reach(self, share: float) -> int:
        """Samples after the onset within which every kind has spent this share of its energy."""
        return max(1, int((self._energy_so_far < share).sum()) + 1 - self.lead)

    def sizes(self, pulses: Fits) -> Tensor:
        """The norm of each pulse's sound."""
        return pulses.gain * self.waves.norm(dim=(1, 2))[pulses.kind]

    def sized(self, length: int) -> "Templates":
        return replace(self, waves=functional.pad(self.waves, (0, length - self.length)))

    def head(self, seconds: float) -> "Templates":
        """Faded out by this long after the onset."""
        size = min(self.length, self.lead + round(seconds * self.rate))
        return replace(self, waves=self.waves[..., :size] * fade(2 * size, size // 3, self.waves)[size:])

    def trimmed(self, share: float = 1e-6) -> "Templates":
        """Without the tail that holds only this share of the energy."""
        return self.sized(min(self.length, self.lead + self.reach(1 - share) + self.lead // 2))

    def render(self, pulses: Fits, length: int) -> Tensor:
        """(n_channels, length) sound of the pulses."""
        if not len(pulses):
            return self.waves.new_zeros(self.waves.shape[1], length)
        size = fast_size(self.length + 2)
        spectra, starts, parts = torch.fft.rfft(self.waves, size), pulses.time.floor(), []
        for rows in indices(len(pulses), starts).split(chunk_rows(spectra[0].numel(), spectra)):
            moved = delay((pulses.time - starts)[rows].to(pulses.gain), size) * pulses.gain[rows, None]
            parts.append(torch.fft.irfft(spectra[pulses.kind[rows]] * moved[:, None], size)[..., : self.length + 1])
        return place_at(torch.cat(parts), starts.long() - self.lead, length)

    def residual(self, audio: Tensor, pulses: Fits) -> Tensor:
        """The audio less the pulses, and less the offset that their own mean leaves in it."""
        left = self.render(pulses, audio.shape[-1]).neg_().add_(audio)
        return left.sub_(left.mean(-1, keepdim=True))


def together(parts: list[Templates]) -> Templates:
    length = max(part.length for part in parts)
    waves = torch.cat([part.sized(length).waves for part in parts])
    return Templates(waves, tuple(name for part in parts for name in part.names), parts[0].rate)
