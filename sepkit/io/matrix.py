"""Read a mixing matrix from text as people type it or spreadsheets save it."""

import csv
import re
from pathlib import Path

from sepkit.errors import InputError, require
from sepkit.io.files import about

LARGEST_FILE = 2**20
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|[-+]?(nan|inf)", re.IGNORECASE)


def read_matrix(path: Path) -> list[list[float]]:
    """Rows of numbers, split at commas, semicolons, tabs, bars or spaces.

    Blank lines, comments, brackets, lines of words above or below the numbers and a label before each row
    are passed over. Where semicolons, tabs or bars separate, a comma is a decimal mark.
    """
    with about(path):
        require(path.stat().st_size <= LARGEST_FILE, "is too large to be a mixing matrix")
        try:
            text = path.read_text("utf-8-sig")
        except UnicodeDecodeError:
            raise InputError("is not UTF-8 text; save it as CSV UTF-8") from None
        require("\0" not in text, "is not UTF-8 text; save it as CSV UTF-8")
        lines = [(number, _cells(line)) for number, line in enumerate(text.splitlines(), 1)]
        numeric = [(number, cells) for number, cells in lines if cells and all(map(NUMBER.fullmatch, cells))]
        require(numeric, "holds no rows of numbers")
        for number, cells in lines:
            mistyped = 2 * sum(bool(NUMBER.fullmatch(cell)) for cell in cells) >= len(numeric[0][1]) == len(cells)
            if (wrong := [cell for cell in cells if not NUMBER.fullmatch(cell)]) and (
                mistyped or numeric[0][0] < number < numeric[-1][0]
            ):
                raise InputError(f"line {number}: {wrong[0]!r} is not a number")
        for number, cells in numeric:
            require(
                len(cells) == len(numeric[0][1]),
                f"line {number} has {len(cells)} numbers, but line {numeric[0][0]} has {len(numeric[0][1])}",
            )
        return [[float(cell.replace(",", ".")) for cell in cells] for _, cells in numeric]


def _cells(line: str) -> list[str]:
    line = re.sub(r"[\[\]]", " ", line.partition("#")[0].replace("−", "-")).strip().rstrip(";")
    if re.fullmatch(r"[-+]?\d+,\d+( +[-+]?\d+,\d+)+", " ".join(line.split())) and "\t" not in line:
        separator = " "
    else:
        separator = next((mark for mark in ";\t|," if mark in line), " ")
    cells = [
        cell.strip().strip("'")
        for cell in next(
            csv.reader(
                [" ".join(line.split()) if separator == " " else line], delimiter=separator, skipinitialspace=True
            ),
            [],
        )
    ]
    while cells and not cells[-1]:
        cells.pop()
    while cells and not cells[0]:
        cells.pop(0)
    labelled = (
        len(cells) > 1
        and cells[0][0].isalpha()
        and not NUMBER.fullmatch(cells[0])
        and all(map(NUMBER.fullmatch, cells[1:]))
    )
    # "Take 2" is a title, where "left 1 0.5" is a row.
    return cells[1:] if labelled and (separator != " " or len(cells) > 2) else cells
