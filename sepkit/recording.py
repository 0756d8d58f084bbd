"""Audio that can be read in any order, so that nothing needs a whole recording in memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from sepkit.framing import fade

JOIN_S = 0.005


@dataclass(frozen=True)
class Recording:
    """Audio in memory or on disk.

    Attributes:
        read: Returns samples `start` to `stop` as (n_channels, stop − start) float32, on the working device.
    """

    rate: int
    n_channels: int
    length: int
    read: Callable[[int, int], Tensor]

    @classmethod
    def of(cls, audio: Tensor, rate: int) -> "Recording":
        """From a (n_channels, length) tensor."""
        return cls(rate, len(audio), audio.shape[-1], lambda start, stop: audio[:, start:stop])

    @property
    def seconds(self) -> float:
        return self.length / self.rate

    def part(self, start: int, stop: int) -> "Recording":
        return Recording(self.rate, self.n_channels, stop - start, lambda a, b: self.read(start + a, start + b))

    def excerpts(self, seconds: float) -> Iterator[Tensor]:
        """Cover the recording, in an order in which any first few excerpts are spread all over it."""
        count = max(1, round(self.seconds / seconds))
        bits = (count - 1).bit_length()
        for index in sorted(range(count), key=lambda index: f"{index:0{bits}b}"[::-1]):
            yield self.read(index * self.length // count, (index + 1) * self.length // count)

    def sample(self, seconds: float, wanted: Callable[[Tensor], object] = torch.any, pieces: int = 4) -> Tensor:
        """The whole of a short recording; or about `seconds` of a long one, from excerpts that are `wanted`.

        Reading stops as soon as there is enough. If nothing is wanted, the first excerpt stands in.
        """
        if self.seconds <= 1.25 * seconds:
            return self.read(0, self.length)
        kept = []
        for excerpt in self.excerpts(seconds / pieces):
            if wanted(excerpt):
                kept.append(
                    (excerpt - excerpt.mean(-1, keepdim=True)) * fade(excerpt.shape[-1], JOIN_S * self.rate, excerpt)
                )
                if len(kept) == pieces:
                    break
        return torch.cat(kept, -1) if kept else next(self.excerpts(seconds / pieces))
