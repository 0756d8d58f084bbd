"""results.csv and index.html: a row for every result in an output folder, and for every file or job that failed."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sepkit.batch.job import Outcome
from sepkit.io import results
from sepkit.io.ledger import Ledger, ledger_of
from sepkit.io.tables import write_table
from sepkit.reporting.clock import clock
from sepkit.reporting.index_page import Entry, Listing, write_index

INDEX, REPORT = "index.html", "report.html"


class Row(NamedTuple):
    input: str
    status: str
    duration_s: float | None = None
    pulses: int | None = None
    snr_db: float | None = None
    seconds: float | None = None
    message: str = ""
    result: str = ""

    @classmethod
    def of(cls, path: str, status: str, summary: dict[str, Any] | None, message: str, result: str = "") -> Row:
        message = message.removeprefix(f"{path}: ")
        if not summary:
            return cls(path, status, message=message)
        return cls(
            path,
            status,
            round(summary["audio"]["duration_s"], 2),
            summary["pulses"],
            round(summary["scores"]["mean_snr_db"], 2) if summary["scores"] else None,
            round(summary["timing"]["total_s"], 2),
            "; ".join(filter(None, [message, *summary["warnings"]])),
            result,
        )


def shortened(rows: Sequence[Row]) -> list[Row]:
    """With each input named from the inputs' common parent."""
    if len({Path(row.input).anchor for row in rows}) > 1:  # several drives, or results from another system
        return list(rows)
    parent = os.path.commonpath([Path(row.input).parent for row in rows])
    return [row._replace(input=str(Path(row.input).relative_to(parent))) for row in rows]


def _stored(output: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    for place, folders, files in os.walk(output):
        folders[:] = [name for name in folders if not name.startswith(".")]
        if results.SUMMARY in files and (summary := results.stored_summary(Path(place))):
            folders.clear()
            yield Path(place), summary


def update_index(output: Path, outcomes: Sequence[Outcome]) -> Path | None:
    """Rewrite both tables, and return the page. A folder that has only ever had one file's result needs none."""
    made = {x.item.folder: x for x in outcomes if x.summary}
    if not made and len(outcomes) < 2 and not output.is_dir():
        return None
    with ledger_of(output) as ledger:
        ours = {str(x.item.path) for x in outcomes}
        before = ledger.entries.get("failed", {})
        failed = {path: cause for path, cause in before.items() if path not in ours and Path(path).exists()}
        refused = {x.item.folder: x for x in outcomes if not x.summary}
        rows = [Row.of(str(x.item.path), x.status, x.summary, x.message, _below(at, output)) for at, x in made.items()]
        for folder, summary in _stored(output):
            if folder not in made:
                again = folder in refused and str(refused[folder].item.path) == summary["input"]
                rows.append(_earlier(folder, summary, output, refused.pop(folder).message if again else ""))
        ledger.entries["failed"] = failed | {str(x.item.path): x.message for x in refused.values()}
        rows += [Row.of(path, "failed", None, message) for path, message in ledger.entries["failed"].items()]
        if len(rows) < 2 and not ledger.entries["sha256"]:
            return None
        rows = shortened(sorted(rows, key=_order))
        ledger.write("results.csv", lambda path: write_table(path, Row._fields, rows))
        return ledger.write(INDEX, lambda path: write_index(path, [_listing("Results", rows)]))


def _listing(heading: str, rows: Sequence[Row]) -> Listing:
    """Failures come first, where they cannot be missed among thousands."""
    entries = [
        Entry(
            (x.input, x.status, x.duration_s and clock(x.duration_s, 1), x.pulses, x.snr_db, x.seconds, x.message),
            Path(x.result, REPORT) if x.result else None,
            "failed" if x.status == "failed" else "warned" * bool(x.message),
        )
        for x in sorted(rows, key=lambda row: row.status != "failed")
    ]
    return Listing(
        heading, "recording", ("input", "status", "length", "pulses", "SNR, dB", "took, s", "message"), entries
    )


def expected_index(output: Path, folders: Sequence[Path], *, swept: bool) -> Path | None:
    """The page that will list a run's results, in these folders. That of a sweep's lone result is the sweep's."""
    if swept and len(folders) == 1:
        return Ledger.read(output.parent).place(INDEX)
    ledger = Ledger.read(output)
    several = len(folders) > 1 or any(folder not in folders for folder, _ in _stored(output))
    return ledger.place(INDEX) if several or ledger.entries["sha256"] else None


def index_sweep(root: Path, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> Path:
    """Write a sweep's page, from its table, whose last two columns are each job's output folder and failure.

    It also lists the other results below `root`, since it takes the place of any index that they had.
    """
    stored, entries = dict(_stored(root)), []
    for *cells, output, failure in rows:
        own = [folder for folder in stored if output and folder.is_relative_to(output)]
        warnings = [warning for folder in own for warning in stored.pop(folder)["warnings"]]
        page = own[0] / REPORT if len(own) == 1 else Ledger.read(Path(output)).place(INDEX) if own else None
        name = Path(output).name or "no result"
        shown = (name, *(None if x != x else x for x in cells), failure or "; ".join(dict.fromkeys(warnings)))
        entries.append(
            Entry(shown, page and page.relative_to(root), "failed" if failure else "warned" * bool(warnings))
        )
    with ledger_of(root) as ledger:
        others = [_earlier(folder, summary, root) for folder, summary in stored.items()]
        others += [Row.of(path, "failed", None, cause) for path, cause in ledger.entries.get("failed", {}).items()]
        listings = [Listing("Sweep", "job", ("job", *header[:-2], "message"), entries)]
        listings += [_listing("Other results in this folder", shortened(sorted(others, key=_order)))] if others else []
        return ledger.write(INDEX, lambda path: write_index(path, listings))


def _earlier(folder: Path, summary: dict[str, Any], output: Path, refusal: str = "") -> Row:
    fault = results.fault(folder, summary, thorough=False)
    message = refusal or (fault and f"this result {fault}")
    return Row.of(summary["input"], "outdated" if fault else "earlier", summary, message, _below(folder, output))


def _order(row: Row) -> tuple[Path, str]:
    return Path(row.input), row.result


def _below(folder: Path, output: Path) -> str:
    return folder.relative_to(output).as_posix()
