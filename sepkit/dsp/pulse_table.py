"""Pulses as a user lists them, before their kinds are matched with a source's and their times refined."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sepkit.dsp.events import Events
from sepkit.errors import InputError, require

MARK = np.dtype([("time_s", "f8"), ("end_s", "f8"), ("kind", "i4"), ("row", "i4")])
SAME_S = 0.0005
"""Two rows of one kind that are nearer than this list one pulse."""
ROUNDING_S = 0.001
MOST_KINDS = 64
CLOCK = re.compile(r"(?:(\d+):)?(\d+):([0-5]\d(?:\.\d*)?)")
GROUPED = re.compile(r"\d{1,3}(?:([ ,.'’\xa0\u202f])\d{3})+(?!\1)[.,]\d+")


def folded(name: str) -> str:
    """A name, whatever its letter case and spacing."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def seconds(value: Any) -> float:
    """From a number; or from text with a decimal point or comma, or as h:mm:ss. NaN for anything else."""
    if isinstance(value, str):
        value = value.strip().replace("−", "-")
        value = (value.replace(grouped[1], "") if (grouped := GROUPED.fullmatch(value)) else value).replace(",", ".")
        if clock := CLOCK.fullmatch(value):
            return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3])
    try:
        return float(value)
    except TypeError, ValueError, RuntimeError:
        return math.nan


@dataclass(frozen=True, eq=False)
class PulseTable:
    """Marks in order of time. One whose `end_s` is after its `time_s` is a region, and stands for the pulses in it.

    Attributes:
        marks: NumPy records with the fields time_s, end_s, kind and row.
        names: What each kind is called in the table; "" where it does not say.
        origin: Names the table in errors.
    """

    marks: np.ndarray
    names: tuple[str, ...]
    origin: str = "events"

    @classmethod
    def of(cls, rows: Iterable[tuple[int, Any, Any, str]], origin: str = "events") -> PulseTable:
        """From each row's number, start, end and kind."""
        kinds: dict[str, int] = {}

        def mark(row: int, start: Any, end: Any, name: str) -> tuple[float, float, int, int]:
            first = seconds(start)
            last = first if end is start else seconds(end)
            if not math.isfinite(first + last):
                wrong = end if math.isfinite(first) else start
                raise InputError(f"{origin}, row {row}: {wrong!r:.40} is not a time in seconds")
            if last < first:
                raise InputError(f"{origin}, row {row}: it ends at {last} s, before its start")
            if (kind := kinds.setdefault(name.strip(), len(kinds))) == MOST_KINDS:
                raise InputError(f"{origin}, row {row}: the table has over {MOST_KINDS} kinds, which is the limit")
            return first, last, kind, row

        marks = np.fromiter((mark(*row) for row in rows), MARK)
        return cls(marks[marks["time_s"].argsort(kind="stable")], tuple(kinds), origin)

    @classmethod
    def given(cls, rows: Any) -> PulseTable:
        """From `Events`, or from rows: each a time, a time and a kind, or a mapping with time_s and template."""
        require(
            isinstance(rows, Events | Iterable) and not isinstance(rows, Mapping | bytes) and getattr(rows, "ndim", 1),
            "events must be a table's path, a result's events, or rows such as [(1.25, 'open')]",
        )
        return cls.of((number, *_cells(row)) for number, row in enumerate(rows, 1))

    def __len__(self) -> int:
        return len(self.marks)

    def at(self, where: np.ndarray) -> tuple[str, np.void]:
        """The first of the rows picked by a mask, and how to name it."""
        marks = self.marks[where]
        first = marks[marks["row"].argmin()]
        return f"{self.origin}, row {first['row']}", first

    def within(self, start_s: float, stop_s: float, lasts_s: float) -> PulseTable:
        """The marks in a range of a recording that lasts so long, timed from the range's start."""
        marks = self.marks.copy()
        if (outside := (marks["time_s"] < 0) | (marks["time_s"] > lasts_s + ROUNDING_S)).any():
            place, mark = self.at(outside)
            raise InputError(f"{place}: {mark['time_s']} s is outside the recording, which lasts {lasts_s:.3f} s")
        last = stop_s + ROUNDING_S if stop_s >= lasts_s else np.nextafter(stop_s, 0)
        marks = marks[(marks["end_s"] >= start_s) & (marks["time_s"] <= last)]
        for name in ("time_s", "end_s"):
            marks[name] = marks[name].clip(start_s, stop_s) - start_s
        return replace(self, marks=marks)

    def check_unambiguous(self) -> None:
        """No pulse may be listed twice, and no two regions may claim one moment."""
        region = self.marks["end_s"] > self.marks["time_s"]
        points, regions = self.marks[~region], self.marks[region]
        points = points[points["kind"].argsort(kind="stable")]
        twice = (np.diff(points["kind"]) == 0) & (np.diff(points["time_s"]) < SAME_S)
        crossed = regions["time_s"][1:] < regions["end_s"][:-1] - ROUNDING_S
        for marks, clash, cause in (
            (points, twice, "list the same pulse"),
            (regions, crossed, "are regions that overlap"),
        ):
            if clash.any():
                first, second = sorted(marks["row"][clash.argmax() :][:2])
                raise InputError(f"{self.origin}: rows {first} and {second} {cause}; keep one of them")


def _cells(row: Any) -> tuple[Any, Any, str]:
    if isinstance(row, Mapping):
        named = {folded(str(key)): value for key, value in row.items()}
        row = named.get("time_s", row), named.get("template")
    time, name, *_ = (*row, None, None) if isinstance(row, list | tuple) or np.ndim(row) else (row, None)
    return time, time, "" if name is None else str(name)
