"""Turn a table's regions into the pulses that they hold."""

from dataclasses import replace

import numpy as np

from sepkit.dsp.pulse_table import ROUNDING_S, PulseTable
from sepkit.dsp.recording import Recording
from sepkit.errors import InputError
from sepkit.pulses.detect.stage import detect_pulses
from sepkit.pulses.source import PatternPart, Source

BLOCK_S, MARGIN_S = 60.0, 2.0
MOST_SAMPLES = 2**22
ONE_PULSE_S = 0.25
"""A region no longer than this, in which nothing is detected, is taken to be drawn around one pulse."""
PATTERN_DOUBT_S = 0.008
"""By which a pulse that is found by its pattern may lie before the time that a result gave it."""


def detected_near(source: Source, recording: Recording, marks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The times in seconds and the kinds of what the detector finds, in the blocks that these marks touch."""
    rate, times, kinds = recording.rate, [np.zeros(0)], [np.zeros(0, int)]
    size, margin = min(round(BLOCK_S * rate), MOST_SAMPLES // recording.n_channels), round(MARGIN_S * rate)
    for start in range(0, recording.length if source.parts else 0, size):
        first, stop = max(0, start - margin), min(recording.length, start + size + margin)
        if ((marks["end_s"] * rate >= first) & (marks["time_s"] * rate < stop)).any():
            found = detect_pulses(source, recording.read(first, stop))
            time = (found.time.cpu().numpy() + first).clip(min=0)
            own = (time >= start) & (time < start + size)
            times.append(time[own] / rate)
            kinds.append(found.kind.cpu().numpy()[own])
    return np.concatenate(times), np.concatenate(kinds)


def as_points(table: PulseTable, source: Source, recording: Recording) -> PulseTable:
    """A region gives its kind to the pulses that are detected in it, but for those that have a mark of their own."""
    long = table.marks["end_s"] > table.marks["time_s"]
    if not long.any():
        return table
    regions, points = table.marks[long], table.marks[~long]
    times = detected_near(source, recording, regions)[0]
    slack = PATTERN_DOUBT_S if any(isinstance(part, PatternPart) for part in source.parts) else ROUNDING_S
    owner = np.searchsorted(regions["time_s"], times + slack, "right") - 1
    inside = (owner >= 0) & (times + slack < regions["end_s"][owner])
    times, owner = times[inside], owner[inside]
    empty = np.bincount(owner, minlength=len(regions)) == 0
    if (unclear := empty & (regions["end_s"] - regions["time_s"] > ONE_PULSE_S)).any():
        raise InputError(
            f"{replace(table, marks=regions).at(unclear)[0]}: no pulse is detected in this region, so it does not "
            "say where they are; put a point label at the start of each"
        )
    held = regions[np.concatenate([owner, np.flatnonzero(empty)])]
    held["time_s"] = held["end_s"] = [*times, *(_onset_s(recording, x) for x in regions[empty])]
    before, after = (np.searchsorted(points["time_s"], held["time_s"] + side * 2 * slack) for side in (-1, 1))
    marks = np.concatenate([points, held[before == after]])
    return replace(table, marks=marks[marks["time_s"].argsort(kind="stable")])


def _onset_s(recording: Recording, region: np.void) -> float:
    """Where the sharpest sound in a region begins."""
    start, stop = (min(recording.length, round(region[x] * recording.rate)) for x in ("time_s", "end_s"))
    if stop - start < 2:
        return float(region["time_s"])
    steps = recording.read(start, stop).diff().norm(dim=0)
    return (start + int((steps >= 0.5 * steps.max()).int().argmax())) / recording.rate
