"""Audio that can be read in any order, so that nothing needs a whole recording in memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from sepkit.dsp.framing import fade
from sepkit.errors import require

JOIN_S = 0.005
LONGEST_EXAMPLE_S = 30.0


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
    def of(cls, audio: Tensor, rate: int) -> Recording:
        """From a (n_channels, length) tensor."""
        return cls(rate, len(audio), audio.shape[-1], lambda start, stop: audio[:, start:stop])

    @property
    def seconds(self) -> float:
        return self.length / self.rate

    def part(self, start: int, stop: int) -> Recording:
        return Recording(self.rate, self.n_channels, stop - start, lambda a, b: self.read(start + a, start + b))

    def excerpts(self, seconds: float) -> Iterator[Tensor]:
        return (self.read(*span) for span in self.spans(seconds))

    def spans(self, seconds: float) -> Iterator[tuple[int, int]]:
        """Cover the recording, in an order in which any first few spans are spread all over it."""
        count = max(1, round(self.seconds / seconds))
        bits = (count - 1).bit_length()
        for index in sorted(range(count), key=lambda index: f"{index:0{bits}b}"[::-1]):
            yield index * self.length // count, (index + 1) * self.length // count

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


@dataclass(frozen=True)
class Example:
    """(length,) audio of a sound that the user knows, at its own rate.

    Attributes:
        start_s: Where it lies in the recording, if it was marked there.
    """

    name: str
    audio: Tensor
    rate: int
    start_s: float | None = None

    @classmethod
    def of(cls, name: str, source: Recording, origin: str = "the example", start_s: float | None = None) -> Example:
        """The loudest channel's first `LONGEST_EXAMPLE_S` of sound. `origin` names it in errors."""
        audio = source.read(0, min(source.length, round(10 * LONGEST_EXAMPLE_S * source.rate)))
        if audio.numel():
            audio = audio - audio[:, -max(1, audio.shape[-1] // 4) :].median(-1, keepdim=True).values
        require(audio.any(), f"{origin} is silent, so it shows nothing of the source")
        audio = audio[audio.double().norm(dim=-1).argmax()]
        first = max(0, int((audio.abs() > 0.1 * audio.abs().max()).int().argmax()) - source.rate)
        audio = audio[first : first + round(LONGEST_EXAMPLE_S * source.rate)]
        return cls(name, audio.clone(), source.rate, None if start_s is None else start_s + first / source.rate)
