"""The bounded audio that a source is learned from."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from sepkit.dsp.framing import fade
from sepkit.dsp.recording import JOIN_S, Example, Recording
from sepkit.pulses.examples.patterns import seeds_in
from sepkit.pulses.learn import coherent
from sepkit.pulses.learn.patterns import Seed
from sepkit.pulses.spectrogram import Spectrogram


@dataclass(frozen=True)
class Sample:
    """Audio to learn from, and for each stretch in it, where that starts in the recording and in the sample."""

    audio: Tensor
    rate: int
    starts: list[tuple[int, int, int]]
    _seeds: dict[Tensor, list[Seed]] = field(default_factory=dict)

    @classmethod
    def of(cls, recording: Recording, spans: list[tuple[int, int]]) -> Sample:
        pieces, starts, length = [], [], 0
        for start, stop in sorted(spans):
            pieces.append(recording.read(start, stop))
            starts.append((start, stop, length))
            length += stop - start
        if len(pieces) == 1:
            return cls(pieces[0], recording.rate, starts)
        faded = [(x - x.mean(-1, keepdim=True)) * fade(x.shape[-1], JOIN_S * recording.rate, x) for x in pieces]
        return cls(torch.cat(faded, -1), recording.rate, starts)

    @cached_property
    def normalised(self) -> tuple[Tensor, float]:
        return coherent.normalised(self.audio)

    @cached_property
    def heard(self) -> Spectrogram:
        return Spectrogram.of(self.normalised[0], self.rate)

    def seeds(self, example: Example) -> list[Seed]:
        """What an example would look like here. The marks are its own frames."""
        if example.audio not in self._seeds:
            level, marked = self.normalised[1], example.start_s is not None
            self._seeds[example.audio] = seeds_in(example.audio, level, self.heard, marked=marked)
        return self._seeds[example.audio]

    def placed(self, example: Example, times: np.ndarray) -> np.ndarray:
        """Where those of a marked example's samples lie in this sample that do."""
        if example.start_s is None:
            return times[:0]
        times = times + example.start_s * self.rate
        return np.concatenate(
            [times[(times >= start) & (times < stop)] - start + to for start, stop, to in self.starts]
        )
