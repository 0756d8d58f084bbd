"""The tables of a result: events.csv, bursts.csv and labels.txt."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

from sepkit.pulses.events import Burst, Events


def as_text(value: object) -> object:
    """Keep a spreadsheet from running a user's text as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        table = csv.writer(file)
        table.writerow(map(as_text, header))
        table.writerows(map(as_text, row) for row in rows)


def write_events(folder: Path, events: Events, bursts: list[Burst]) -> None:
    parts = (events.rows[first : first + 2**16].tolist() for first in range(0, len(events), 2**16))
    rows = (
        (f"{time:.6f}", events.names[kind], f"{gain:.5g}", f"{sure:.4f}", burst)
        for part in parts
        for time, kind, gain, sure, burst in part
    )
    write_table(folder / "events.csv", ("time_s", "template", "gain", "confidence", "burst"), rows)
    write_table(
        folder / "bursts.csv",
        ("start_s", "duration_s", "pulses", "rate_hz", *(f"{name}_s" for name in events.names)),
        (
            (
                f"{x.start_s:.6f}",
                f"{x.duration_s:.6f}",
                x.pulses,
                f"{x.rate_hz:.3f}",
                *(f"{s:.6f}" for s in x.seconds.values()),
            )
            for x in bursts
        ),
    )
    with (folder / "labels.txt").open("w", encoding="utf-8", errors="replace") as file:
        for number, burst in enumerate(bursts, 1):
            for start, end, label in [
                (burst.start_s, burst.start_s + burst.duration_s, f"burst {number}"),
                *burst.runs,
            ]:
                file.write(f"{start:.6f}\t{end:.6f}\t{' '.join(label.split())}\n")
