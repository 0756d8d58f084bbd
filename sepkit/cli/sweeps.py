"""Around a sweep: check its jobs first, tell an optimiser which way is up, and rank the jobs in a table."""

import itertools
import json
import math
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.experimental.callback import Callback
from hydra.utils import get_method
from omegaconf import DictConfig, OmegaConf, read_write

from sepkit.batch.index import index_sweep
from sepkit.cli.arguments import restored
from sepkit.cli.config import WORD_OR_NUMBER_KEYS
from sepkit.cli.launch import SCORE, failures, log, plain_errors, show_table
from sepkit.io.ledger import ledger_of
from sepkit.io.tables import write_table
from sepkit.reporting.board import Board
from sepkit.reporting.hparams import write_columns


def _values(override: Override, *, optimising: bool) -> list[str]:
    """What an override may set. Of an optimiser's range, only the ends."""
    if not override.is_sweep_override():
        return [override.get_value_element_as_str()]
    sweep: Any = override.value()
    if override.is_interval_sweep():
        inset = 0 if isinstance(sweep.start + sweep.end, int) else 1e-9 * (sweep.end - sweep.start)
        return [str(sweep.start + inset), str(sweep.end - inset)]
    values = list(override.sweep_string_iterator())
    return [values[0], values[-1]] if optimising and override.is_range_sweep() and values else values


def _jobs(config: DictConfig, *, optimising: bool) -> Iterator[tuple[str, ...]]:
    preset = [f"{key}={x}" for key, x in (config.hydra.sweeper.get("params") or {}).items()]
    overrides = OverridesParser.create().parse_overrides([*preset, *config.hydra.overrides.task])
    choices = {x.get_key_element(): _values(x, optimising=optimising) for x in overrides}
    return itertools.product(*([f"{key}={x}" for x in values] for key, values in choices.items()))


def _varies(key: str, configs: list[dict[str, Any]]) -> bool:
    """Whether a key was swept. That two methods have different defaults does not count."""
    own = key.startswith("method.") and key != "method.name"
    seen = {(config["method.name"] if own else "", repr(config[key])) for config in configs if key in config}
    return len(seen) > len({method for method, _ in seen})


class Sweep(Callback):
    """`check` names a function that raises for a job's keys, given whether the sweeper optimises."""

    def __init__(self, highest_first: bool, check: str) -> None:
        self.highest_first, self.check = highest_first, check

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        sweeper, loader = config.hydra.sweeper, GlobalHydra.instance().config_loader()
        optimising = "direction" in sweeper
        if optimising and not any("sweeper.direction=" in x for x in config.hydra.overrides.hydra):
            with read_write(sweeper):
                sweeper.direction = "maximize" if self.highest_first else "minimize"
        # Hydra turns a callback's errors into warnings, but lets it exit.
        with plain_errors("no job was run: "):
            for overrides in _jobs(config, optimising=optimising):
                job = loader.load_sweep_config(config, list(overrides))
                keys = OmegaConf.masked_copy(job, [str(key) for key in job if key != "hydra"])
                get_method(self.check)(restored(OmegaConf.to_container(keys, resolve=True)), optimising)

    def _badness(self, job: dict[str, Any]) -> float:
        score = next(iter(job["figures"].values()), math.nan)
        return math.inf if job["failure"] or math.isnan(score) else -score if self.highest_first else score

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        folder = Path(config.hydra.sweep.dir)
        jobs = sorted((json.loads(x.read_text("utf-8")) for x in sorted(folder.glob(f"*/{SCORE}"))), key=self._badness)
        if failed := [job["failure"] for job in jobs if job["failure"]]:
            failures.append(f"{len(failed)} of the sweep's {len(jobs)} jobs failed, the first with: {failed[0]}")
        keys = dict.fromkeys(key for job in jobs for key in job["config"])
        swept = [key for key in keys if _varies(key, [job["config"] for job in jobs])]
        figures = list(dict.fromkeys(name for job in jobs for name in job["figures"]))
        with closing(Board(folder)) as board:
            write_columns(board, [job["config"] for job in jobs], swept, figures, WORD_OR_NUMBER_KEYS)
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
        for place in (folder, *sorted({Path(job["output"]).parent for job in jobs if job["output"]})):
            with ledger_of(place) as ledger:
                table = ledger.write("sweep.csv", lambda path: write_table(path, header, rows))
            if place != folder and config.hydra.job.name == "separate":
                log.info("Open %s to listen.", index_sweep(place, header, rows))
        show_table(header, rows)
        log.info("Table: %s\nTensorBoard: tensorboard --logdir %s", table, folder)
