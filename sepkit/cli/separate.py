"""The separate command."""

import math
import os
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from omegaconf import DictConfig
from tqdm import tqdm

from sepkit.batch import run_batch
from sepkit.cli import demo
from sepkit.cli.arguments import paths
from sepkit.cli.config import Separate, build_method
from sepkit.cli.inputs import mixing_of, models_of
from sepkit.cli.launch import Run, Verdict, launch, log, run_job, show_table
from sepkit.errors import require
from sepkit.io import audio, models
from sepkit.io.files import expand, sha256, whole_file
from sepkit.io.known import read_examples
from sepkit.io.results import result_folders
from sepkit.io.tables import write_table
from sepkit.job import Item, Job, Outcome
from sepkit.reporting.page import write_index
from sepkit.task import Task, checked_spans, choose_device

MOST_SHOWN = 4
"""Files of a batch whose pictures and audio go to TensorBoard."""
HEADER = ("input", "status", "duration_s", "pulses", "snr_db", "seconds", "message")


def plan(config: dict[str, Any], output: Path) -> Job:
    """Read and check everything that the files share, before any of them is touched."""
    start, end = config["start"], config["end"]
    require(
        0 <= start < math.inf and (end is None or start < end < math.inf),
        f"start is {start} and end is {end}, but 0 ≤ start < end must hold",
    )
    require((config["workers"] or 1) >= 1, f"workers is {config['workers']}, but must be at least 1")
    require(not output.is_file(), f"output: {output} is a file, but must be a folder")
    known = expand(paths(config["known"]), {*audio.SUFFIXES, models.SUFFIX}, "known")
    named, model_files = models_of(config["dictionaries"])
    mixing = mixing_of(config["mixing"], list(named))
    method = build_method(
        config["method"], many_sources=bool(named or mixing is not None or config["n_sources"] is not None)
    )
    examples = tuple(example for path in known for example in read_examples(path, path.stem))
    keys = {key: config[key] for key in ("n_sources", "denoise", "solver", "seed")}
    task = Task(method, examples, checked_spans(config["known_span"]), named, mixing, **keys)
    used = {str(path): sha256(path) for path in (*known, *model_files)}
    settings = asdict(method)  # type: ignore[call-overload]
    identity = (
        keys | {key: config[key] for key in ("start", "end", "track")} | {"method": [type(method).__name__, settings]}
    )
    identity |= {"spans": task.spans, "mixing": None if mixing is None else mixing.tolist()}
    identity["used"] = [[path.stem, used[str(path)]] for path in (*known, *model_files)]
    reference = Path(config["reference"]).expanduser().absolute() if config["reference"] else None
    require(not reference or reference.is_dir(), f"reference: {config['reference']} is not a folder")
    resolved = config | {"method": {"name": config["method"]["name"], **settings}}
    return Job(task, output, resolved, identity, used, reference, start, end, config["track"], config["overwrite"])


def row_of(outcome: Outcome, parent: Path) -> list[object]:
    name, summary = str(outcome.item.path.relative_to(parent)), outcome.summary
    if not summary:
        return [name, outcome.status, "", "", "", "", outcome.message.removeprefix(f"{outcome.item.path}: ")]
    score = round(summary["scores"]["mean_snr_db"], 2) if summary["scores"] else ""
    pulses, seconds = "" if summary["pulses"] is None else summary["pulses"], round(summary["timing"]["total_s"], 2)
    return [
        name,
        outcome.status,
        round(summary["audio"]["duration_s"], 2),
        pulses,
        score,
        seconds,
        "; ".join(summary["warnings"]),
    ]


def conclude(outcomes: list[Outcome], output: Path) -> None:
    """Print and save the closing table, and say where to look."""
    parent = Path(os.path.commonpath([outcome.item.path.parent for outcome in outcomes]))
    rows, first = [row_of(outcome, parent) for outcome in outcomes], outcomes[0]
    if len(outcomes) > 1:
        with whole_file(output / "results.csv") as temporary:
            write_table(temporary, HEADER, rows)
        with whole_file(output / "index.html") as temporary:
            write_index(
                temporary,
                HEADER,
                rows,
                [x.item.folder.relative_to(output) / "report.html" if x.summary else None for x in outcomes],
            )
        show_table(HEADER, sorted(rows, key=lambda row: row[1] != "failed"))
        log.info("Results: %s\nOpen %s to listen.", output, output / "index.html")
    elif first.summary:
        show_table(HEADER, rows)
        if scores := first.summary["scores"]:
            stages = scores["snr_db_by_stage"]
            show_table(
                ["SNR, dB", *scores["stems"]],
                [[stage, *(f"{x:.1f}" for x in own.values())] for stage, own in stages.items()],
            )
        log.info("Results: %s\nOpen %s to listen.", first.item.folder, first.item.folder / "report.html")


def work(run: Run) -> Verdict:
    began, config = time.perf_counter(), run.config
    if config["cluster"] in (None, "local"):
        choose_device(config["device"])
    if config["input"] is None:
        given = [
            key for key in ("known", "dictionaries", "mixing", "n_sources", "reference") if config[key] is not None
        ]
        require(not given, f"input is missing: {', '.join(given)} cannot be used with the built-in example")
        config = config | demo.write_scene(run.folder / "scene", config["scene"])
    root = Path(os.path.abspath(Path(config["output"]).expanduser()))
    output = root / run.name if run.name else root
    inputs = expand(paths(config["input"]), audio.SUFFIXES, "input", skip=root)
    require(inputs, "input is an empty list")
    job = plan(config, output)
    items = [
        Item(path, folder, k < MOST_SHOWN)
        for k, (path, folder) in enumerate(zip(inputs, result_folders(inputs, output), strict=True))
    ]
    places, outcomes = {item: k for k, item in enumerate(items)}, []
    batch = run_batch(job, items, config["device"], cluster=config["cluster"], workers=config["workers"])
    for outcome in tqdm(batch, total=len(items), unit="file", leave=False, disable=True if len(items) == 1 else None):
        outcomes.append(outcome)
        if outcome.insight and outcome.summary:
            run.board.separation(
                outcome.insight, outcome.summary["scores"], f"/{places[outcome.item] + 1}" if len(items) > 1 else ""
            )
    outcomes.sort(key=lambda outcome: places[outcome.item])
    conclude(outcomes, output)
    scores = [x.summary["scores"] for x in outcomes if x.summary and x.summary["scores"]]
    figures = {"snr_db": sum(x["mean_snr_db"] for x in scores) / len(scores) if scores else math.nan}
    if len(scores) == 1:
        figures |= {f"{name}_snr_db": own["snr_db"] for name, own in scores[0]["stems"].items()}
    failures = [x.message for x in outcomes if x.status == "failed"]
    failure = (
        "".join(failures)
        if len(items) == 1 or not failures
        else "\n  ".join([f"{len(failures)} of {len(items)} files failed:", *failures[:20]])
    )
    return Verdict(figures | {"seconds": time.perf_counter() - began}, output, failure)


def task(config: DictConfig) -> float:
    return run_job(work, config)


def main() -> None:
    launch(task, "separate", Separate)
