"""Pulse shapes, the list of pulses, and the signal that the two make together."""

from dataclasses import dataclass, fields, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.framing import delay, fast_size, place_at
from sepkit.kernels import chunk_rows, indices, tiny

LEAD_S = 0.002
LONGEST_S = 0.25


@dataclass(frozen=True)
class Pulses:
    """One entry per pulse in each field.

    Attributes:
        time: Onset in samples, float64.
        kind: Index of the template.
        gain: Factor on the template.
        evidence: Log-likelihood ratio for the pulse against the background alone.
        margin: Log odds for its kind against the next best.
        rival, rival_gain, rival_time: That next best kind, and its fit.
        gain_variance, time_variance: Squared standard errors.
        confidence: Probability that the pulse is real and of this kind.
    """

    time: Tensor
    kind: Tensor
    gain: Tensor
    evidence: Tensor
    margin: Tensor
    rival: Tensor
    rival_gain: Tensor
    rival_time: Tensor
    gain_variance: Tensor
    time_variance: Tensor
    confidence: Tensor

    @classmethod
    def at(cls, time: Tensor, kind: Tensor, gain: Tensor) -> "Pulses":
        zero, one = torch.zeros_like(gain), torch.ones_like(gain)
        return cls(time.double(), kind, gain, zero, one * torch.inf, kind, gain, time.double(), one, one, one)

    @classmethod
    def none(cls, like: Tensor) -> "Pulses":
        return cls.at(like.new_zeros(0), indices(0, like), like.new_zeros(0))

    @classmethod
    def joined(cls, parts: "list[Pulses]") -> "Pulses":
        return cls(*(torch.cat([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def __len__(self) -> int:
        return len(self.time)

    def __getitem__(self, index: Tensor | slice) -> "Pulses":
        return Pulses(*(getattr(self, field.name)[index] for field in fields(self)))

    def in_order(self) -> "Pulses":
        return self[self.time.argsort(stable=True)]

    def swapped(self, where: Tensor) -> "Pulses":
        """With these pulses taken for their rival kinds."""
        changes = {"margin": torch.where(where, -self.margin, self.margin)}
        for own, other in (("kind", "rival"), ("gain", "rival_gain"), ("time", "rival_time")):
            first, second = getattr(self, own), getattr(self, other)
            changes |= {own: second.where(where, first), other: first.where(where, second)}
        return replace(self, **changes)

    def hedged(self) -> "Pulses":
        """For rendering with the least expected error: doubtful pulses as a blend of their two kinds."""
        share = (-self.margin).sigmoid()
        doubtful = share > 1e-3
        others = self.swapped(doubtful)
        own = replace(self, gain=self.gain * (1 - share * doubtful))
        return Pulses.joined([own, replace(others, gain=others.gain * share)[doubtful]])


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

    def sizes(self, pulses: Pulses) -> Tensor:
        """The norm of each pulse's sound."""
        return pulses.gain * self.waves.norm(dim=(1, 2))[pulses.kind]

    def sized(self, length: int) -> "Templates":
        return replace(self, waves=functional.pad(self.waves, (0, length - self.length)))

    def trimmed(self, share: float = 1e-6) -> "Templates":
        """Without the tail that holds only this share of the energy."""
        return self.sized(min(self.length, self.lead + self.reach(1 - share) + self.lead // 2))

    def render(self, pulses: Pulses, length: int) -> Tensor:
        """(n_channels, length) sound of the pulses."""
        if not len(pulses):
            return self.waves.new_zeros(self.waves.shape[1], length)
        size = fast_size(self.length + 2)
        spectra, starts, parts = torch.fft.rfft(self.waves, size), pulses.time.floor(), []
        for rows in indices(len(pulses), starts).split(chunk_rows(spectra[0].numel(), spectra)):
            moved = delay((pulses.time - starts)[rows].to(pulses.gain), size) * pulses.gain[rows, None]
            parts.append(torch.fft.irfft(spectra[pulses.kind[rows]] * moved[:, None], size)[..., : self.length + 1])
        return place_at(torch.cat(parts), starts.long() - self.lead, length)

    def residual(self, audio: Tensor, pulses: Pulses) -> Tensor:
        """The audio less the pulses, and less the offset that their own mean leaves in it."""
        left = self.render(pulses, audio.shape[-1]).neg_().add_(audio)
        return left.sub_(left.mean(-1, keepdim=True))
