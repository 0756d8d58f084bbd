"""Separate one file, from disk to its result folder."""

import hashlib
import json
import platform
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from torch import Tensor

from sepkit import __version__
from sepkit.batch.corrections import Corrections
from sepkit.batch.exporting import check_stem, export_stem
from sepkit.dsp.recording import Recording
from sepkit.errors import require
from sepkit.io import results, tables
from sepkit.io.audio import StemWriter, open_audio
from sepkit.io.audio.timecode import bext_at
from sepkit.io.files import sha256
from sepkit.methods import METHODS
from sepkit.methods.protocol import Fitted, Given, Separator
from sepkit.pipeline.request import fit
from sepkit.pipeline.streaming import Totals, stream
from sepkit.reporting.board import packed, score_charts, separation_charts
from sepkit.reporting.overview import Overview
from sepkit.reporting.page import Place, write_report
from sepkit.reporting.preview import Preview
from sepkit.reporting.scoring import Scorer, true_stems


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


def separate_file(job: Job, item: Item, device: torch.device, shrink: int = 1) -> Outcome:
    """The item's folder must be `claimed`. `shrink` shortens the blocks, to need less memory."""
    began, below = time.perf_counter(), item.folder.relative_to(job.output)
    truths = true_stems(job.reference, below) if job.reference else {}
    require(not item.holds, f"the result would replace {item.holds}; choose another output")
    content = sha256(item.path)
    described = [__version__, content, job.identity, {name: sha256(path) for name, path in truths.items()}]
    corrections = Corrections.read(item.table) if item.table else None
    described += [corrections.sha256] if corrections else []
    fingerprint = hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()
    if summary := results.reusable(item.folder, fingerprint, overwrite=job.overwrite, table=item.table):
        charts = results.stored_charts(item.folder, summary) or packed(score_charts(summary["scores"]))
        return Outcome(item, "kept", summary, charts=charts if item.shown else b"")

    aside = results.set_aside(item.folder)
    with ExitStack() as stack, torch.inference_mode():
        file = stack.enter_context(open_audio(item.path, device, job.track))
        whole, rate = file.recording, file.recording.rate
        start, stop = (
            round(job.start * rate),
            whole.length if job.end is None else min(whole.length, round(job.end * rate)),
        )
        require(start < stop, f"start is {job.start} s, but the input lasts {whole.seconds:.3f} s")
        recording = whole.part(start, stop)
        given = replace(job.given, events=corrections.table if corrections else job.given.events, staged=bool(truths))
        fitted = fit(job.method, given, whole, start, stop)
        fit_s, notes = time.perf_counter() - began, fitted.notes
        if job.export and (sources := notes.sources or notes.images):
            check_stem(job.export, [*sources, *["residual"] * (job.export == "residual")])
        folder = stack.enter_context(results.whole_folder(item.folder))
        scorer = Scorer(truths, whole, start, stop, stack, notes) if truths else None
        preview = Preview(folder)
        overview, totals = _write_stems(
            fitted, recording, folder, preview, scorer, shrink, bext_at(item.path, rate, start)
        )
        events = totals.events
        events = events.moved(start / rate) if events is not None else None
        bursts = list(events.bursts()) if events is not None else []
        if events is not None:
            tables.write_events(folder, events, bursts)
        corrected = corrections.keep_in(folder) if corrections else None
        unused = corrections.unused(start / rate, stop / rate, whole.seconds) if corrections else []
        exported, unlike = (
            export_stem(job.export, folder, item.path, file, job.track, start) if job.export else (None, [])
        )
        total_s = time.perf_counter() - began
        summary = {
            "format_version": results.FORMAT_VERSION,
            "input": str(item.path),
            "input_sha256": content,
            "used": job.used,
            "events": corrected,
            "export": exported,
            "fingerprint": fingerprint,
            "method": next((name for name, kind in METHODS.items() if type(job.method) is kind), "custom"),
            "config": job.config,
            "audio": {
                "sample_rate": rate,
                "channels": whole.n_channels,
                "start_s": start / rate,
                "duration_s": recording.seconds,
            },
            "pulses": None if events is None else len(events),
            "lowered_db": None if events is None else [burst.lowered_db for burst in bursts],
            "details": notes.details,
            "scores": scorer.scores(bss_eval=bool(notes.sources or notes.images)) if scorer else None,
            "warnings": file.warnings + unused + notes.warnings + totals.warnings + unlike,
            "gaps": [gap._asdict() for gap in file.gaps],
            "files": sorted(["report.html", *(name for name in results.names_in(folder) if not name.startswith("."))]),
            **_provenance(device, fit_s, total_s),
        }
        place = Place(item.folder, job.output, job.index)
        write_report(folder / "report.html", summary, place, overview, preview, notes, events, bursts)
        charts = b""
        if item.shown:
            charts = packed(separation_charts(overview, notes, summary["scores"], scorer.errors() if scorer else {}))
            (folder / results.CHARTS).write_bytes(charts)
        summary = results.write_summary(folder, summary)
    remarks = [f"files that may have been edited are in {x}" for x in results.set_aside(item.folder) - aside]
    return Outcome(item, "done", summary, "".join(remarks), charts)


def _write_stems(
    fitted: Fitted,
    recording: Recording,
    folder: Path,
    preview: Preview,
    scorer: Scorer | None,
    shrink: int,
    bext: bytes | None,
) -> tuple[Overview, Totals]:
    """Stream to disk. Each piece is written while the next is computed."""
    overview, totals, writers = Overview(recording.rate, recording.length), Totals(), dict[str, StemWriter]()

    def write(stems: dict[str, Tensor]) -> None:
        for name, stem in stems.items():
            writers[name].write(stem)

    with ExitStack() as files, ThreadPoolExecutor(1) as scribe:
        writing: Future[None] = scribe.submit(write, {})
        for piece in stream(fitted, recording, shrink):
            for name, stem in piece.parts.stems.items():
                if not stem.sum().isfinite():
                    raise ArithmeticError(f"the {name} stem came out as NaN or infinity")
                if name not in writers:
                    writer = StemWriter(folder / f"{name}.wav", recording.rate, len(stem), recording.length, bext)
                    writers[name] = files.enter_context(closing(writer))
            writing.result()
            writing = scribe.submit(write, piece.parts.stems)
            overview.add(piece)
            preview.add(piece)
            totals.add(piece.parts)
            if scorer:
                scorer.add(piece)
        writing.result()
    return overview, totals


def _provenance(device: torch.device, fit_s: float, total_s: float) -> dict[str, Any]:
    versions = {
        "sepkit": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
    }
    return {
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": versions | {"libsndfile": soundfile.__libsndfile_version__},
        "device": f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu",
        "timing": {"fit_s": fit_s, "total_s": total_s, "threads": torch.get_num_threads()},
    }
