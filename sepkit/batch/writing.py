"""Write one separation's result folder."""

import platform
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile
import torch

from sepkit import __version__
from sepkit.batch.exporting import export_stem
from sepkit.batch.job import Outcome, Task
from sepkit.dsp.recording import Recording
from sepkit.io import results, tables
from sepkit.io.audio import StemWriter
from sepkit.io.audio.files import AudioFile
from sepkit.io.audio.timecode import bext_at
from sepkit.methods import METHODS
from sepkit.methods.protocol import Notes
from sepkit.pipeline.machine import one_thread
from sepkit.pipeline.streaming import Piece, Totals
from sepkit.reporting.board import packed, separation_charts
from sepkit.reporting.overview import Overview
from sepkit.reporting.page import Place, write_report
from sepkit.reporting.preview import Preview
from sepkit.reporting.scoring import Scorer


class Timing(NamedTuple):
    """When the work on a file would have begun, had it not waited for the others that it was `together` with."""

    began: float
    fit_s: float
    together: int = 1


def write_result(
    task: Task, file: AudioFile, notes: Notes, pieces: Iterable[Piece], device: torch.device, timing: Timing
) -> Outcome:
    """The item's folder must be `claimed`. The pieces lie where the file's samples do."""
    job, item, corrections, whole = task.job, task.item, task.corrections, file.recording
    (start, stop), rate, aside = task.span(whole), whole.rate, results.set_aside(item.folder)
    with ExitStack() as stack:
        folder = stack.enter_context(results.whole_folder(item.folder))
        scorer = Scorer(task.truths, whole, start, stop, stack, notes) if task.truths else None
        overview, preview, totals = Overview(rate, stop - start), Preview(folder), Totals()
        with closing(_Stems(folder, whole.part(start, stop), bext_at(item.path, rate, start))) as stems:
            for piece in pieces:
                with one_thread():
                    stems.add(piece)
                    overview.add(piece)
                    preview.add(piece)
                totals.add(piece.parts)
                if scorer:
                    scorer.add(piece)
        events = totals.events
        events = None if events is None else events.moved(start / rate)
        bursts = [] if events is None else list(events.bursts())
        if events is not None:
            tables.write_events(folder, events, bursts)
        unused = corrections.unused(start / rate, stop / rate, whole.seconds) if corrections else []
        exported, unlike = (
            export_stem(job.export, folder, item.path, file, job.track, start) if job.export else (None, [])
        )
        made = _provenance(device, timing)
        summary: dict[str, Any] = _request(task, folder, exported, whole) | {
            "pulses": None if events is None else len(events),
            "lowered_db": None if events is None else [burst.lowered_db for burst in bursts],
            "details": notes.details,
            "scores": scorer.scores(bss_eval=bool(notes.sources or notes.images)) if scorer else None,
            "warnings": file.warnings + unused + notes.warnings + totals.warnings + unlike,
            "gaps": [gap._asdict() for gap in file.gaps],
            "files": sorted(["report.html", *(name for name in results.names_in(folder) if not name.startswith("."))]),
            **made,
        }
        place = Place(item.folder, job.output, job.index)
        write_report(folder / "report.html", summary, place, overview, preview, notes, events, bursts)
        charts = b""
        if item.shown:
            charts = packed(separation_charts(overview, notes, summary["scores"], scorer.errors() if scorer else {}))
            (folder / results.CHARTS).write_bytes(charts)
        summary = results.write_summary(folder, summary, stems.hashes | preview.hashes)
    remarks = [f"files that may have been edited are in {x}" for x in results.set_aside(item.folder) - aside]
    return Outcome(item, "done", summary, "".join(remarks), charts)


class _Stems:
    """Each piece is hashed and written while the next is computed."""

    def __init__(self, folder: Path, recording: Recording, bext: bytes | None) -> None:
        self._folder, self._recording, self._bext = folder, recording, bext
        self._files, self._scribe, self._writers = ExitStack(), ThreadPoolExecutor(1), dict[str, StemWriter]()
        self._writing: list[Future[None]] = []

    def add(self, piece: Piece) -> None:
        rate, length = self._recording.rate, self._recording.length
        for name, stem in piece.parts.stems.items():
            if not stem.sum().isfinite():
                raise ArithmeticError(f"the {name} stem came out as NaN or infinity")
            if name not in self._writers:
                writer = StemWriter(self._folder / f"{name}.wav", rate, len(stem), length, self._bext)
                self._writers[name] = self._files.enter_context(closing(writer))
        self._wait()
        self._writing = [self._scribe.submit(self._writers[name].write, x) for name, x in piece.parts.stems.items()]

    def _wait(self) -> None:
        while self._writing:
            self._writing.pop().result()

    def close(self) -> None:
        with self._files, self._scribe:
            self._wait()

    @property
    def hashes(self) -> dict[str, str]:
        return {f"{name}.wav": writer.file.digest.hexdigest() for name, writer in self._writers.items()}


def _request(task: Task, folder: Path, exported: str | None, whole: Recording) -> dict[str, Any]:
    """The head of a summary. Any table of corrections is copied into the folder."""
    job, (start, stop) = task.job, task.span(whole)
    return {
        "format_version": results.FORMAT_VERSION,
        "input": str(task.item.path),
        "input_sha256": task.content.result(),
        "used": job.used,
        "events": task.corrections.keep_in(folder) if task.corrections else None,
        "export": exported,
        "fingerprint": task.fingerprint,
        "method": next((name for name, kind in METHODS.items() if type(job.method) is kind), "custom"),
        "config": job.config,
        "audio": {
            "sample_rate": whole.rate,
            "channels": whole.n_channels,
            "start_s": start / whole.rate,
            "duration_s": (stop - start) / whole.rate,
        },
    }


def _provenance(device: torch.device, timing: Timing) -> dict[str, Any]:
    versions = {
        "sepkit": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
    }
    seconds = {"fit_s": timing.fit_s, "total_s": time.perf_counter() - timing.began}
    return {
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": versions | {"libsndfile": soundfile.__libsndfile_version__},
        "device": f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu",
        "timing": seconds | {"threads": torch.get_num_threads(), "together": timing.together},
    }
