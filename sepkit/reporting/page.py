"""report.html, the page on which one result is reviewed. It works offline, from wherever its folder is copied."""

import base64
import hashlib
import io
import json
import os
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
import numpy as np
from PIL import Image
from torch.nn import functional

from sepkit.dsp.events import LEAST_CONFIDENCE, Burst, Events
from sepkit.io.tables import as_text
from sepkit.methods.protocol import Notes
from sepkit.pulses.listed.stage import UNNAMED
from sepkit.reporting import words
from sepkit.reporting.clock import MOST_STEPS, STEPS_S, clock, ticks
from sepkit.reporting.command import command_for
from sepkit.reporting.overview import COLUMNS, PALETTE, RANGE_DB, Overview
from sepkit.reporting.preview import Preview

TEMPLATES = Path(__file__).with_name("templates")
SCRIPTS = ("common", "sound", "player", "drawing", "look", "pulses", "review", "main")
COLOURS = ("#1f86c9", "#d55e00", "#009e73", "#c06699", "#b07d00", "#8873e0", "#7f7f7f")
"""Of the kinds of pulse. Each stands out on both a light and a dark page."""
MOST_BURSTS, MOST_TEMPLATES = 500, 16
NARROWING = 4
"""Columns that make one in a narrow window's spectrogram. A browser would average them, and dim a short event."""
_MOVES, _STROKES = [f"M{x}.5 " for x in range(COLUMNS)], [f"{-height}V{height}" for height in range(51)]


@dataclass(frozen=True)
class Place:
    """Where a result will lie, the run's output folder, and the index that will list it, if any."""

    folder: Path
    output: Path
    index: Path | None = None


def link(path: str | Path) -> str:
    return "./" + quote(os.fsencode(Path(path).as_posix()))


@cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(TEMPLATES), autoescape=True)
    environment.filters |= {"link": link, "clock": clock, "counted": words.counted}
    return environment.get_template(name)


@cache
def _script() -> dict[str, str]:
    """The page's code, and the hash by which the page lets no other inline script run."""
    text = '"use strict";\n' + "\n".join((TEMPLATES / f"{name}.js").read_text("utf-8") for name in SCRIPTS)
    return {"text": text, "hash": base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}


def _picture(image: Image.Image) -> str:
    image.convert("RGB").save(buffer := io.BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getbuffer()).decode()}"


def _signals(overview: Overview, notes: Notes) -> list[dict[str, Any]]:
    """The input and the stems. Each waveform fills its own height, so that a quiet one shows."""
    roles = [("Before", "The recording as it came in."), *(words.role(name, notes) for name in overview.names[1:])]
    peaks, powers = overview.peaks.amax(1, keepdim=True), overview.mean_squares()
    pictures = list(map(_picture, overview.spectrograms(NARROWING)))
    heights = (overview.peaks / peaks.clamp(min=1e-30) * 50).ceil().int().tolist()
    return [
        {
            "number": k,
            "name": name,
            "label": label,
            "about": f"{about} {words.level(powers[k], float(peaks[k]), powers[0] if k else None)}",
            "waveform": "".join([_MOVES[x] + _STROKES[height] for x, height in enumerate(heights[k]) if height]),
            "wide": pictures[k],
            "narrow": pictures[len(roles) + k],
        }
        for k, (name, (label, about)) in enumerate(zip(overview.names, roles, strict=True))
    ]


def _lanes(events: Events, start_s: float, seconds: float) -> list[dict[str, Any]]:
    columns = ((events.rows["time_s"] - start_s) / seconds * COLUMNS).astype(int).clip(0, COLUMNS - 1)
    own = {name: columns[events.rows["kind"] == kind] for kind, name in enumerate(events.names)}
    return [{"name": name, "count": len(x), "columns": np.bincount(x).nonzero()[0].tolist()} for name, x in own.items()]


def _shapes(notes: Notes, rate: int) -> list[dict[str, Any]]:
    shapes, longest = [], max((x.shape[-1] for own in notes.templates.values() for _, x in own), default=1)
    for stage, own in notes.templates.items():
        for kind, (name, waves) in enumerate(own[:MOST_TEMPLATES]):
            wave = functional.pad(waves[waves.norm(dim=1).argmax()].cpu(), (0, longest - waves.shape[-1]))
            heights = (wave / wave.abs().max().clamp(min=1e-30) * -45).round()[:: 1 + longest // 4000].int().tolist()
            points = " ".join([f"{x},{y}" for x, y in enumerate(heights)])
            drawn = {"points": points, "width": len(heights), "ms": 1000 * longest / rate}
            shapes.append({"stage": stage, "kind": kind, "name": name, **drawn})
    return shapes


def _kinds(events: Events, notes: Notes) -> list[str]:
    """Those that were found; then those of examples that were not, since the user may add pulses of them."""
    examples = dict.fromkeys(name for name, _ in notes.templates.get("given", []))
    unfound = [x for x in examples if not any(name == x or name.startswith(f"{x}_") for name in events.names)]
    return [*events.names, *unfound] or [UNNAMED]


def _pulses(events: Events, kinds: list[str]) -> dict[str, Any]:
    """Each column as base64, at 15 bytes a pulse. `cells` are the kinds as a table must hold them."""
    columns = {
        "times": events.rows["time_s"].astype("<f8"),
        "kinds": events.rows["kind"].astype("<i2"),
        "confidences": events.rows["confidence"].astype("<f4"),
        "given": events.rows["given"].astype("u1"),
    }
    packed = {key: base64.b64encode(x.tobytes()).decode() for key, x in columns.items()}
    return packed | {"names": kinds, "cells": list(map(as_text, kinds)), "doubtful": LEAST_CONFIDENCE}


def write_report(
    path: Path,
    summary: dict[str, Any],
    place: Place,
    overview: Overview,
    preview: Preview,
    notes: Notes,
    events: Events | None,
    bursts: list[Burst],
) -> None:
    start_s, seconds = summary["audio"]["start_s"], summary["audio"]["duration_s"]
    signals, source = _signals(overview, notes), Path(summary["input"])
    kinds = [] if events is None else _kinds(events, notes)
    data = {
        "rate": overview.rate,
        "start": start_s,
        "seconds": seconds,
        "signals": [
            {"name": x["name"], "label": x["label"], "channels": count}
            for x, count in zip(signals, overview.channels, strict=True)
        ],
        "sound": preview.described(),
        "pulses": None if events is None else _pulses(events, kinds),
        "bursts": [[round(x.start_s, 6), round(x.duration_s, 6)] for x in bursts],
        "command": command_for(summary, place.folder, place.output) if kinds else None,
        "style": {"colours": COLOURS, "palette": PALETTE, "rangeDb": RANGE_DB, "steps": STEPS_S, "most": MOST_STEPS},
    }
    page = template(
        "report.html"
    ).render(
        summary=summary,
        title=source.name,
        index=os.path.relpath(place.index or place.output / "index.html", place.folder),
        indexed=place.index is not None,
        findings=words.findings(summary, notes, events, bursts),
        signals=sorted(signals, key=lambda x: x["number"] > 0 and x["name"] != "background"),
        ticks=ticks(start_s, seconds),
        lanes=[] if events is None else _lanes(events, start_s, seconds),
        kinds=kinds,
        table_stem=re.sub(r"[^\w-]+", "_", source.stem)[:80].strip("_-") or "recording",  # no browser renames this
        bursts=bursts[:MOST_BURSTS],
        n_bursts=len(bursts),
        shapes=_shapes(notes, overview.rate),
        settings=json.dumps(summary["config"], indent=2, ensure_ascii=False),
        colours=COLOURS,
        columns=COLUMNS,
        range_db=RANGE_DB,
        script=_script(),
        data=data,
    )
    path.write_text(page, "utf-8", "replace")
