"""Read a mixing matrix from text as people type it or spreadsheets save it."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path

from sepkit.errors import InputError, require
from sepkit.io.files import about

LARGEST_FILE = 2**20
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
COMMENT = re.compile(r"#(?!(REF|DIV/0|N/A|VALUE|NAME|NUM|NULL)\b).*")


def read_matrix(path: Path, sources: Sequence[str] = ()) -> list[list[float]]:
    """Rows of numbers, split at commas, semicolons, tabs, bars or spaces.

    Blank lines, comments, brackets, titles and columns of labels are passed over. Where commas do not
    separate, they are decimal marks. Columns whose heading names one of `sources` are put in that order.
    """
    with about(path):
        require(path.stat().st_size <= LARGEST_FILE, "is too large to be a mixing matrix")
        text = path.read_text("utf-8-sig", "replace")
        require("\0" not in text, "is not UTF-8 text; save it as CSV UTF-8")
        lines = {number: cells for number, line in enumerate(text.splitlines(), 1) if (cells := _cells(line))}
        counts = {number: sum(bool(NUMBER.fullmatch(cell)) for cell in cells) for number, cells in lines.items()}
        require(any(counts.values()), "holds no rows of numbers")
        best = max(counts, key=lambda number: (counts[number], number))
        width = len(lines[best])
        data = [n for n, cells in lines.items() if counts[n] and (len(cells) == width or counts[n] == len(cells))]
        rows = {number: cells for number, cells in lines.items() if data[0] <= number <= data[-1]}
        for number, cells in rows.items():
            require(len(cells) == width, f"line {number} has {len(cells)} cells, but line {best} has {width}")
        # With a single row, a mistyped number could pass for a label.
        labels = [k for k in (0, width - 1) if all(re.match(r"[^\W\d]{2}|[LR]$|$", row[k]) for row in rows.values())]
        columns = [k for k in range(width) if k not in labels]
        for number, cells in rows.items():
            if wrong := [cells[k] for k in columns if not NUMBER.fullmatch(cells[k])]:
                raise InputError(f"line {number}: {wrong[0]!r} is not a number")
        heading = next((lines[number] for number in reversed(lines) if number < data[0]), [])
        columns = _in_order(columns, heading, width, sources)
        return [[float(cells[k].replace(",", ".")) for k in columns] for cells in rows.values()]


def _in_order(columns: list[int], heading: list[str], width: int, sources: Sequence[str]) -> list[int]:
    places = range(width) if len(heading) == width else columns
    named = dict(zip((cell.casefold() for cell in heading), places, strict=False))
    first = [named[name.casefold()] for name in sources if name.casefold() in named]
    if not first or len(heading) != len(places):
        return columns
    lacking = [name for name in sources if name.casefold() not in named]
    require(not lacking, f"its heading names some of the dictionaries, but not {', '.join(lacking)}")
    return first + [k for k in columns if k not in first]


def _cells(line: str) -> list[str]:
    line = re.sub(r"[\[\]]", " ", COMMENT.sub("", line).replace("−", "-")).strip(" ").rstrip(";")
    spaced = re.fullmatch(r"[-+]?\d+,\d+( +[-+]?\d+,\d+)+", line)
    separator = " " if spaced else next((mark for mark in ";\t|," if mark in line), " ")
    cells = [cell.strip(" '") for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    while cells and not cells[-1]:
        cells.pop()
    return cells
