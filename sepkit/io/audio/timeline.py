"""Tell real dropouts from the noise in timestamps, and say in words what was lost."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

ROUNDING_S = 0.0015
"""Matroska and FLV round each timestamp to a millisecond."""
SHORTEST_DROPOUT_S = 0.004
JITTER_WINDOW_S = 1.0
"""A dropout puts every timestamp for this long after it later than every one for this long before."""
LEAP_S = 0.25
"""A step too large to be jitter."""
SMALLEST_STRAY_S, LONGEST_STRAY_S = 0.03, 60.0
"""One wrong timestamp moves at most a Matroska cluster, which is shorter than the second."""
CONFIRMING_S, UNCONFIRMED_LEAP_S = 0.5, 10.0
"""One timestamp may stand for the first of these. With less audio on one side, no leap past the second is believed."""
NOTABLE_DRIFT_S = 0.05
LONGEST_FILL_S = 3600.0
FREE_FILL_S, FILL_PER_SECOND = 600.0, 10.0
"""Silence in all is limited to the first, plus the second for each second of audio, since stems go to disk."""
TIMES_NAMED = 3

LATE, DROPOUT, UNDECODABLE, CUT, JUMP = "late start", "dropout", "undecodable", "cut off", "clock jump"
SENTENCES = {
    LATE: "the track starts late, and silence stands in for it {}",
    DROPOUT: "the file is damaged or the recording dropped out: audio is missing, and silence stands in for it {}",
    UNDECODABLE: "the file is damaged: audio cannot be decoded, and silence stands in for it {}",
    CUT: "the file is cut off or damaged: audio is missing {}; what it holds was read",
    JUMP: "the timestamps jump too far ahead to fill with silence {}; the audio was joined there",
}


class Gap(NamedTuple):
    """A stretch that was lost or filled. Its duration is 0 if the file does not tell."""

    start_s: float
    duration_s: float
    cause: str


class Stamp(NamedTuple):
    """From `at_s` in the decoded audio until the next stamp, the file's clock is ahead by `offset_s`.

    Attributes:
        origin_s: Where in the decoded audio a loss that shows here took place.
        frame_s: A frame's length, if the clock is too coarse to give a loss to the sample; else 0.
    """

    at_s: float
    offset_s: float
    origin_s: float
    frame_s: float = 0.0


def dropouts(
    stamps: Sequence[Stamp], end_s: float, promised_s: float | None, *, checksummed: bool
) -> tuple[list[Gap], list[float], float]:
    """Find the steps of the clock that last.

    Args:
        end_s: Where the decoded audio ends.
        promised_s: Where the header says that the file's clock ends.
        checksummed: No timestamp can have been damaged, so one is witness enough.

    Returns:
        The dropouts and the places where the clock was not believed, both in decoded time; and the clock's drift.
    """
    stamps, ignored = _without_strays(stamps)
    times, offsets = [stamp.at_s for stamp in stamps], [stamp.offset_s for stamp in stamps]

    def before(k: int, limit: int = 0) -> list[float]:
        return offsets[max(limit, min(k, bisect_right(times, times[k] - JITTER_WINDOW_S)) - 1) : k]

    def after(k: int, limit: int = len(stamps)) -> list[float]:
        return offsets[k : min(limit, bisect_left(times, times[k] + JITTER_WINDOW_S))]

    steps = {k: b - a for k, (a, b) in enumerate(pairwise(offsets), 1) if abs(b - a) > SHORTEST_DROPOUT_S}
    edges = [
        k for k, step in steps.items() if abs(step) > LEAP_S or min(after(k)) - max(before(k)) > SHORTEST_DROPOUT_S
    ]
    gaps, drift = [], offsets[-1] - offsets[0] if stamps else 0.0
    for previous, k, following in zip([0, *edges], edges, [*edges[1:], len(stamps)], strict=False):
        stamp, step = stamps[k], median(after(k, following)) - median(before(k, previous))
        drift -= step
        unconfirmed = step > UNCONFIRMED_LEAP_S and min(stamp.at_s - times[0], end_s - stamp.origin_s) < CONFIRMING_S
        past_the_end = promised_s is not None and step > LEAP_S and end_s + stamp.offset_s - promised_s > 0.9 * step
        if step < 0 or (unconfirmed and not checksummed) or past_the_end:
            ignored.append(stamp.at_s)
        else:
            gaps.append(Gap(stamp.origin_s, _in_whole_frames(step, stamp.frame_s), DROPOUT))
    return gaps, sorted(ignored), drift


def _in_whole_frames(seconds: float, frame_s: float) -> float:
    whole = frame_s and round(seconds / frame_s) * frame_s
    return whole if abs(whole - seconds) < ROUNDING_S else seconds


def _without_strays(stamps: Sequence[Stamp]) -> tuple[list[Stamp], list[float]]:
    """Drop each leap of the clock that is soon taken back at one step, as drift would not."""
    kept, strays, k = list(stamps[:1]), list[float](), 1
    while k < len(stamps):
        leap, back = abs(stamps[k].offset_s - kept[-1].offset_s), None
        if leap > SMALLEST_STRAY_S:
            reach = bisect_right(stamps, stamps[k].at_s + LONGEST_STRAY_S, key=lambda stamp: stamp.at_s)
            away = (abs(stamps[j].offset_s - kept[-1].offset_s) for j in range(k, reach))
            returns = (j for j, (was, now) in enumerate(pairwise(away), k + 1) if was > leap / 2 and now < leap / 4)
            back = next(returns, None)
        if back is None:
            kept.append(stamps[k])
            k += 1
        else:
            strays += [stamps[k].at_s] * (leap > LEAP_S)
            k = back
    return kept, strays


def affordable(gaps: Iterable[Gap], held_s: float) -> Iterator[Gap]:
    """The gaps, with those too long to be believed turned into jumps of no length. Short ones are served first."""
    budget = FREE_FILL_S + FILL_PER_SECOND * held_s
    for gap in sorted(gaps, key=lambda gap: gap.duration_s):
        if gap.cause == CUT:
            yield gap
        elif gap.duration_s <= min(budget, LONGEST_FILL_S):
            budget -= gap.duration_s
            yield gap
        else:
            yield Gap(gap.start_s, 0.0, JUMP)


def first_few(places: Sequence[str]) -> str:
    more = len(places) - TIMES_NAMED
    return ", ".join(places[:TIMES_NAMED]) + (f" and in {more} more place{'s' * (more > 1)}" if more > 0 else "")


def describe(gaps: Sequence[Gap]) -> list[str]:
    """One sentence for each cause. A start that is late by a frame or two is usual in video, and gets none."""
    places: dict[str, list[str]] = {}
    for start_s, duration_s, cause in gaps:
        if cause != LATE or duration_s > LEAP_S:
            places.setdefault(cause, []).append(f"at {start_s:.3f} s" + f" (for {duration_s:.3f} s)" * (duration_s > 0))
    return [SENTENCES[cause].format(first_few(named)) for cause, named in places.items()]
