"""What both commands do around their own work: start Hydra, report mistakes plainly, and rank a sweep."""

import gc
import hashlib
import json
import logging
import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sepkit.cli.arguments import for_hydra, restored
from sepkit.cli.config import PATH_KEYS
from sepkit.errors import InputError
from sepkit.io.files import RESULT_MARK, whole_file
from sepkit.io.tables import write_table
from sepkit.reporting.board import Board

log = logging.getLogger("sepkit")
_PACKAGE = Path(__file__).resolve().parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
SCORE = "score.json"
_failures: list[str] = []
"""Kept until Hydra returns: raised inside a job, they would stop a sweep and gain a preamble."""


@dataclass(frozen=True)
class Run:
    """One job: its resolved keys, Hydra's folder for it, and in a sweep the name of its own output folder."""

    config: dict[str, Any]
    folder: Path
    name: str | None
    board: Board


@dataclass(frozen=True)
class Verdict:
    """A job's figures, of which the first is its score; where its results are; and what failed, if anything."""

    figures: dict[str, float]
    output: Path | None = None
    failure: str = ""


def flattened(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def show_table(header: Sequence[str], rows: Sequence[Sequence[object]], most: int = 40) -> None:
    lines = [[str(cell) for cell in row] for row in (header, *rows[:most])]
    widths = [max(len(line[k]) for line in lines) for k in range(len(header))]
    for line in lines:
        log.info("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
    if len(rows) > most:
        log.info("… and %d more", len(rows) - most)


def _job_name(overrides: Sequence[str]) -> str:
    """Readable, and the same whenever the same job is run again."""
    own = [x for x in overrides if x.partition("=")[0] not in ("output", "overwrite", "workers", "cluster")]
    words = ",".join(x for x in own if x.lstrip("+").partition("=")[0] not in PATH_KEYS)
    return (
        f"{re.sub(r'[^A-Za-z0-9_.,=-]', '_', words)[-80:]}-{hashlib.sha256(repr(own).encode()).hexdigest()[:6]}".lstrip(
            "-."
        )
    )


def run_job(work: Callable[[Run], Verdict], config: DictConfig) -> float:
    """Do one job, record it for the sweep, and return its score."""
    hydra_config = HydraConfig.get()
    folder, sweeping = Path(hydra_config.runtime.output_dir), hydra_config.mode == RunMode.MULTIRUN
    (folder / RESULT_MARK).touch()
    plain = restored(OmegaConf.to_container(config, resolve=True))
    with closing(Board(folder)) as board:
        try:
            verdict = work(Run(plain, folder, _job_name(hydra_config.overrides.task) if sweeping else None, board))
        except (InputError, OSError) as error:
            verdict = Verdict({}, failure=str(error))
        board.settings(flattened(plain), {name: x for name, x in verdict.figures.items() if math.isfinite(x)})
    if sweeping:
        record = {
            "config": flattened(plain),
            "figures": verdict.figures,
            "output": str(verdict.output or ""),
            "failure": verdict.failure,
        }
        (folder / SCORE).write_text(json.dumps(record), "utf-8")
    elif verdict.failure:
        _failures.append(verdict.failure)
    return next(iter(verdict.figures.values()), math.nan)


def _varies(key: str, configs: list[dict[str, Any]]) -> bool:
    """Whether a key was swept. That two methods have different defaults does not count."""
    own = key.startswith("method.") and key != "method.name"
    seen = {(config["method.name"] if own else "", repr(config[key])) for config in configs if key in config}
    return len(seen) > len({method for method, _ in seen})


class Ranking(Callback):
    """Ends a sweep with one table of its jobs, best first."""

    def __init__(self, highest_first: bool) -> None:
        self.sign = -1 if highest_first else 1

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        folder = Path(config.hydra.sweep.dir)
        jobs = [json.loads(path.read_text("utf-8")) for path in sorted(folder.glob(f"*/{SCORE}"))]
        scores = [next(iter(job["figures"].values()), math.nan) for job in jobs]
        jobs = [
            jobs[k]
            for k in sorted(
                range(len(jobs)), key=lambda k: math.inf if math.isnan(scores[k]) else self.sign * scores[k]
            )
        ]
        keys = dict.fromkeys(key for job in jobs for key in job["config"])
        swept = [key for key in keys if _varies(key, [job["config"] for job in jobs])]
        figures = list(dict.fromkeys(name for job in jobs for name in job["figures"]))
        rows = [
            [
                rank,
                *(job["config"].get(key, "") for key in swept),
                *(round(job["figures"].get(x, math.nan), 4) for x in figures),
                job["output"],
                job["failure"],
            ]
            for rank, job in enumerate(jobs, 1)
        ]
        header = ["rank", *swept, *figures, "output", "failure"]
        outputs = {Path(job["output"]).parent for job in jobs if job["output"]}
        for place in (folder, *outputs):
            with whole_file(place / "sweep.csv") as temporary:
                write_table(temporary, header, rows)
        show_table(header, rows)
        log.info("Table: %s\nTensorBoard: tensorboard --logdir %s", min(outputs, default=folder) / "sweep.csv", folder)
        if failed := [job["failure"] for job in jobs if job["failure"]]:
            _failures.append(f"{len(failed)} of the sweep's {len(jobs)} jobs failed, the first with: {failed[0]}")


def launch(task: Callable[[DictConfig], float], name: str, keys: Any) -> None:
    """Run a Hydra task on this process's command line, and exit with one plain message if the user erred."""
    os.environ["HYDRA_FULL_ERROR"] = "1"  # which makes Hydra raise, where it would print a traceback
    gc.freeze()  # searching the loaded modules for garbage, again at exit, takes a third of a second
    try:
        sys.argv[1:] = for_hydra(sys.argv[1:], [x.name for x in fields(keys)])
        hydra.main(str(CONF), name, "1.3")(task)()
        if _failures:
            raise InputError(_failures.pop())
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except (HydraException, OmegaConfBaseException) as error:
        cause = str(error.__cause__ or "").partition("\n")[0]
        sys.exit(f"error: {str(error).splitlines()[0].rstrip('.')}{cause and f': {cause}'}")
    except KeyboardInterrupt:
        sys.stderr.write("Interrupted. The same command carries on from here.\n")
        sys.exit(130)
