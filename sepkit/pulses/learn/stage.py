"""Learn everything that repeats in one recording, and which model suits it."""

from dataclasses import replace

from torch import Tensor

from sepkit.dsp.recording import Example, Recording
from sepkit.errors import require
from sepkit.pulses.clipping import clipped
from sepkit.pulses.detect.stage import detect_pulses
from sepkit.pulses.examples.reading import ExamplePulses, joined, read
from sepkit.pulses.fits import Fits
from sepkit.pulses.learn import coherent, incoherent
from sepkit.pulses.remove.stage import remove_pulses, sound_of
from sepkit.pulses.source import CoherentPart, IncoherentPart, Source
from sepkit.pulses.templates import Templates, together

SAMPLE_S = 48.0
SHORTEST_S = 0.004
MOST_TEMPLATES = 64


def _varies(example: ExamplePulses) -> bool:
    sound = example.templates.render(example.pulses, len(example.audio))[0]
    return incoherent.varies(example.audio, example.audio - sound, example.pulses, example.templates, alone=True)


def learn_source(
    recording: Recording, known: tuple[Example, ...], *, sensitivity: float, variation: bool = True
) -> Source:
    """Learn from a bounded sample, taken from parts of the recording in which the source sounds.

    Args:
        recording: The mixture.
        known: Examples on its device; none, to discover the source.
        sensitivity: Factor on the prior odds of a pulse.
        variation: Whether to model the part of the pulses that varies.
    """
    rate = recording.rate
    examples = [read(x).at(rate, x.audio.device) for x in known]
    given = together([example.templates for example in examples]) if examples else None
    count = len(given.names) if given else 0
    require(count <= MOST_TEMPLATES, f"known yields {count} templates, and the limit is {MOST_TEMPLATES}")
    if recording.seconds < SHORTEST_S or recording.length < 16:
        return Source((), given, rate)
    varying = [example for example in examples if variation and _varies(example)]
    exact = [example for example in examples if not any(example is other for other in varying)]
    parts: list[CoherentPart | IncoherentPart | None] = []
    if exact or not examples:
        parts.append(_learn_coherent(recording, exact, sensitivity, variation))
    if varying:
        example = joined(varying)
        sample = recording.sample(
            SAMPLE_S, lambda excerpt: incoherent.recognise_incoherent(excerpt, example, sensitivity)
        )
        if parts and parts[0]:
            so_far = Source((parts[0],), given, rate)
            sample = sample - remove_pulses(so_far, sample, detect_pulses(so_far, sample))
        parts.append(incoherent.learn_incoherent(sample, example, sensitivity))
    return Source(tuple(part for part in parts if part), given, rate)


def _learn_coherent(
    recording: Recording, examples: list[ExamplePulses], sensitivity: float, variation: bool
) -> CoherentPart | IncoherentPart | None:
    """Learn from examples that show no variation, or from none. The recording may still show some."""
    rate, given, example = recording.rate, None, joined(examples) if examples else None
    if example:
        given = replace(
            example.templates, waves=example.templates.waves / example.templates.waves.abs().amax((1, 2), keepdim=True)
        )
    cluster = not examples or any(len(example.pulses) > 1 for example in examples)
    # A pulse that rings for long enough has an envelope worth matching.
    by_envelope = variation and (not given or cluster or given.reach(0.9) > 0.008 * rate)

    def envelope_pulses(audio: Tensor) -> tuple[Fits, Templates] | None:
        if not by_envelope:
            return None
        if not example:
            return incoherent.discover_incoherent(audio, rate)
        found = incoherent.recognise_incoherent(audio, example, sensitivity)
        return (found[1], example.templates) if found and len(found[1]) >= 5 else None

    sample = recording.sample(
        SAMPLE_S, lambda audio: coherent.initial_detections(audio, rate, given, sensitivity) or envelope_pulses(audio)
    )
    source = coherent.learn_coherent(sample, rate, given, cluster=cluster, sensitivity=sensitivity)
    found = None
    if not source and variation and example and all(len(x.pulses) >= 3 for x in examples):
        return incoherent.learn_incoherent(sample, example, sensitivity)
    if source and variation:
        head = sample[:, : round(SAMPLE_S / 4 * rate)]
        alone, templates = Source((source,), given, rate), source.templates
        sound = sound_of(source, head, pulses := detect_pulses(alone, head))
        channel = int(templates.waves.norm(dim=(0, 2)).argmax())
        if clipped(head) is not None or not incoherent.varies(
            head[channel], (head - sound)[channel], pulses, templates, alone=False
        ):
            return source
        found = (detect_pulses(alone, sample), replace(templates, waves=templates.waves[:, channel, None]))
    found = envelope_pulses(sample) or found
    return (found and incoherent.learn_from_pulses(sample, *found, sensitivity)) or source
