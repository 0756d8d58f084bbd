"""The stages' working record of pulses. What users get and give is `Events`."""

from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from sepkit.dsp.tensors import indices


@dataclass(frozen=True)
class Fits:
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
        energy, error: Of the sound that was removed for it, and the expected energy of that sound's error.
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
    energy: Tensor
    error: Tensor

    @classmethod
    def at(cls, time: Tensor, kind: Tensor, gain: Tensor) -> "Fits":
        zero, one = torch.zeros_like(gain), torch.ones_like(gain)
        return cls(
            time.double(), kind, gain, zero, one * torch.inf, kind, gain, time.double(), one, one, one, zero, zero
        )

    @classmethod
    def none(cls, like: Tensor) -> "Fits":
        return cls.at(like.new_zeros(0), indices(0, like), like.new_zeros(0))

    @classmethod
    def joined(cls, parts: "list[Fits]") -> "Fits":
        return cls(*(torch.cat([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def __len__(self) -> int:
        return len(self.time)

    def __getitem__(self, index: Tensor | slice) -> "Fits":
        if isinstance(index, Tensor) and index.dtype == torch.bool:
            index = index.nonzero()[:, 0]  # which waits for the device once, where masking would for each field
        return Fits(*(getattr(self, field.name)[index] for field in fields(self)))

    def in_order(self) -> "Fits":
        return self[self.time.argsort(stable=True)]

    def swapped(self, where: Tensor) -> "Fits":
        """With these pulses taken for their rival kinds."""
        changes = {"margin": torch.where(where, -self.margin, self.margin)}
        for own, other in (("kind", "rival"), ("gain", "rival_gain"), ("time", "rival_time")):
            first, second = getattr(self, own), getattr(self, other)
            changes |= {own: second.where(where, first), other: first.where(where, second)}
        return replace(self, **changes)

    def hedged(self) -> "Fits":
        """For rendering with the least expected error: doubtful pulses as a blend of their two kinds."""
        share = (-self.margin).sigmoid()
        doubtful = share > 1e-3
        others = self.swapped(doubtful)
        own = replace(self, gain=self.gain * (1 - share * doubtful))
        return Fits.joined([own, replace(others, gain=others.gain * share)[doubtful]])
