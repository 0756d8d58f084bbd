"""The model of everything that repeats in one recording, which the three stages hand on."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from sepkit.dsp.events import Events
from sepkit.dsp.tensors import tiny
from sepkit.pulses.detect.matched import Detector
from sepkit.pulses.detect.patterns import PatternDetector
from sepkit.pulses.fits import Fits
from sepkit.pulses.remove.steady import Steady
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

    @property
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


Part = WaveformPart | PatternPart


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

    @property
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
            own = pulses[(pulses.kind >= first) & (pulses.kind < first + count)]
            yield part, replace(own, kind=own.kind - first, rival=own.rival - first), first
            first += count

    def events(self, pulses: Fits) -> Events:
        """Gains are relative to the example, on the loudest channel; without one, they are peak amplitudes."""
        if not (templates := self.templates):
            return Events.of(pulses.time, pulses.kind, pulses.gain, pulses.confidence, (), 0.0)
        scale = templates.waves.abs().amax((1, 2))
        if self.given:
            names = [name for part in self.parts for name in part.templates.names]
            source = torch.tensor([self.given.names.index(name) for name in names], device=scale.device)
            scale = templates.waves.norm(dim=-1).amax(1) / (self.given.waves.norm(dim=(1, 2))[source] + tiny(scale))
        gain = pulses.gain * scale[pulses.kind]
        presence = gain.new_tensor([part.presence for part in self.parts for _ in part.templates.names])
        return Events.of(
            pulses.time.clamp(min=0) / self.rate,
            pulses.kind,
            gain,
            pulses.confidence * presence[pulses.kind],
            templates.names,
            self.period,
            pulses.energy,
            pulses.error,
        )
