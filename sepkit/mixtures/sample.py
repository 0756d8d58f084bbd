"""A bounded sample of a mixture, with the directions that an instantaneous model finds in it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sepkit.dsp.recording import Recording
from sepkit.mixtures.directions import MOST_SOURCES, Directions

SAMPLE_S, EXCERPT_S = 24.0, 6.0
SHORTEST_S = 0.2
"""Less audio than this has no directions to go by."""
QUIETEST = 0.03
"""An excerpt 30 dB below the sample is a pause, whose hum or hiss is no new source."""


def at_unit_level(audio: Tensor) -> tuple[Tensor, Tensor]:
    level = audio.abs().max().clamp(min=1e-30)
    return audio / level, level


@dataclass(frozen=True)
class Sample:
    """Excerpts of a recording.

    Attributes:
        audio: (n_channels, length) at the recording's level.
        one_channel: Whether all channels are the same but for their level.
        directions: None for one channel, or for too little audio.
        columns: (n_channels, n) directions, the `clear` ones first. Without `directions`, the principal one.
    """

    audio: Tensor
    rate: int
    one_channel: bool
    directions: Directions | None
    columns: Tensor
    clear: int

    @classmethod
    def of(cls, recording: Recording) -> Sample:
        audio, rate = recording.sample(SAMPLE_S, pieces=8), recording.rate
        scaled = at_unit_level(audio)[0]
        values, vectors = torch.linalg.eigh(scaled.double() @ scaled.double().T)
        one_channel = len(audio) == 1 or bool(values[-2] <= 1e-5 * values[-1])
        if one_channel or recording.seconds <= SHORTEST_S:
            column = vectors[:, -1:] * vectors[vectors[:, -1].abs().argmax(), -1].sign()
            return cls(audio, rate, one_channel, None, column.to(audio), 1)
        directions = Directions.of(scaled, rate)
        return cls(audio, rate, one_channel, directions, *directions.peaks())

    def completed(self, recording: Recording) -> Sample:
        """With an excerpt and a column for each source that sounds only elsewhere in the recording."""
        if self.audio.shape[-1] >= recording.length or recording.n_channels == 1:
            return self
        known, excerpts = self.columns[:, : self.clear], [self.audio]
        least = QUIETEST**2 * self.audio.double().square().mean()
        for excerpt in recording.excerpts(EXCERPT_S):
            if known.shape[1] < MOST_SOURCES and excerpt.double().square().mean() > least:
                new = Directions.of(excerpt, self.rate).beyond(known)
                if new.shape[1]:
                    known = torch.cat([known, new], 1)[:, :MOST_SOURCES]
                    excerpts.append(excerpt)
        if len(excerpts) == 1:
            return self
        audio = torch.cat(excerpts, -1)
        directions = self.directions or Directions.of(audio, self.rate)
        spare = (self.columns if self.directions else directions.peaks()[0])[:, known.shape[1] :]
        return Sample(audio, self.rate, False, directions, torch.cat([known, spare], 1), known.shape[1])
