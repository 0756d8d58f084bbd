"""report.html for a result, and index.html for a batch. Both work offline, and run no script."""

import base64
import io
import json
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
import numpy as np
import soundfile
from PIL import Image
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.events import Burst, Events
from sepkit.methods.protocol import Notes
from sepkit.reporting.overview import COLUMNS, Overview

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f7f7f")
MOST_BURSTS, MOST_TEMPLATES = 500, 16


@cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")), autoescape=True
    )
    environment.filters["link"] = lambda path: "./" + quote(os.fsencode(Path(path).as_posix()))
    return environment.get_template(name)


def _embedded(kind: str, buffer: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(buffer.getbuffer()).decode()}"


def _picture(colours: Tensor) -> str:
    Image.fromarray(colours.numpy()).save(buffer := io.BytesIO(), "JPEG", quality=85)
    return _embedded("image/jpeg", buffer)


def _sound(samples: Tensor, rate: int) -> str:
    soundfile.write(buffer := io.BytesIO(), samples.numpy(), rate, "PCM_16", format="WAV")
    return _embedded("audio/wav", buffer)


def _timeline(events: Events, start_s: float, seconds: float) -> list[dict[str, Any]]:
    columns = ((events.rows["time_s"] - start_s) / seconds * COLUMNS).astype(int)
    own = [columns[events.rows["kind"] == kind] for kind in range(len(events.names))]
    return [
        {"name": name, "count": len(x), "columns": np.unique(x).tolist()}
        for name, x in zip(events.names, own, strict=True)
    ]


def _shapes(notes: Notes, rate: int) -> list[dict[str, Any]]:
    shapes, longest = [], max((x.shape[-1] for own in notes.templates.values() for _, x in own), default=1)
    for stage, own in notes.templates.items():
        for kind, (name, waves) in enumerate(own[:MOST_TEMPLATES]):
            wave = functional.pad(waves[waves.norm(dim=1).argmax()].cpu(), (0, longest - waves.shape[-1]))
            points = (wave / wave.abs().max().clamp(min=1e-30) * -45).round()[:: 1 + longest // 4000].int().tolist()
            shapes.append({"stage": stage, "kind": kind, "name": name, "points": points, "ms": 1000 * longest / rate})
    return shapes


def write_report(
    path: Path, summary: dict[str, Any], overview: Overview, notes: Notes, events: Events | None, bursts: list[Burst]
) -> None:
    start_s, seconds = summary["audio"]["start_s"], summary["audio"]["duration_s"]
    heights = (overview.peaks / overview.peaks.max().clamp(min=1e-30) * 50).round().int().tolist()
    signals = [
        {"name": name, "heights": own, "spectrogram": _picture(colours), "sound": _sound(audio, overview.rate)}
        for name, own, colours, audio in zip(
            overview.names, heights, overview.spectrograms(), overview.playable(), strict=True
        )
    ]
    page = _template("report.html").render(
        summary=summary,
        title=Path(summary["input"]).name,
        signals=signals,
        excerpt=(start_s + overview.excerpt_start / overview.rate, overview.excerpt.shape[1] / overview.rate),
        ticks=[start_s + seconds * k / 8 for k in range(9)],
        timeline=None if events is None else _timeline(events, start_s, seconds),
        bursts=bursts[:MOST_BURSTS],
        n_bursts=len(bursts),
        shapes=_shapes(notes, overview.rate),
        settings=json.dumps(summary["config"], indent=2, ensure_ascii=False),
        colours=COLOURS,
        columns=COLUMNS,
    )
    path.write_text(page, "utf-8", "replace")


def write_index(
    path: Path, header: Sequence[str], rows: Sequence[Sequence[object]], reports: Sequence[Path | None]
) -> None:
    path.write_text(
        _template("index.html").render(title="Results", header=header, rows=zip(rows, reports, strict=True)),
        "utf-8",
        "replace",
    )
