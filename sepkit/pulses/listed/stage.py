"""Make a source that has every kind in a user's table, and turn the table's rows into pulses of those kinds."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from sepkit.dsp.events import ROW, Events
from sepkit.dsp.pulse_table import PulseTable, folded
from sepkit.dsp.recording import Example, Recording
from sepkit.errors import InputError
from sepkit.pulses.detect.stage import SAME_PULSE_S, detect_part
from sepkit.pulses.examples.reading import ExamplePulses, read
from sepkit.pulses.learn.search import is_click
from sepkit.pulses.listed.fitting import nearest
from sepkit.pulses.listed.learning import part_from_marks, sample_around
from sepkit.pulses.listed.regions import as_points, detected_near
from sepkit.pulses.remove.steady import Drone
from sepkit.pulses.source import Part, Source
from sepkit.pulses.templates import Templates, together

UNNAMED = "pulse"
NUMBERED = re.compile(r"_\d+$")
LEAST_SHARED = 0.2
"""If the detector finds less than this share of a sound's listed pulses, it has learned some other sound."""
FEWEST_TO_DOUBT = 4
"""Listed pulses that it takes to doubt a sound that was found by its example."""
SHORTEST_S = 0.05


class Listed(NamedTuple):
    """A source, the pulses to remove, whose kinds index its templates, and what the user should know."""

    source: Source
    events: Events
    warnings: list[str]


def learn_listed(
    source: Source, recording: Recording, known: tuple[Example, ...], table: PulseTable, *, variation: bool = True
) -> Listed:
    """From what the search found. Kinds that it lacks are learned from their listed pulses.

    Args:
        source: As `learn_source` gives it.
        recording: The mixture.
        known: The examples that it was learned from.
        table: Timed from the recording's start.
        variation: As in `learn_source`.
    """
    if len(table) and recording.seconds < SHORTEST_S:
        raise InputError(f"events needs at least {SHORTEST_S} s of audio")
    table = _respelled(table, source)
    table.check_unambiguous()
    table = as_points(table, source, recording)
    source = replace(source, parts=tuple(x for x in source.parts if _is_listed_sound(x, source, recording, table)))
    used = np.unique(table.marks["kind"])
    lacking = [kind for kind in used if not _kinds_called(table.names[kind], source)]
    warnings = [
        f"{table.at(table.marks['kind'] == kind)[0]}: the search did not find the kind {table.names[kind]}, "
        f"so it was learned from its {(table.marks['kind'] == kind).sum()} listed pulses"
        for kind in lacking
    ]
    if lacking:
        shown = {k: _example_of(table.names[k], known, recording.rate) if known else None for k in lacking}
        source = _with_kinds(source, recording, table, shown, variation)
    return Listed(source, _events(source, recording, table), warnings)


def _names(source: Source) -> tuple[str, ...]:
    return templates.names if (templates := source.templates) else ()


def _kinds_called(name: str, source: Source) -> list[int]:
    """The kind of this name, or else the several into which the sound of this name was split."""
    unnumbered = [own for part in source.parts for own in part.templates.names]
    return [k for k, x in enumerate(_names(source)) if x == name] or [k for k, x in enumerate(unnumbered) if x == name]


def _respelled(table: PulseTable, source: Source) -> PulseTable:
    """With names as the source and the examples spell them. Without examples, the user may name kinds freely."""
    shown = list(dict.fromkeys(source.given.names)) if source.given else []
    known, names = list(dict.fromkeys([*_names(source), *(shown or [UNNAMED])])), list[str]()
    for kind, name in enumerate(table.names):
        alike = [x for x in known if x == name] or [x for x in (*known, *names) if folded(x) == folded(name)]
        # An example with several kinds numbers them, and another run may have told more of them apart.
        several = [x for x in shown if NUMBERED.search(name) and folded(x) == folded(NUMBERED.sub("", name))]
        if not name:
            sounds = shown or list({folded(NUMBERED.sub("", x)): x for x in table.names if x}.values())
            alike = [] if len(sounds) > 1 else shown or [NUMBERED.sub("", x) for x in sounds] or [UNNAMED]
            known = known if shown else [*known, *(x for x in sounds if x not in known)]
        elif not alike:
            alike = [x + name[name.rindex("_") :] for x in several] if shown else [name]
        if not alike and (rows := table.marks["kind"] == kind).any():
            cause = f"{name} is not a kind of this sound" if name else "there are several kinds, so it needs a template"
            raise InputError(f"{table.at(rows)[0]}: {cause}; the kinds are {', '.join(known)}")
        names.append(alike[0] if alike else name)
    distinct, marks = tuple(dict.fromkeys(names)), table.marks.copy()
    marks["kind"] = np.array([distinct.index(name) for name in names], int)[marks["kind"]]
    return replace(table, marks=marks, names=distinct)


def _is_listed_sound(part: Part, source: Source, recording: Recording, table: PulseTable) -> bool:
    """Whether the sound that was found is the one that the table lists under its names."""
    owners = [x for x in source.parts for _ in x.templates.names]
    own = [k for k, name in enumerate(table.names) if any(owners[x] is part for x in _kinds_called(name, source))]
    marks = table.marks[np.isin(table.marks["kind"], own)]
    if not (len(marks) or source.given):  # the user has named the kinds anew
        return not len(table)
    if len(marks) < (FEWEST_TO_DOUBT if source.given else 1):
        return True
    sample, listed = sample_around(recording, marks)
    if not len(found := detect_part(part, sample.audio).time):
        return False
    shared = (found[nearest(listed.time, found)] - listed.time).abs() < SAME_PULSE_S * recording.rate
    return bool(shared.float().mean() >= LEAST_SHARED)


def _example_of(name: str, known: tuple[Example, ...], rate: int) -> ExamplePulses:
    """The example of a kind that has its name, or that with a number; with the one template for that kind."""
    plain = name if any(x.name == name for x in known) else NUMBERED.sub("", name)
    readings = [read(x).at(rate, x.audio.device) for x in known if x.name == plain]
    shapes = [(x, wave) for x in readings for wave in x.templates.waves]
    reading, wave = shapes[0 if name == plain else (int(name[len(plain) + 1 :]) - 1) % len(shapes)]
    return replace(reading, templates=Templates(wave[None], (name,), rate))


def _with_kinds(
    source: Source, recording: Recording, table: PulseTable, shown: dict[int, ExamplePulses | None], variation: bool
) -> Source:
    """As in the search, clicks are kinds of one sound, and any longer example is a sound of its own."""
    alone = [k for k, x in shown.items() if x and variation and not is_click(x.templates)]
    parts = list(source.parts)
    for group in filter(None, [[k for k in shown if k not in alone], *([k] for k in alone)]):
        marks = table.marks[np.isin(table.marks["kind"], group)]
        marks["kind"] = np.searchsorted(group, marks["kind"])
        names, examples = tuple(table.names[k] for k in group), [x for k in group if (x := shown[k])]
        parts.append(part_from_marks(*sample_around(recording, marks), names, examples, variation=variation))
    if given := source.given:
        given = together(
            [given, *(x.templates for x in shown.values() if x and x.templates.names[0] not in given.names)]
        )
    return _overruled(replace(source, parts=tuple(parts), given=given), {table.names[k] for k in shown})


def _overruled(source: Source, names: set[str]) -> Source:
    """A sound that was taken for a steady one has pulses after all, so only those are removed."""
    names |= {NUMBERED.sub("", name) for name in names}
    decisions = [
        x | {"overruled": True, "steady": x["steady"] and x["present"]}
        if not x["examples"] or names & set(x["examples"])
        else x
        for x in source.decisions
    ]
    steady = [x for x in source.steady if not (isinstance(x, Drone) and x.whole)]
    return replace(source, decisions=decisions, steady=tuple(steady) if any(x["steady"] for x in decisions) else ())


def _events(source: Source, recording: Recording, table: PulseTable) -> Events:
    """Where a name stands for several kinds, the detector says which each pulse is."""
    marks, rows = table.marks, np.zeros(len(table), ROW)
    rows["time_s"] = marks["time_s"].clip(max=(recording.length - 1) / recording.rate)
    for kind in np.unique(marks["kind"]):
        own, choices = marks["kind"] == kind, _kinds_called(table.names[kind], source)
        rows["kind"][own] = choices[0]
        if len(choices) > 1:
            times, kinds = detected_near(source, recording, marks[own])
            if (among := np.isin(kinds, choices)).any():
                closest = nearest(torch.from_numpy(rows["time_s"][own]), torch.from_numpy(times[among]))
                rows["kind"][own] = kinds[among][closest.numpy()]
    return Events(rows, _names(source), source.period)
