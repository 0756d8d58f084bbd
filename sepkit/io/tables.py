"""Tables as text: split a user's into cells, and write a result's events.csv, bursts.csv and labels.txt."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from sepkit.dsp.events import Burst, Events
from sepkit.errors import require

LONGEST_TEXT = 2**17
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
COMMENT = re.compile(r"#(?![,;\t]|(?:REF|DIV/0|N/A|VALUE|NAME|NUM|NULL)\b)(?:[\w ]*:)?(.*)")


def read_cells(path: Path) -> tuple[dict[int, list[str]], list[list[str]]]:
    """The cells of each line by its number, and of each comment. Commas, semicolons, tabs, bars or spaces split."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(LONGEST_TEXT)
    require(len(text) < LONGEST_TEXT and "\0" not in text, "is not a small table in UTF-8; save it as CSV UTF-8")
    lines = {n: cells for n, line in enumerate(text.splitlines(), 1) if (cells := _cells(COMMENT.sub("", line)))}
    return lines, [_cells(comment) for comment in COMMENT.findall(text)]


def _cells(line: str) -> list[str]:
    line = re.sub(r"[\[\]]", " ", line.replace("−", "-")).strip(" ").removeprefix("|").rstrip(";,|\t ")
    spaced = re.fullmatch(r"[-+]?\d+,\d+( +[-+]?\d+,\d+)+", line)
    separator = " " if spaced else next((mark for mark in ";\t|," if mark in line), " ")
    return [cell.strip(" '") for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def as_text(value: object) -> object:
    """Keep a spreadsheet from running a user's text as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        table = csv.writer(file)
        table.writerow(map(as_text, header))
        table.writerows(map(as_text, row) for row in rows)


def _cell(name: str) -> str:
    csv.writer(line := io.StringIO()).writerow([as_text(name)])
    return line.getvalue().removesuffix("\r\n")


def write_events(folder: Path, events: Events, bursts: list[Burst]) -> None:
    shown = events.rows[["time_s", "kind", "gain", "confidence", "burst", "given"]]
    cells = [_cell(name) for name in events.names]
    # A long recording has too many rows to look at each number as `write_table` does.
    with (folder / "events.csv").open("w", encoding="utf-8", errors="replace", newline="") as file:
        file.write("time_s,template,gain,confidence,burst,given\r\n")
        for first in range(0, len(events), 2**16):
            file.writelines(
                f"{time:.6f},{cells[kind]},{gain:.5g},{sure:.4f},{burst},{given:d}\r\n"
                for time, kind, gain, sure, burst, given in shown[first : first + 2**16].tolist()
            )
    write_table(
        folder / "bursts.csv",
        (
            "start_s",
            "duration_s",
            "pulses",
            "rate_hz",
            *(f"{name}_s" for name in events.names),
            "lowered_db",
            "doubtful_s",
        ),
        (
            (
                f"{x.start_s:.6f}",
                f"{x.duration_s:.6f}",
                x.pulses,
                f"{x.rate_hz:.3f}",
                *(f"{s:.6f}" for s in x.seconds.values()),
                x.lowered_db,
                f"{x.doubtful_s:.6f}",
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
