"""Learn what repeats in a recording: look for each sound, decide whether it is there, and learn it where it is."""

import math
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn import functional

from sepkit.dsp.lockstep import shared
from sepkit.dsp.recording import Example, Recording
from sepkit.errors import require
from sepkit.pulses.learn.parts import learned_part
from sepkit.pulses.learn.patterns import LONGEST_S
from sepkit.pulses.learn.presence import PRESENT
from sepkit.pulses.learn.search import SAMPLE_S, WINDOW_S, Search, searches, templates_of
from sepkit.pulses.remove.steady import Drone, Lines, Steady
from sepkit.pulses.source import Part, PatternPart, Source, WaveformPart

SHORTEST_S = 0.004
MOST_TEMPLATES = 64


def _steady(search: Search, recording: Recording, part: Part | None) -> list[Steady]:
    """What sounds all the time in the examples, and in the recording; with no example, its own lines."""
    if not search.by_pattern or (isinstance(part, WaveformPart) and (part.dry or 0 < part.period < 0.02)):
        return []
    if not search.examples:
        lines = None if part else Lines.of(recording.sample(SAMPLE_S), recording.rate)
        return [lines] if lines else []
    # Around the pulses of a marked example, what is steady is the background.
    shown = [x.audio for x in search.examples if x.start_s is None or not part]
    shown = [x for x in shown if not part or len(x) > 2 * part.lasts]
    found = [
        (not part and Lines.of(x[None], recording.rate, 0.9)) or Drone.of(x, recording.rate, vouched=bool(part))
        for x in shown
    ]
    return [x for x in found if x and any(map(x.is_in, recording.excerpts(WINDOW_S)))]


@shared
def _held_for(audio: Tensor, *, rate: int, share: float) -> float:
    """The most seconds on end for which it keeps this share of its greatest power."""
    levels = functional.avg_pool1d(audio[None].square(), rate // 20, ceil_mode=True)[0]
    loud = levels > share * levels.max()
    return int((~loud).cumsum(0)[loud].bincount().max()) / 20


def _check_length(search: Search, part: Part, rate: int) -> None:
    """Refuse a sound that comes and goes, but is held for longer than a pattern can be."""
    for example in search.examples if isinstance(part, PatternPart) else ():
        seconds = _held_for(example.audio, rate=rate, share=0.05 if part.lasts > rate / 2 else 0.5)
        require(
            seconds <= LONGEST_S or 0 < part.period < LONGEST_S,
            f"the example {example.name} is one sound of {seconds:.1f} s, and the limit is 2 s; "
            "give its parts as separate examples",
        )


def learn_source(
    recording: Recording, known: tuple[Example, ...], *, sensitivity: float, variation: bool = True
) -> Source:
    """Learn from a bounded sample, taken from wherever in the recording the source sounds.

    Args:
        recording: The mixture.
        known: Examples on its device; none, to discover the source.
        sensitivity: Factor on the prior odds of a source and of each pulse.
        variation: Whether to look for sounds whose waveform does not repeat, too.
    """
    rate, parts, decisions = recording.rate, [], list[dict[str, Any]]()
    wanted = searches(known, rate, sensitivity, by_pattern=variation)
    given = templates_of(*(x for search in wanted for x in search.readings)) if known else None
    count = len(given.names) if given else 0
    require(count <= MOST_TEMPLATES, f"known yields {count} templates, and the limit is {MOST_TEMPLATES}")
    if recording.seconds < SHORTEST_S or recording.length < 16:
        return Source((), given, rate)
    steady: list[Steady] = []
    for search in wanted:
        part, presence = learned_part(search.through(recording))
        if part:
            _check_length(search, part, rate)
            parts.append(replace(part, presence=1 / (1 + math.exp(-max(presence.log_odds, PRESENT)))))
        steady += (own := _steady(search, recording, part))
        odds = presence.log_odds
        decisions.append(
            {
                "examples": [x.name for x in search.examples],
                "marked": any(x.start_s is not None for x in search.examples),
                "present": bool(part),
                "steady": bool(own),
                "by": presence.by,
                "log_odds": odds if math.isfinite(odds) else None,
                "measures": presence.measures,
            }
        )
    return Source(tuple(parts), given, rate, tuple(steady), decisions)
