"""The model of everything that repeats in one recording, which the three stages hand on."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sepkit.dsp.events import ROW, Events
from sepkit.dsp.lockstep import batched
from sepkit.dsp.ragged import stacked
from sepkit.dsp.tensors import tiny
from sepkit.pulses.detect.matched import Detector
from sepkit.pulses.detect.patterns import PatternDetector
from sepkit.pulses.fits import Fits
from sepkit.pulses.remove.steady import Steady
from sepkit.pulses.series import columns
from sepkit.pulses.spectrogram import hop_at
from sepkit.pulses.templates import Templates, together


@dataclass(frozen=True)
class WaveformPart:
    """A detector, and the change of channels that it works behind.

    Attributes:
        rotation: (n_components, n_channels). It decorrelates the channels, so that copies of one channel
            do not count twice, leaves out dead ones, and scales the sample's peak to 1.
        restoration: Its pseudo-inverse.
        dry, examples: As in `PatternPart`.
        variation: Whether to look for more of the sound than the templates hold.
        presence: The probability that the source is there at all.
    """

    detector: Detector
    rotation: Tensor
    restoration: Tensor
    dry: Templates | None = None
    examples: Tensor | None = None
    variation: bool = True
    presence: float = 1.0

    @cached_property
    def templates(self) -> Templates:
        """The templates on the recording's own channels."""
        return replace(self.detector.templates, waves=self.restoration @ self.detector.templates.waves)

    @property
    def period(self) -> float:
        return self.detector.rhythm.period

    @property
    def lasts(self) -> int:
        return self.detector.templates.reach(0.9)

    def turned(self, audio: Tensor) -> Tensor:
        return self.rotation @ (audio - audio.mean(-1, keepdim=True))


@dataclass(frozen=True)
class PatternPart:
    """A sound that is found by its pattern in the spectrogram.

    Attributes:
        level: Of the audio that the detector learned from.
        templates: A typical pulse of each kind, on the recording's channels.
        dry: Each kind's direct sound, if the examples show it.
        examples: (n, length) pulses of an example that was recorded apart.
        presence: As in `WaveformPart`.
    """

    detector: PatternDetector
    level: float
    templates: Templates
    dry: Templates | None = None
    examples: Tensor | None = None
    presence: float = 1.0

    @property
    def period(self) -> float:
        return self.detector.rhythm.period

    @property
    def lasts(self) -> int:
        """Samples for which a pulse is strong."""
        return max(1, self.detector.lasts) * hop_at(self.templates.rate)


type Part = WaveformPart | PatternPart


@dataclass(frozen=True)
class Source:
    """The sounds that were found.

    Attributes:
        given: The examples' templates, or None.
        steady: Sounds with no pulses to count.
        decisions: For each sound that was looked for, whether it is present and why, as plain values.
    """

    parts: tuple[Part, ...]
    given: Templates | None
    rate: int
    steady: tuple[Steady, ...] = ()
    decisions: list[dict[str, Any]] = field(default_factory=list)

    @property
    def period(self) -> float:
        return max((part.period for part in self.parts), default=0.0)

    @cached_property
    def templates(self) -> Templates | None:
        """All kinds, as heard on the recording's channels; numbered where one name has several."""
        if not self.parts:
            return None
        found = together([part.templates for part in self.parts])
        numbered = [f"{name}_{found.names[: k + 1].count(name)}" for k, name in enumerate(found.names)]
        return replace(
            found,
            names=tuple(
                new if found.names.count(old) > 1 else old for old, new in zip(found.names, numbered, strict=True)
            ),
        )

    def shares(self, pulses: Fits) -> Iterator[tuple[Part, Fits, int]]:
        """Each part, its own pulses with kinds counted from its first, and that first kind."""
        first = 0
        for part in self.parts:
            count = len(part.templates.names)
            own = pulses[(pulses.kind >= first) & (pulses.kind < first + count)] if self.parts[1:] else pulses
            yield part, replace(own, kind=own.kind - first, rival=own.rival - first) if first else own, first
            first += count

    def events(self, pulses: Fits) -> Events:
        """Gains are relative to the example, on the loudest channel; without one, they are peak amplitudes."""
        if not (templates := self.templates):
            return Events(np.zeros(0, ROW), ())
        rows, (scale, sizes) = np.zeros(len(pulses), ROW), _peaks_and_norms(templates.waves)
        names = ("kind", "gain", "confidence", "energy", "error")
        for name, values in zip(("time_s", *names), columns(pulses, names=("time", *names)), strict=True):
            rows[name] = values
        if self.given:
            source = [self.given.names.index(name) for part in self.parts for name in part.templates.names]
            scale = sizes / _peaks_and_norms(self.given.waves)[1, source].clip(min=tiny(pulses.gain))
        rows["time_s"] = rows["time_s"].clip(min=0) / self.rate
        rows["gain"] *= scale[rows["kind"]]
        rows["confidence"] *= np.array([x.presence for x in self.parts for _ in x.templates.names])[rows["kind"]]
        return Events(rows, templates.names, self.period).numbered()


@batched(lambda waves: (waves.device, waves.shape[:2]))
def _peaks_and_norms(waves: list[Tensor]) -> list[np.ndarray]:
    """(2, n_kinds), on the loudest channel."""
    every = stacked(waves)
    return list(torch.stack([every.abs().amax((2, 3)), every.norm(dim=3).amax(2)], 1).cpu().numpy())
