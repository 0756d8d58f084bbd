"""Stretches of audio end to end in one signal, and their frames end to end in one spectrogram.

Nothing is padded to the longest, so stretches of any lengths can share a batch at no cost.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, wraps
from typing import Any

import torch
from torch import Tensor

from sepkit.dsp.framing import Frames, sine_window
from sepkit.dsp.lockstep import in_lockstep
from sepkit.dsp.ragged import Ragged, each, stacked
from sepkit.dsp.tensors import chunk_rows, indices, weighted_rows

MOST_AT_ONCE = 2**28
"""Samples in the largest tensor of a batch. A step holds about eight such, which must fit a GPU."""


def _pieces(costs: Sequence[int], budget: int) -> Iterator[slice]:
    """Runs of items whose costs add up to no more than the budget, or else that are a single item."""
    first, total = 0, 0
    for number, cost in enumerate(costs):
        if total and total + cost > budget:
            yield slice(first, number)
            first, total = number, 0
        total += cost
    yield slice(first, len(costs))


def bounded[Value](cost: Callable[..., int]) -> Callable[[Callable[..., list[Value]]], Callable[..., list[Value]]]:
    """Bound the memory of a function that is to be `batched`, and whose first argument is audio.

    `cost` takes one recording's positional arguments, and gives about how many samples its largest tensor has.
    """

    def decorate(function: Callable[..., list[Value]]) -> Callable[..., list[Value]]:
        @wraps(function)
        def in_pieces(*lists: list[Any], **options: Any) -> list[Value]:
            budget = min(32 * chunk_rows(1, lists[0][0]), MOST_AT_ONCE)
            runs = _pieces(list(map(cost, *lists, strict=True)), budget)
            return [result for run in runs for result in function(*(x[run] for x in lists), **options)]

        return in_pieces

    return decorate


def abreast[Item, Value](
    function: Callable[[Item], Value], items: Sequence[Item], costs: Sequence[int], like: Tensor
) -> list[Value]:
    """`in_lockstep` on parts of one recording, as many at once as suit the device. Costs are as in `bounded`."""
    waves = _pieces(costs, min(4 * chunk_rows(1, like), MOST_AT_ONCE))
    return [result for wave in waves for result in in_lockstep(function, items[wave])]


def audio_key(audio: Tensor, *_: object) -> Hashable:
    """The `batched` key of signals that can lie end to end."""
    return audio.device, audio.dtype, audio.shape[:-1]


def joined(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    """`torch.cat`, without a copy of a single part."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def blur_kernel(first: Tensor, place: Tensor, count: Tensor, passes: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """With these, `weighted_rows` does `blur` at each place in its own run of `count` rows from `first`."""
    first, place, count = first[..., None], place[..., None], count[..., None]
    place = (place + indices(2 * passes + 1, like) - passes) % (2 * count)
    rows = (first + place.minimum(2 * count - 1 - place)).flatten(0, -2)
    return rows, each([math.comb(2 * passes, k) / 4**passes for k in range(2 * passes + 1)], like).repeat(len(rows), 1)


def doubled(values: Tensor) -> Tensor:
    """Each value twice, to go with `as_real` spectra. Complex times real would convert the real factor every time."""
    return torch.view_as_real(torch.complex(values, values)).flatten(-2)


def as_real(spectra: Tensor) -> Tensor:
    return torch.view_as_real(spectra).flatten(-2)


def as_complex(pairs: Tensor) -> Tensor:
    return torch.view_as_complex(pairs.unflatten(-1, (-1, 2)))


@dataclass(frozen=True)
class Stretches:
    """How long each of the signals is that lie end to end on a last axis. `like` has their device and dtype."""

    lengths: tuple[int, ...]
    like: Tensor

    @classmethod
    def of(cls, signals: Sequence[Tensor]) -> tuple[Stretches, Tensor]:
        """Those of (..., length) signals, and the signals end to end: the first channel of each, then the second."""
        lengths = tuple(x.shape[-1] for x in signals) * math.prod(signals[0].shape[:-1])
        return cls(lengths, signals[0]), joined(signals, -1).flatten()

    def whole(self, numbers: Sequence[Any]) -> Tensor:
        """`each`, for integers and truth values."""
        return torch.tensor(numbers, device=self.like.device)

    @cached_property
    def sizes(self) -> Tensor:
        return self.whole(self.lengths)

    def apart(self, signal: Tensor) -> list[Tensor]:
        return list(signal.split(self.lengths, -1))

    def sum(self, signal: Tensor) -> Tensor:
        return stacked(self.apart(signal)).sum(-1)

    def mean(self, signal: Tensor) -> Tensor:
        return self.sum(signal) / self.sizes

    def held(self, values: Tensor) -> Tensor:
        """Each stretch's value, for as long as it lasts."""
        return values if len(values) == 1 else values.repeat_interleave(self.sizes, output_size=sum(self.lengths))

    def centred(self, signal: Tensor) -> tuple[Tensor, Tensor]:
        """Each stretch less its mean, and its standard deviation."""
        signal = signal - self.held(self.mean(signal))
        return signal, (self.mean(signal.square()) * self.sizes / (self.sizes - 1).clamp(min=1)).sqrt()


@dataclass(frozen=True)
class Spacing:
    """Stretches with these numbers of zeros before the first and after each."""

    stretches: Stretches
    gaps: tuple[int, ...]

    @cached_property
    def _sizes(self) -> list[int]:
        return [self.gaps[0], *(x for pair in zip(self.stretches.lengths, self.gaps[1:], strict=True) for x in pair)]

    @cached_property
    def _zeros(self) -> tuple[Tensor, ...]:
        return self.stretches.like.new_zeros(sum(self.gaps)).split(self.gaps)

    @property
    def length(self) -> int:
        return sum(self._sizes)

    @cached_property
    def starts(self) -> Tensor:
        return self.stretches.whole(self._sizes).cumsum(0)[:-1:2]

    def opened(self, signal: Tensor) -> Tensor:
        pairs = zip(self.stretches.apart(signal), self._zeros[1:], strict=True)
        return torch.cat([self._zeros[0], *(x for pair in pairs for x in pair)])

    def closed(self, signal: Tensor) -> Tensor:
        return joined(signal.split(self._sizes)[1::2])


@dataclass(frozen=True)
class Grid:
    """`Frames` for stretches: each has the frames that it would have alone, in one (n_frames, n_bins) spectrogram."""

    frames: Frames
    stretches: Stretches
    _kernels: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    @cached_property
    def counts(self) -> list[int]:
        return [-(-length // self.frames.hop) + self.frames.overlap - 1 for length in self.stretches.lengths]

    @cached_property
    def rows(self) -> Ragged:
        """Whose each frame is."""
        owner = torch.repeat_interleave(self.stretches.whole(self.counts), output_size=sum(self.counts))
        return Ragged(owner, len(self.counts))

    @cached_property
    def _spacing(self) -> Spacing:
        lead, hop = self.frames.size - self.frames.hop, self.frames.hop
        return Spacing(self.stretches, (lead, *(lead + -length % hop for length in self.stretches.lengths)))

    @cached_property
    def _windows(self) -> tuple[Tensor, tuple[Tensor, ...]]:
        size, window = self.frames.size, sine_window(self.frames.size, self.stretches.like)
        return window * (2 / size) ** 0.5, (window * (2 * size) ** 0.5 / self.frames.overlap).split(self.frames.hop)

    def stft(self, signal: Tensor, only: Tensor | None = None) -> Tensor:
        frames = self._spacing.opened(signal).unfold(0, self.frames.size, self.frames.hop)
        return torch.fft.rfft((frames if only is None else frames[only]) * self._windows[0])

    def istft(self, spectra: Tensor) -> Tensor:
        hop, total = self.frames.hop, self.stretches.like.new_zeros(self._spacing.length)
        targets = total.unfold(0, self.frames.size, hop).split(hop, 1)
        parts = torch.fft.irfft(spectra, self.frames.size).split(hop, 1)
        for target, part, window in zip(targets, parts, self._windows[1], strict=True):
            target.addcmul_(part, window)
        return self._spacing.closed(total)

    def at(self, owner: Tensor, place: Tensor) -> tuple[Tensor, Tensor]:
        """The nearest frames to (n, m) places in their (n,) owners' own spectrograms, and which places are inside."""
        nearest = place.clamp(min=0).minimum(self.rows.sizes[owner, None] - 1)
        return nearest + self.rows.bounds[owner, None], nearest == place

    def blur(self, values: Tensor, passes: int = 1) -> Tensor:
        """`blur` along time, within each stretch."""
        if passes not in self._kernels:
            count, first = (x[self.rows.owner] for x in (self.rows.sizes, self.rows.bounds))
            self._kernels[passes] = blur_kernel(first, self.rows.place, count, passes, values)
        return weighted_rows(values, *self._kernels[passes])

    def inner(self, margins: Sequence[int]) -> tuple[Tensor, Ragged]:
        """The frames that are not among so many at either end of their stretch, and whose they are."""
        rows, margin = self.rows, self.stretches.whole(margins)[self.rows.owner]
        frames = ((rows.place >= margin) & (rows.place < rows.sizes[rows.owner] - margin)).nonzero()[:, 0]
        return frames, rows[frames]

    def sum(self, values: Tensor) -> Tensor:
        """(n_stretches, n_bins)."""
        return stacked(values.mT.split(self.counts, -1)).sum(-1)

    def mean(self, values: Tensor) -> Tensor:
        return self.sum(values) / self.rows.sizes[:, None]
