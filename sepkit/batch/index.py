"""results.csv and index.html: a row for every result in an output folder, and for every file that failed."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sepkit.batch.job import Outcome
from sepkit.io import results
from sepkit.io.ledger import ledger_of
from sepkit.io.tables import write_table
from sepkit.reporting.page import write_index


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
    def of(cls, path: str, status: str, summary: dict[str, Any] | None, message: str, result: str = "") -> "Row":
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
                fault = results.fault(folder, summary, thorough=False)
                message = fault and f"this result {fault}"
                if folder in refused and str(refused[folder].item.path) == summary["input"]:
                    message = refused.pop(folder).message
                status = "outdated" if fault else "earlier"
                rows.append(Row.of(summary["input"], status, summary, message, _below(folder, output)))
        ledger.entries["failed"] = failed | {str(x.item.path): x.message for x in refused.values()}
        rows += [Row.of(path, "failed", None, message) for path, message in ledger.entries["failed"].items()]
        if len(rows) < 2 and not ledger.entries["sha256"]:
            return None
        rows = shortened(sorted(rows, key=lambda row: (Path(row.input), row.result)))
        reports = [Path(row.result, "report.html") if row.result else None for row in rows]
        ledger.write("results.csv", lambda path: write_table(path, Row._fields, rows))
        return ledger.write("index.html", lambda path: write_index(path, Row._fields, rows, reports))


def _below(folder: Path, output: Path) -> str:
    return folder.relative_to(output).as_posix()
