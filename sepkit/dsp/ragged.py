"""Several recordings in one tensor: lists of values end to end, and signals side by side."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import cut_at, place_at
from sepkit.dsp.tensors import add_at, indices


def each(values: Sequence[Any], like: Tensor) -> Tensor:
    """A Python number, or a row of them, for each recording, with the device and dtype of `like`."""
    return torch.tensor(values, dtype=like.dtype, device=like.device)


@dataclass(frozen=True)
class Ragged:
    """Which of `count` recordings owns each of n values, in order. Reductions turn (..., n) into (..., count)."""

    owner: Tensor
    count: int

    @classmethod
    def of(cls, parts: Sequence[Tensor]) -> Ragged:
        """For `torch.cat(parts)`."""
        owner = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
        return cls(torch.as_tensor(owner, device=parts[0].device), len(parts))

    def __getitem__(self, index: Tensor) -> Ragged:
        return Ragged(self.owner[index], self.count)

    @cached_property
    def bounds(self) -> Tensor:
        """(count + 1,) where each recording's values start."""
        return torch.searchsorted(self.owner, indices(self.count + 1, self.owner))

    @cached_property
    def sizes(self) -> Tensor:
        return self.bounds.diff()

    @cached_property
    def counts(self) -> list[int]:
        """`sizes`, on the host."""
        return self.sizes.tolist() if self.count > 1 else [len(self.owner)]

    @cached_property
    def place(self) -> Tensor:
        """Each value's number within its recording."""
        return indices(len(self.owner), self.owner) - self.bounds[self.owner]

    def apart(self, values: Tensor, dim: int = 0) -> list[Tensor]:
        return list(values.split(self.counts, dim))

    def padded(self, values: Tensor, fill: float, least: int = 1) -> Tensor:
        """(..., count, width) rows, at least `least` wide. `rows[..., owner, place]` gives the values back."""
        width = max(least, *self.counts)
        if self.count == 1:
            return functional.pad(values, (0, width - len(self.owner)), value=fill)[..., None, :]
        rows = values.new_full((*values.shape[:-1], self.count * width), fill)
        return rows.index_copy_(-1, self.owner * width + self.place, values).unflatten(-1, (self.count, width))

    def sum(self, values: Tensor) -> Tensor:
        return self.padded(values, 0).sum(-1)

    def mean(self, values: Tensor) -> Tensor:
        """Of those that are not NaN, like `median`; NaN if there are none."""
        return self.padded(values, torch.nan).nanmean(-1)

    def median(self, values: Tensor) -> Tensor:
        return self.padded(values, torch.nan).nanmedian(-1).values

    def max(self, values: Tensor) -> Tensor:
        return self.padded(values, -torch.inf).amax(-1)

    def steps(self, values: Tensor, first: float) -> Tensor:
        """Each of (n,) values less the one before it, and `first` for a recording's first."""
        return (values - values.roll(1)).masked_fill_(self.place == 0, first)

    def rank(self, values: Tensor) -> Tensor:
        """How many of its recording's (n,) values come before each, from the greatest down."""
        order = self.padded(values, -torch.inf).argsort(dim=-1, descending=True, stable=True)
        return order.argsort(-1)[self.owner, self.place]

    def by_kind(self, values: Tensor, kind: Tensor, n_kinds: int) -> Tensor:
        """(count, n_kinds) sums of (n,) values."""
        return add_at(values.new_zeros(self.count * n_kinds), self.owner * n_kinds + kind, values).view(-1, n_kinds)


def stacked(signals: Sequence[Tensor], length: int = 0) -> Tensor:
    """(n, ..., longest) from signals that differ only in length, padded with zeros to at least `length`."""
    length = max(length, *(x.shape[-1] for x in signals))
    if len(signals) == 1 and signals[0].shape[-1] == length:
        return signals[0][None]
    lacking = [length - x.shape[-1] for x in signals]
    zeros = signals[0].new_zeros(()).expand(*signals[0].shape[:-1], sum(lacking)).split(lacking, -1)
    joined = torch.cat([x for pair in zip(signals, zeros, strict=True) for x in pair], -1)
    return joined.unflatten(-1, (len(signals), length)).movedim(-2, 0)


def unstacked(signals: Tensor, lengths: Sequence[int]) -> list[Tensor]:
    """The inverse of `stacked`."""
    sizes = [size for length in lengths for size in (length, signals.shape[-1] - length)]
    return list(signals.movedim(0, -2).flatten(-2).split(sizes, -1)[::2])


@dataclass(frozen=True)
class _About:
    length: int

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _About) and self.length <= 2 * other.length <= 4 * self.length


def length_class(length: int) -> Hashable:
    """A part of a `batched` key that bounds the padding: a call joins one of between half and twice its length."""
    return _About(length)


def signal_key(signal: Tensor, *_: object) -> Hashable:
    """The `batched` key of signals that can be stacked."""
    return signal.device, signal.shape[:-1], length_class(signal.shape[-1])


@dataclass(frozen=True)
class Signals:
    """(count, ..., longest) samples, which are zero past each signal's own length."""

    samples: Tensor
    lengths: tuple[int, ...]

    @classmethod
    def of(cls, signals: Sequence[Tensor]) -> Signals:
        return cls(stacked(signals), tuple(x.shape[-1] for x in signals))

    def __len__(self) -> int:
        return len(self.lengths)

    def apart(self) -> list[Tensor]:
        return unstacked(self.samples, self.lengths)

    @cached_property
    def ends(self) -> Tensor:
        """(count,) `lengths`, on the device."""
        return torch.tensor(self.lengths, device=self.samples.device)

    def _column(self, values: Tensor, like: Tensor) -> Tensor:
        return values.view(-1, *[1] * (like.ndim - 1))

    def like(self, samples: Tensor) -> Signals:
        """Other signals of these lengths. What lies past their ends is overwritten with zeros."""
        if (shortest := min(self.lengths)) < samples.shape[-1]:
            past = indices(samples.shape[-1] - shortest, samples) + shortest >= self._column(self.ends, samples)
            samples[..., shortest:].masked_fill_(past, 0)
        return replace(self, samples=samples)

    def mean(self) -> Tensor:
        """(count, ..., 1)."""
        return self.samples.sum(-1, keepdim=True) / self._column(self.ends, self.samples)

    def centred(self) -> Signals:
        return self.like(self.samples - self.mean())

    def cut(self, owner: Tensor, starts: Tensor, size: int) -> Tensor:
        """`cut_at`, each excerpt from its owner's signal."""
        length = self.samples.shape[-1]
        return cut_at(self.samples.movedim(0, -2).flatten(-2), starts, size, (owner * length, length))

    def placed(self, excerpts: Tensor, owner: Tensor, starts: Tensor) -> Signals:
        """The adjoint of `cut`: signals of these lengths that are the sums of (n, ..., size) excerpts."""
        size, length = excerpts.shape[-1], self.samples.shape[-1]
        total = place_at(excerpts, starts.clamp(-size, length) + owner * (length + size), len(self) * (length + size))
        return self.like(total.unflatten(-1, (len(self), -1))[..., :length].movedim(-2, 0))
