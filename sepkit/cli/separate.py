"""The separate command."""

import gc
import math
import os
import sys
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig
from tqdm import tqdm

from sepkit.batch import processes
from sepkit.batch.exporting import BACKGROUND, check_stem
from sepkit.batch.index import Row, expected_index, shortened, update_index
from sepkit.batch.job import Item, Job, Outcome
from sepkit.batch.running import run_batch
from sepkit.cli import demo
from sepkit.cli.arguments import paths
from sepkit.cli.config import Separate, build_method
from sepkit.cli.inputs import listed, mixing_of, models_of
from sepkit.cli.launch import Run, Verdict, end_process, launch, log, run_job, show_table
from sepkit.errors import require
from sepkit.io import audio, models
from sepkit.io.files import expand, sha256
from sepkit.io.known import read_examples
from sepkit.io.pulse_tables import table_for
from sepkit.io.results import result_folders
from sepkit.methods.protocol import Given
from sepkit.pipeline.machine import choose_device
from sepkit.pipeline.request import check_job, check_takes_events, checked

MOST_SHOWN = 4
"""Files of a batch whose pictures and audio go to TensorBoard."""


def exported_stem(value: Any, given: Given) -> str | None:
    """The stem that `export` names. Those of a mixture are known only once it is fitted."""
    stem = {"true": BACKGROUND, "false": None, "none": None}.get(str(value).lower(), str(value).removesuffix(".wav"))
    if stem and not given.many_sources:
        check_stem(stem, [BACKGROUND, "known", *["residual"] * given.denoise])
    return stem


def plan(config: dict[str, Any], output: Path) -> Job:
    """Read and check everything that the files share, before any of them is touched."""
    start, end, workers = config["start"], config["end"], config["workers"]
    require(
        0 <= start < math.inf and (end is None or start < end < math.inf),
        f"start is {start} and end is {end}, but 0 ≤ start < end must hold",
    )
    require(workers is None or workers >= 1, f"workers is {workers}, but must be at least 1")
    require(not output.is_file(), f"output: {output} is a file, but must be a folder")
    known = expand(paths(config["known"]), lambda x: models.is_model(x) or audio.holds_audio(x), "known").files
    named, model_files = models_of(config["dictionaries"])
    mixing = mixing_of(config["mixing"], list(named))
    examples = tuple(example for path in known for example in read_examples(path, path.stem))
    keys = {key: config[key] for key in ("n_sources", "images", "denoise", "solver", "seed")}
    given = checked(examples=examples, known_span=config["known_span"], models=named, mixing=mixing, **keys)
    method = build_method(config["method"], many_sources=given.many_sources)
    check_job(method, given)
    if config["events"] is not None:
        check_takes_events(method)
        require(Path(config["events"]).expanduser().exists(), f"events: {config['events']} does not exist")
    used = {str(path): sha256(path) for path in (*known, *model_files)}
    settings = asdict(method)  # type: ignore[call-overload]
    identity = (
        keys | {key: config[key] for key in ("start", "end", "track")} | {"method": [type(method).__name__, settings]}
    )
    identity |= {"spans": given.spans, "mixing": None if mixing is None else mixing.tolist()}
    identity["used"] = [[path.stem, used[str(path)]] for path in (*known, *model_files)]
    export = exported_stem(config["export"], given)
    identity |= {"export": export} if export else {}
    reference = Path(config["reference"]).expanduser().absolute() if config["reference"] else None
    require(not reference or reference.is_dir(), f"reference: {config['reference']} is not a folder")
    resolved = config | {"method": {"name": config["method"]["name"], **settings}}
    return Job(
        method,
        given,
        output,
        resolved,
        identity,
        used,
        reference,
        start,
        end,
        config["track"],
        config["overwrite"],
        export,
    )


def tables_of(job: Job, folders: list[Path]) -> list[Path | None]:
    """Each result's table of pulses. An input that has none in the folder is searched as usual."""
    if job.config.get("events") is None:
        return [None] * len(folders)
    events, alone = Path(os.path.abspath(Path(job.config["events"]).expanduser())), len(folders) == 1
    require(alone or events.is_dir(), "events: with several inputs, give a folder that is nested as the results are")
    tables = [table_for(events, x.relative_to(job.output), alone=alone) for x in folders]
    wanted = events / folders[0].relative_to(job.output) / "events.csv"
    require(any(tables), f"events: the folder holds no table for any input, such as {wanted}")
    if lacking := tables.count(None):
        log.info("events: %d of %d inputs have no table, so their pulses are detected.", lacking, len(tables))
    return tables


def items_of(job: Job, inputs: list[Path]) -> list[Item]:
    """A result may not replace anything that the batch reads, under its own name or through a link."""
    folders = result_folders(inputs, job.output)
    references = {job.reference / x.relative_to(job.output) for x in (job.output, *folders) if job.reference}
    truths = [path for folder in references for path in folder.glob("*") if path.is_file()]
    held = {
        place: path
        for path in (*truths, *map(Path, job.used), *inputs)
        for parent in (path.parent.resolve(), path.resolve().parent)
        for place in (parent, *parent.parents)
    }
    return [
        Item(path, folder, k < MOST_SHOWN, held.get(folder.resolve()), table)
        for k, (path, folder, table) in enumerate(zip(inputs, folders, tables_of(job, folders), strict=True))
    ]


def conclude(outcomes: list[Outcome], output: Path, index: Path | None) -> None:
    """Print the closing table, and say where to look."""
    rows = shortened([Row.of(str(x.item.path), x.status, x.summary, x.message) for x in outcomes])
    first = outcomes[0]
    if len(outcomes) > 1 or first.summary:
        show_table(Row._fields[:-1], [row[:-1] for row in sorted(rows, key=lambda row: row.status != "failed")])
    if len(outcomes) > 1:
        log.info("Results: %s\nOpen %s to listen.", output, index)
    elif first.summary:
        if scores := first.summary["scores"]:
            stages = scores["snr_db_by_stage"]
            show_table(
                ["SNR, dB", *scores["stems"]],
                [[stage, *(f"{x:.1f}" for x in own.values())] for stage, own in stages.items()],
            )
        if exported := first.summary.get("export"):
            log.info("Exported: %s", first.item.folder / exported)
        log.info("Results: %s\nOpen %s to listen.", first.item.folder, first.item.folder / "report.html")


def check(config: dict[str, Any], optimising: bool) -> None:
    """Refuse a job of a sweep for its settings."""
    if config["input"] is None:
        check_scene(config)
    scored = config["input"] is None or config["reference"] or not optimising
    require(scored, "an optimising sweeper needs a score: give reference, a folder of true stems")
    plan(config, Path(config["output"]).expanduser())


def check_scene(config: dict[str, Any]) -> None:
    given = [key for key in ("known", "dictionaries", "mixing", "n_sources", "reference") if config[key] is not None]
    require(not given, f"input is missing: {', '.join(given)} cannot be used with the built-in example")
    demo.check_scene(config["scene"])


def work(run: Run) -> Verdict:
    config = run.config
    if config["cluster"] in (None, "local"):
        choose_device(config["device"])
    if config["input"] is None:
        check_scene(config)
        config = config | demo.write_scene(run.folder / "scene", config["scene"])
    root = Path(os.path.abspath(Path(config["output"]).expanduser()))
    output = root / run.name if run.name else root
    inputs = listed(paths(config["input"]), audio.holds_audio, "input", skip=root)
    require(inputs, "input is an empty list")
    job = plan(config, output)
    items = items_of(job, inputs)
    job = replace(job, index=expected_index(output, [item.folder for item in items], swept=bool(run.name)))
    places, outcomes = {item: k for k, item in enumerate(items)}, []
    batch = run_batch(job, items, config["device"], cluster=config["cluster"], n_workers=config["workers"])
    try:
        for outcome in tqdm(batch, total=len(items), unit="file", leave=False, disable=len(items) == 1 or None):
            outcomes.append(outcome)
            name = outcome.item.folder.relative_to(output).as_posix()
            run.board.replay(outcome.charts, f"/{name}" if len(items) > 1 else "")
    finally:
        batch.close()
        index = update_index(output, outcomes) if outcomes else None
    outcomes.sort(key=lambda outcome: places[outcome.item])
    conclude(outcomes, output, index)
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
    # A result that was kept counts with the time that it took to make.
    times = [x.summary["timing"]["total_s"] for x in outcomes if x.summary]
    return Verdict(figures | {"seconds": sum(times) if times else math.nan}, output, failure)


def task(config: DictConfig) -> float:
    return run_job(work, config)


def command() -> None:
    several = any(x.startswith("input=") and not os.path.isfile(x.removeprefix("input=")) for x in sys.argv)  # noqa: PTH113
    gc.freeze()  # or each worker's collector would touch, and so copy, all the memory that it shares
    with processes.template() if several else nullcontext():
        launch(task, "separate", Separate)


def main() -> None:
    command()
    end_process()
