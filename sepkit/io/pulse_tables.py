"""Read a user's table of pulses: a CSV as any spreadsheet saves it, or Audacity's labels."""

import csv
import io
import math
import re
from bisect import bisect_left
from collections.abc import Iterator
from pathlib import Path

from sepkit.dsp.pulse_table import ROUNDING_S, PulseTable, folded, seconds
from sepkit.errors import InputError, require
from sepkit.io.files import about

type Row = tuple[int, str, str, str]
LARGEST = 2**28
"""Bytes: several million rows."""
BURST = re.compile(r"burst \d+")
DEFUSED = re.compile(r"^'(?=[-=+@])")
"""The mark that `tables.as_text` puts before a name."""
SEPARATORS = "\t;,"


def table_bytes(path: Path) -> bytes:
    with about(path):
        require(path.stat().st_size <= LARGEST, "is too large for a table of pulses")
        return path.read_bytes()


def parse_table(content: bytes, origin: str) -> PulseTable:
    """Rows are numbered as a spreadsheet shows them: the header is row 1."""
    text = content.decode("utf-8-sig", "replace")
    require("\0" not in text, f"{origin} is not text in UTF-8; save it as CSV UTF-8")
    lines = io.StringIO(text, newline=None)
    first = next((line for line in lines if line.strip(f'{SEPARATORS}" \n') and not line.startswith("sep=")), "")
    require(first, f"{origin} is empty; to remove no pulse, give a table with only the header time_s")
    lines.seek(0)
    labelled = "\t" in first and all(math.isfinite(seconds(x)) for x in first.split("\t")[:2])
    table = PulseTable.of(_labels(lines, origin) if labelled else _rows(lines, first, origin), origin)
    for kind, name in enumerate(table.names):
        if "\ufffd" in name:
            raise InputError(f"{table.at(table.marks['kind'] == kind)[0]}: {name} is not in UTF-8; save as CSV UTF-8")
    return table


def _rows(lines: io.StringIO, header: str, origin: str) -> Iterator[Row]:
    # A header with no separator has one column, in which a comma is a decimal one.
    splits = {mark: [folded(x) for x in next(csv.reader([header[:4096]], delimiter=mark))] for mark in SEPARATORS}
    mark = next((mark for mark, names in splits.items() if "time_s" in names), "")
    require(mark, f"{origin} needs a header with the column time_s, and its first row is {header.strip()!r:.60}")
    names = splits[mark]
    for name in ("time_s", "template"):
        require(names.count(name) < 2, f"{origin} has two columns named {name}")
    time, kind = names.index("time_s"), names.index("template") if "template" in names else len(names)
    number, begun = 0, False
    try:
        for number, cells in enumerate(csv.reader(lines, delimiter=mark, skipinitialspace=True, strict=True), 1):
            if not begun:
                begun = "time_s" in map(folded, cells)
            elif "".join(cells[len(names) :]).strip():
                raise InputError(f"{origin}, row {number}: it has more cells than the header (a decimal comma?)")
            elif "".join(cells).strip():
                cells += [""] * (len(names) + 1)
                yield number, cells[time], cells[time], DEFUSED.sub("", cells[kind])
    except csv.Error as error:
        raise InputError(f"{origin}, row {number + 1}: it is not valid CSV ({error})") from None


def _labels(lines: io.StringIO, origin: str) -> list[Row]:
    """A result's own labels number the bursts, above the runs of one kind. Only the runs say what is there."""
    rows, bursts = list[Row](), list[Row]()
    for number, line in enumerate(lines, 1):
        start, end, label, *_ = (*line.rstrip("\n").split("\t"), "", "")
        # After a backslash come the frequencies of a spectral selection.
        if line.strip() and start != "\\":
            (bursts if BURST.fullmatch(folded(label)) else rows).append((number, start, end, label))
    starts = sorted(seconds(row[1]) for row in rows)
    for number, start, end, label in bursts:
        inside = bisect_left(starts, seconds(end) + ROUNDING_S) - bisect_left(starts, seconds(start) - ROUNDING_S)
        require(inside, f"{origin}, row {number}: {label} has no label of a kind in it; delete it too, or name a kind")
    return rows


def table_for(events: Path, below: Path, *, alone: bool) -> Path | None:
    """An input's table, in a folder that is nested as the results are. `below` is its result's path."""
    if not events.is_dir():
        return events
    places = [events / below / "events.csv", events / f"{below}.csv", events / f"{below}.txt"]
    places += [events / below / "labels.txt", *([events / "events.csv", events / "labels.txt"] if alone else [])]
    return next((path for path in places if path.is_file()), None)
