"""index.html, which lists the results of a batch or the jobs of a sweep, and counts what failed."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from sepkit.reporting.page import template
from sepkit.reporting.words import counted


class Entry(NamedTuple):
    """A row, of which the first cell links to `page`. `mark` is "failed", "warned" or nothing."""

    cells: Sequence[object]
    page: Path | None
    mark: str = ""


@dataclass(frozen=True)
class Listing:
    """A table, and the noun for one of its rows."""

    heading: str
    noun: str
    header: Sequence[str]
    entries: Sequence[Entry]

    @property
    def n_failed(self) -> int:
        return sum(x.mark == "failed" for x in self.entries)

    @property
    def tally(self) -> str:
        warned = sum(x.mark == "warned" for x in self.entries)
        text = f"{counted(len(self.entries), self.noun)}: {self.n_failed or 'none'} failed"
        return text + f", {warned} with a warning" * bool(warned) + "."


def write_index(path: Path, listings: Sequence[Listing]) -> None:
    """Pages are named from the folder that the index lies in."""
    page = template("index.html").render(title=listings[0].heading, listings=listings)
    path.write_text(page, "utf-8", "replace")
