"""Say in plain words what each stem is, what was found and how much of it remains."""

import math
from typing import Any

import numpy as np

from sepkit.dsp.events import LEAST_CONFIDENCE, Burst, Events
from sepkit.methods.protocol import Notes
from sepkit.reporting.clock import clock

MOST_KINDS_NAMED = 8


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def decibels(power: float) -> str:
    return f"{10 * math.log10(power):.0f}".replace("-", "−")


def percent(share: float) -> str:
    return "under 0.01%" if share < 1e-4 else f"{100 * share:.0f}%" if share >= 0.1 else f"{100 * share:.2g}%"


def role(name: str, notes: Notes) -> tuple[str, str]:
    """A stem's label on the page, and what it holds."""
    if name in notes.images:
        return name, "One source, as each of the recording's channels hears it."
    if name in notes.sources:
        nearest = notes.microphones.get(name)
        heard = "" if nearest is None else f", as its nearest microphone (channel {nearest + 1}) hears it"
        return name, f"One source by itself{heard}."
    if name == "residual":
        left = "What no source accounts for" if notes.sources or notes.images else "Steady noise that was taken out"
        return "Left over", f"{left}."
    return {
        "known": ("Removed", "The repeating sound that was taken out. Anything else that you hear in it was lost."),
        "background": ("After", "The cleaned recording: what is left without the repeating sound."),
    }.get(name, (name, "One part of the recording."))


def _found(events: Events, bursts: list[Burst]) -> str:
    times, given = events.rows["time_s"], int(events.rows["given"].sum())
    when = f"at {clock(times[0], 1)}" if len(events) == 1 else f"from {clock(times[0], 1)} to {clock(times[-1], 1)}"
    counts = np.bincount(events.rows["kind"], minlength=len(events.names))
    kinds = [f"{counts[k]:,} like “{events.names[k]}”" for k in np.argsort(-counts, kind="stable") if counts[k]]
    named = ", ".join(kinds[:MOST_KINDS_NAMED]) + ", and others" * (len(kinds) > MOST_KINDS_NAMED)
    verb = "Removed the" if given == len(events) else "Found"
    what = counted(len(events), "pulse") + " that you listed," * (given == len(events))
    return f"{verb} {what} in {counted(len(bursts), 'burst')}, {when}{f': {named}' * (len(events.names) > 1)}."


def _remaining(events: Events, bursts: list[Burst]) -> str:
    energy, error = (float(events.rows[name].sum(dtype=float)) for name in ("energy", "error"))
    if not error > 0:
        return "This method does not estimate how much of their sound remains, so judge that by ear."
    left = error / (energy + error)
    text = f"By sepkit's own estimate, their sound was lowered by about {decibels(1 / left)} dB"
    text += f", which leaves {percent(left)} of its energy."
    known = [(x.lowered_db, number) for number, x in enumerate(bursts, 1) if x.lowered_db is not None]
    if len(known) > 1:
        text += f" Burst {min(known)[1]:,} was lowered least, by about {min(known)[0]:.0f} dB."
    return text


def _doubts(events: Events) -> list[str]:
    if (given := events.rows["given"]).all():
        return []
    count = int(((events.rows["confidence"] < LEAST_CONFIDENCE) & ~given).sum())
    below = f"a confidence under {LEAST_CONFIDENCE:.0%}"
    return [f"Check {counted(count, 'doubtful pulse')}, with {below}." if count else f"No pulse has {below}."]


def findings(summary: dict[str, Any], notes: Notes, events: Events | None, bursts: list[Burst]) -> list[str]:
    """A few sentences for the top of the report."""
    if sources := notes.sources or notes.images:
        text = [f"Separated {counted(len(sources), 'source')}: {', '.join(sources)}."]
        if model := summary["details"].get("spatial_model"):
            kind = "a room, with delays and echoes" if model == "room" else "a mix with no delays or echoes"
            text.append(f"The recording was treated as {kind}: {summary['details']['spatial_reason']}.")
        return [*text, "To judge how much of the others remains in a source, listen to it where it should be silent."]
    if events is None:
        return []
    if not len(events):
        return ["No pulses are listed."]
    return [_found(events, bursts), _remaining(events, bursts), *_doubts(events)]


def level(mean_square: float, peak: float, of_input: float | None) -> str:
    """How loud a signal is; and for a stem, beside the input's mean square."""
    if not mean_square:
        return "It is silent."
    text = f"Its peak is at {decibels(peak**2)} dBFS and its mean level at {decibels(mean_square)} dBFS"
    return f"{text}: {percent(mean_square / of_input)} of the input's power." if of_input else f"{text}."
