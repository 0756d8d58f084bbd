"""Read a mixing matrix from text as people type it or programs save it."""

import re
from collections.abc import Sequence
from pathlib import Path

from sepkit.errors import require
from sepkit.io.files import about
from sepkit.io.tables import NUMBER, read_cells

LABELS = re.compile(r"(ch|chan|channel|mic|microphone|row|index|id|no|nr|unnamed: 0|)\W*", re.IGNORECASE)


def read_matrix(path: Path, sources: Sequence[str] = ()) -> list[list[float]]:
    """A row of gains per channel, without titles or labels. Columns headed by `sources` are put in that order."""
    with about(path):
        lines, remarks = read_cells(path)
        counts = {n: sum(bool(NUMBER.fullmatch(cell)) for cell in cells) for n, cells in lines.items()}
        require(any(counts.values()), "holds no rows of numbers")
        width = len(lines[best := max(counts, key=lambda n: (counts[n], n))])
        numbered = ["", *map(str, range(width - 1))]  # a data frame's default heading
        data = [n for n, x in lines.items() if counts[n] and len(x) in (width, counts[n]) and x != numbered]
        rows = {n: cells for n, cells in lines.items() if data[0] <= n <= data[-1]}
        for n, cells in rows.items():
            require(len(cells) == width, f"line {n} has {len(cells)} cells, but line {best} has {width}")
        words = [cells for n, cells in lines.items() if n not in rows] + remarks
        columns = _gains(list(zip(*rows.values(), strict=True)), words, sources)
        for n, cell in ((n, cells[k]) for n, cells in rows.items() for k in columns):
            require(NUMBER.fullmatch(cell), f"line {n}: {cell!r} is not a number")
        return [[float(cells[k].replace(",", ".")) for k in columns] for cells in rows.values()]


def _places(cells: Sequence[str], sources: Sequence[str]) -> dict[str, int]:
    """For each source that a cell names, the shortest such cell."""
    found = ((x, k) for k in sorted(range(len(cells)), key=lambda k: -len(cells[k])) for x in sources)
    return {x: k for x, k in found if re.search(rf"(?<![^\W_]){re.escape(x)}(?![^\W_])", cells[k], re.IGNORECASE)}


def _gains(columns: list[tuple[str, ...]], words: list[list[str]], sources: Sequence[str]) -> list[int]:
    """Which columns hold gains, the sources' first. `words` are the other lines."""
    width, first = len(columns), columns[0]
    labels = {k for k in (0, width - 1) if all(re.match(r"[^\W\d]{2}|[LR]$|$", cell) for cell in columns[k])}
    counting = any(first == tuple(map(str, range(k, k + len(first)))) for k in (0, 1))
    heading = max(words, key=lambda x: (len(set(_places(x, sources).values())), len(x) == width), default=[])
    corner = len(heading) < width and (0 in labels or (counting and first[-1] != "1") or _places(heading, sources))
    heading = [""] * bool(corner and (counting or 0 in labels)) + heading
    fits, named = len(heading) in (width, width - (width - 1 in labels)), _places(heading, sources)
    labels |= {0} if fits and 0 not in named.values() and LABELS.fullmatch(heading[0]) else set()
    require(not any(re.fullmatch(r"(.*\W)?dB\W?", x) for line in words for x in line), "has gains in dB, not factors")
    require(named or not _places(first, sources) or 0 not in labels, "has the sources in rows, not in columns")
    doubtful = counting and first[-1] not in "01" and 0 not in {*labels, *named.values()}
    require(not doubtful, "its first column may number the rows; head it 'channel' if so, or else write 1.0 for 1")
    order, kept = [named[x] for x in sources if x in named], [k for k in range(width) if k not in labels]
    if not fits or len(set(order)) < len(order):
        require(order == sorted(order), f"{' '.join(heading)!r} names the dictionaries, but not one per column")
        return kept
    lacking = ", ".join(x for x in sources if x not in named)
    require(not (named and lacking), f"its heading names some of the dictionaries, but not {lacking}")
    return order + [k for k in kept if k not in order]
