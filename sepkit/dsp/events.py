"""The forensic answer: each pulse's time and kind, grouped into bursts and runs of one kind."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, overload

import numpy as np
from torch import Tensor

BEATS_OF_SILENCE = 4.5
LEAST_GAP_S = 0.1
GAP_WITHOUT_RHYTHM_S = 1.0
MOST_MISSING, LEAST_CONFIDENCE, LEAST_LOWERED_DB = 0.15, 0.8, 10.0
ROW = np.dtype(
    [
        ("time_s", "f8"),
        ("kind", "i2"),
        ("gain", "f4"),
        ("confidence", "f4"),
        ("burst", "i4"),
        ("energy", "f4"),
        ("error", "f4"),
        ("given", "?"),
        ("moved_s", "f4"),
    ]
)


def burst_gap(period: float) -> float:
    """The seconds of silence that end a burst. `period` is 0 for a source with no rhythm."""
    return max(LEAST_GAP_S, BEATS_OF_SILENCE * period) if period else GAP_WITHOUT_RHYTHM_S


def _lowered_db(rows: np.ndarray) -> float | None:
    energy, error = (float(rows[name].sum(dtype=float)) for name in ("energy", "error"))
    return round(10 * math.log10(1 + energy / error), 1) if error > 0 else None


class Event(NamedTuple):
    """One pulse. Bursts are numbered from 1. `given` is whether the user listed it."""

    time_s: float
    template: str
    gain: float
    confidence: float
    burst: int
    given: bool = False


class Span(NamedTuple):
    start_s: float
    end_s: float
    label: str


class Burst(NamedTuple):
    """Pulses in close succession. Each pulse lasts until the next, and the last for one mean interval.

    `lowered_db` is about how far their sound was lowered, where the method can tell. `doubtful_s` is the part of
    `seconds` that rests on pulses whose kind, or presence, is in doubt.
    """

    start_s: float
    duration_s: float
    pulses: int
    rate_hz: float
    seconds: dict[str, float]
    runs: list[Span]
    lowered_db: float | None = None
    doubtful_s: float = 0.0


@dataclass(frozen=True, eq=False)
class Events(Sequence[Event]):
    """A sequence of `Event`s in order of time, stored compactly.

    Attributes:
        rows: A NumPy record per pulse, with the fields time_s, kind, gain, confidence and burst; and where a method
            knows them, the energy of the sound that it removed and the expected energy of its error.
            `given` marks a pulse that the user listed, and `moved_s` is by how much its time was refined.
        names: The template that each kind stands for.
        period: The usual interval in seconds, or 0.
    """

    rows: np.ndarray
    names: tuple[str, ...]
    period: float = 0.0

    @classmethod
    def of(
        cls,
        time_s: Tensor,
        kind: Tensor,
        gain: Tensor,
        confidence: Tensor,
        names: tuple[str, ...],
        period: float,
        *energies: Tensor,
    ) -> Events:
        rows = np.zeros(len(time_s), ROW)
        for name, values in zip(
            ("time_s", "kind", "gain", "confidence", "energy", "error"),
            (time_s, kind, gain, confidence, *energies),
            strict=False,
        ):
            rows[name] = values.cpu().numpy()
        return cls(rows, names, period).numbered()

    def numbered(self) -> Events:
        """In order of time, and with their bursts numbered."""
        rows = self.rows[self.rows["time_s"].argsort(kind="stable")]
        rows["burst"] = np.cumsum(np.diff(rows["time_s"], prepend=-np.inf) > burst_gap(self.period))
        return replace(self, rows=rows)

    def moved(self, seconds: float) -> Events:
        rows = self.rows.copy()
        rows["time_s"] += seconds
        return replace(self, rows=rows)

    @property
    def marked_s(self) -> np.ndarray:
        """The times, with those of given pulses as the user listed them."""
        return self.rows["time_s"] - self.rows["moved_s"]

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, index: int) -> Event: ...
    @overload
    def __getitem__(self, index: slice | np.ndarray) -> Events: ...
    def __getitem__(self, index: int | slice | np.ndarray) -> Event | Events:
        if isinstance(index, slice | np.ndarray):
            return replace(self, rows=self.rows[index])
        time_s, kind, gain, confidence, burst, *_ = (row := self.rows[index]).item()
        return Event(time_s, self.names[kind], gain, confidence, burst, bool(row["given"]))

    def __repr__(self) -> str:
        return f"Events({len(self)} pulses of {', '.join(self.names) or 'no kind'})"

    def doubts(self) -> list[str]:
        """Warnings about a list that is probably wrong or incomplete, or a sound of which much is left."""
        if not len(self):
            return []
        gaps = np.diff(self.rows["time_s"])[np.diff(self.rows["burst"]) == 0]
        missing = (
            int(np.maximum(np.round(gaps / max(self.period, np.median(gaps))) - 1, 0).sum())
            if self.period and len(gaps)
            else 0
        )
        sure, lowered = float(self.rows["confidence"].mean()), _lowered_db(self.rows)
        doubts = {
            f"the pulses keep a rhythm, but about {missing} of its beats have none": missing
            > MOST_MISSING * len(self) + 1,
            f"the pulses are doubtful (mean confidence {sure:.2f}); check them by ear": sure < LEAST_CONFIDENCE,
            f"much of the sound remains: it was lowered by only about {lowered or 0:.0f} dB": (lowered or np.inf)
            < LEAST_LOWERED_DB,
        }
        return [doubt for doubt, holds in doubts.items() if holds]

    def bursts(self) -> Iterator[Burst]:
        for rows in np.split(self.rows, np.flatnonzero(np.diff(self.rows["burst"])) + 1) if len(self) else []:
            times, kinds = rows["time_s"], rows["kind"]
            interval = float(times[-1] - times[0]) / max(1, len(rows) - 1)
            edges = np.append(times, times[-1] + interval)
            seconds = np.bincount(kinds, np.diff(edges), len(self.names)).tolist()
            turns = [0, *(np.flatnonzero(np.diff(kinds)) + 1), len(rows)]
            runs = [Span(float(edges[a]), float(edges[b]), self.names[kinds[a]]) for a, b in pairwise(turns)]
            rate_hz = 1 / interval if interval else 0.0
            yield Burst(
                float(times[0]),
                len(rows) * interval,
                len(rows),
                rate_hz,
                dict(zip(self.names, seconds, strict=True)),
                runs,
                _lowered_db(rows),
                float(np.diff(edges) @ (rows["confidence"] < LEAST_CONFIDENCE)),
            )
