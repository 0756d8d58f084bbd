"""Everything that repeats in one recording: which model suits it, and what its pulses are called."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sepkit.errors import require
from sepkit.kernels import tiny
from sepkit.pulses import exact, varying
from sepkit.pulses.events import Events
from sepkit.pulses.exact import ExactSource
from sepkit.pulses.examples import Reading, joined, together
from sepkit.pulses.templates import Pulses, Templates
from sepkit.pulses.varying import VaryingSource
from sepkit.recording import Recording

SAMPLE_S = 48.0
SHORTEST_S = 0.004
MOST_TEMPLATES = 64


@dataclass(frozen=True)
class Sources:
    """The sources found, each looked for in what the earlier ones leave.

    Attributes:
        given: The examples' templates, or None.
    """

    parts: tuple[ExactSource | VaryingSource, ...]
    given: Templates | None
    rate: int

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

    def find(self, audio: Tensor) -> tuple[Pulses, Tensor]:
        """The pulses in (n_channels, length) audio, with kinds that index `templates`; and their sound."""
        found, sound, first = [Pulses.none(audio)], torch.zeros_like(audio), 0
        for part in self.parts:
            pulses, own = part.find(audio - sound if first else audio)
            found.append(replace(pulses, kind=pulses.kind + first, rival=pulses.rival + first))
            sound, first = sound.add_(own), first + len(part.templates.names)
        return Pulses.joined(found).in_order(), sound

    def events(self, pulses: Pulses) -> Events:
        """Gains are relative to the example, on the loudest channel; without one, they are peak amplitudes."""
        if not (templates := self.templates):
            return Events.of(pulses.time, pulses.kind, pulses.gain, pulses.confidence, (), 0.0)
        scale = templates.waves.abs().amax((1, 2))
        if self.given:
            names = [name for part in self.parts for name in part.templates.names]
            source = torch.tensor([self.given.names.index(name) for name in names], device=scale.device)
            scale = templates.waves.norm(dim=-1).amax(1) / (self.given.waves.norm(dim=(1, 2))[source] + tiny(scale))
        gain = pulses.gain * scale[pulses.kind]
        return Events.of(
            pulses.time.clamp(min=0) / self.rate, pulses.kind, gain, pulses.confidence, templates.names, self.period
        )


def _varies(example: Reading) -> bool:
    sound = example.templates.render(example.pulses, len(example.audio))[0]
    return varying.varies(example.audio, example.audio - sound, example.pulses, example.templates, alone=True)


def learn_sources(
    recording: Recording, examples: tuple[Reading, ...], *, sensitivity: float, variation: bool = True
) -> Sources:
    """Learn from a bounded sample, taken from parts of the recording in which the source sounds.

    Args:
        recording: The mixture.
        examples: At its rate and on its device; none, to discover the source.
        sensitivity: Factor on the prior odds of a pulse.
        variation: Whether to model the part of the pulses that varies.
    """
    rate = recording.rate
    given = together([example.templates for example in examples]) if examples else None
    count = len(given.names) if given else 0
    require(count <= MOST_TEMPLATES, f"known yields {count} templates, and the limit is {MOST_TEMPLATES}")
    if recording.seconds < SHORTEST_S or recording.length < 16:
        return Sources((), given, rate)
    loose = [example for example in examples if variation and _varies(example)]
    firm = [example for example in examples if not any(example is other for other in loose)]
    parts: list[ExactSource | VaryingSource | None] = []
    if firm or not examples:
        parts.append(_learn_firm(recording, firm, sensitivity, variation))
    if loose:
        example = joined(loose)
        sample = recording.sample(SAMPLE_S, lambda excerpt: varying.recognise_varying(excerpt, example, sensitivity))
        if parts and parts[0]:
            sample = sample - parts[0].find(sample)[1]
        parts.append(varying.learn_varying(sample, example, sensitivity))
    return Sources(tuple(part for part in parts if part), given, rate)


def _learn_firm(
    recording: Recording, examples: list[Reading], sensitivity: float, variation: bool
) -> ExactSource | VaryingSource | None:
    """Learn from examples that show no variation, or from none. The recording may still show some."""
    rate, given, example = recording.rate, None, joined(examples) if examples else None
    if example:
        given = replace(
            example.templates, waves=example.templates.waves / example.templates.waves.abs().amax((1, 2), keepdim=True)
        )
    cluster = not examples or any(len(example.pulses) > 1 for example in examples)
    # A pulse that rings for long enough has an envelope worth matching.
    by_envelope = variation and (not given or cluster or given.reach(0.9) > 0.008 * rate)

    def envelope_pulses(audio: Tensor) -> tuple[Pulses, Templates] | None:
        if not by_envelope:
            return None
        if not example:
            return varying.discover_varying(audio, rate)
        found = varying.recognise_varying(audio, example, sensitivity)
        return (found[1], example.templates) if found and len(found[1]) >= 5 else None

    sample = recording.sample(
        SAMPLE_S, lambda audio: exact.sightings(audio, rate, given, sensitivity) or envelope_pulses(audio)
    )
    source = exact.learn_exact(sample, rate, given, cluster=cluster, sensitivity=sensitivity)
    found = None
    if not source and variation and example and all(len(x.pulses) >= 3 for x in examples):
        return varying.learn_varying(sample, example, sensitivity)
    if source and variation:
        head = sample[:, : round(SAMPLE_S / 4 * rate)]
        (pulses, sound), templates = source.find(head), source.templates
        if head.shape[-1] == recording.length:
            source = replace(source, searched=(head, (pulses, sound)))
        channel = int(templates.waves.norm(dim=(0, 2)).argmax())
        if exact.clipped(head) is not None or not varying.varies(
            head[channel], (head - sound)[channel], pulses, templates, alone=False
        ):
            return source
        found = (source.find(sample)[0], replace(templates, waves=templates.waves[:, channel, None]))
    found = envelope_pulses(sample) or found
    return (found and varying.learn_from_pulses(sample, *found, sensitivity)) or source
