"""The stages' working record of pulses. What users get and give is `Events`."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from sepkit.dsp.ragged import Ragged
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
        owner: Which of `count` recordings it is in.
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
    owner: Tensor
    count: int

    @classmethod
    def at(cls, time: Tensor, kind: Tensor, gain: Tensor, rows: Ragged | None = None) -> Fits:
        time, zero, one = time.double(), torch.zeros_like(gain), torch.ones_like(gain)
        owner, count = (rows.owner, rows.count) if rows else (torch.zeros_like(kind), 1)
        return cls(time, kind, gain, zero, one * torch.inf, kind, gain, time, one, one, one, zero, zero, owner, count)

    @classmethod
    def none(cls, like: Tensor) -> Fits:
        return cls.at(like.new_zeros(0), indices(0, like), like.new_zeros(0))

    @classmethod
    def joined(cls, parts: list[Fits]) -> Fits:
        """Lists of pulses in the same recordings, as one."""
        columns = {name: torch.cat([getattr(part, name) for part in parts]) for name in _PER_PULSE}
        return cls(**columns, count=parts[0].count)

    @classmethod
    def packed(cls, recordings: list[Fits]) -> Fits:
        """Several recordings' pulses, end to end. `apart` is the inverse."""
        if len(recordings) == 1:
            return recordings[0]
        rows = Ragged.of([x.time for x in recordings])
        return replace(cls.joined(recordings), owner=rows.owner, count=rows.count)

    def apart(self) -> list[Fits]:
        if self.count == 1:
            return [self]
        alone = replace(self, owner=torch.zeros_like(self.owner))
        columns = [self.rows.apart(getattr(alone, name)) for name in _PER_PULSE]
        return [Fits(**dict(zip(_PER_PULSE, own, strict=True)), count=1) for own in zip(*columns, strict=True)]

    @cached_property
    def rows(self) -> Ragged:
        """For sums and medians over each recording, of pulses that are in the recordings' order."""
        return Ragged(self.owner, self.count)

    def __len__(self) -> int:
        return len(self.time)

    def __getitem__(self, index: Tensor | slice) -> Fits:
        if isinstance(index, Tensor) and index.dtype == torch.bool:
            index = index.nonzero()[:, 0]  # which waits for the device once, where masking would for each field
        return replace(self, **{name: getattr(self, name)[index] for name in _PER_PULSE})

    def in_order(self) -> Fits:
        """By recording, and then by time."""
        order = self.time.argsort(stable=True)
        return self[order[self.owner[order].argsort(stable=True)] if self.count > 1 else order]

    def swapped(self, where: Tensor) -> Fits:
        """With these pulses taken for their rival kinds."""
        changes: dict[str, Any] = {"margin": torch.where(where, -self.margin, self.margin)}
        for own, other in (("kind", "rival"), ("gain", "rival_gain"), ("time", "rival_time")):
            first, second = getattr(self, own), getattr(self, other)
            changes |= {own: second.where(where, first), other: first.where(where, second)}
        return replace(self, **changes)

    def hedged(self) -> Fits:
        """For rendering with the least expected error: doubtful pulses as a blend of their two kinds."""
        share = (-self.margin).sigmoid()
        doubtful = share > 1e-3
        others = self.swapped(doubtful)
        own = replace(self, gain=self.gain * (1 - share * doubtful))
        return Fits.joined([own, replace(others, gain=others.gain * share)[doubtful]])


_PER_PULSE = [field.name for field in fields(Fits) if field.type is Tensor]
