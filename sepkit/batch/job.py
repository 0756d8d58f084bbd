"""What a batch is to do: for all of its files, and for one."""

import hashlib
import json
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from sepkit import __version__
from sepkit.batch.corrections import Corrections
from sepkit.batch.exporting import check_stem
from sepkit.dsp.recording import Recording
from sepkit.errors import require
from sepkit.io import results
from sepkit.io.files import in_background, sha256
from sepkit.methods.protocol import Fitted, Given, Separator
from sepkit.pipeline.request import fit
from sepkit.reporting.board import packed, score_charts
from sepkit.reporting.scoring import true_stems


@dataclass(frozen=True)
class Job:
    """What is the same for every file of a batch.

    Attributes:
        config: The resolved configuration, for the summary.
        identity: Plain values that stand for every setting and example that can change a result.
        used: The SHA-256 of each example and model, by path.
        export: The stem to write as the kind of file that went in.
        index: The page that will list the results, to which their reports link.
    """

    method: Separator
    given: Given
    output: Path
    config: dict[str, Any] = field(default_factory=dict)
    identity: dict[str, Any] = field(default_factory=dict)
    used: dict[str, str] = field(default_factory=dict)
    reference: Path | None = None
    start: float = 0.0
    end: float | None = None
    track: int = 0
    overwrite: bool = False
    export: str | None = None
    index: Path | None = None


@dataclass(frozen=True)
class Item:
    """A file and its result folder. `shown` asks for what TensorBoard displays.

    `holds` is a file that the batch reads and that lies in the folder, which must then be left alone.
    `table` lists the file's pulses, in place of detection.
    """

    path: Path
    folder: Path
    shown: bool = False
    holds: Path | None = None
    table: Path | None = None


@dataclass(frozen=True)
class Outcome:
    """`status` is "done", "kept" (the result was there already) or "failed". `message` has a cause or remark."""

    item: Item
    status: str
    summary: dict[str, Any] | None = None
    message: str = ""
    charts: bytes = b""


@dataclass(frozen=True)
class Task:
    """One item of a job, with all else that its result depends on. `content` is the file's SHA-256."""

    job: Job
    item: Item
    truths: dict[str, Path]
    corrections: Corrections | None
    content: Future[str]

    @classmethod
    def of(cls, job: Job, item: Item) -> Task:
        truths = true_stems(job.reference, item.folder.relative_to(job.output)) if job.reference else {}
        require(not item.holds, f"the result would replace {item.holds}; choose another output")
        corrections = Corrections.read(item.table) if item.table else None
        return cls(job, item, truths, corrections, in_background(partial(sha256, item.path)))

    @cached_property
    def fingerprint(self) -> str:
        truths = {name: sha256(path) for name, path in self.truths.items()}
        described = [__version__, self.content.result(), self.job.identity, truths]
        described += [self.corrections.sha256] if self.corrections else []
        return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()

    def kept(self) -> Outcome | None:
        """The result, if it is there already. Raises if something else is in the way."""
        item, overwrite = self.item, self.job.overwrite
        if not item.folder.exists():  # so a new result does not wait for the hash
            return None
        if summary := results.reusable(item.folder, self.fingerprint, overwrite=overwrite, table=item.table):
            charts = item.shown and (
                results.stored_charts(item.folder, summary) or packed(score_charts(summary["scores"]))
            )
            return Outcome(item, "kept", summary, charts=charts or b"")
        return None

    def span(self, whole: Recording) -> tuple[int, int]:
        """The samples to separate."""
        start, end = round(self.job.start * whole.rate), self.job.end
        stop = whole.length if end is None else min(whole.length, round(end * whole.rate))
        require(start < stop, f"start is {self.job.start} s, but the input lasts {whole.seconds:.3f} s")
        return start, stop

    def fit(self, whole: Recording) -> Fitted:
        job = self.job
        events = self.corrections.table if self.corrections else job.given.events
        fitted = fit(job.method, replace(job.given, events=events, staged=bool(self.truths)), whole, *self.span(whole))
        if job.export and (sources := fitted.notes.sources or fitted.notes.images):
            check_stem(job.export, [*sources, *["residual"] * (job.export == "residual")])
        return fitted
