"""What both commands do around their own work: start Hydra, and report mistakes plainly."""

import atexit
import gc
import hashlib
import json
import logging
import math
import os
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sepkit.cli.arguments import for_hydra, restored
from sepkit.cli.config import PATH_KEYS, WORD_OR_NUMBER_KEYS
from sepkit.errors import InputError
from sepkit.io.files import RESULT_MARK
from sepkit.pipeline import machine
from sepkit.reporting.board import Board
from sepkit.reporting.hparams import write_row

log = logging.getLogger("sepkit")
_PACKAGE = Path(__file__).resolve().parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
SCORE = "score.json"
INCIDENTAL = ("output", "overwrite", "workers", "cluster")
"""Keys that do not change what a job gives."""
LONGEST_RUN_NAME = 120
"""Bytes. With the event file's own name it must fit in a path on Windows."""
failures: list[str] = []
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
    lines = [["" if cell is None else str(cell) for cell in row] for row in (header, *rows[:most])]
    widths = [max(len(line[k]) for line in lines) for k in range(len(header))]
    for line in lines:
        log.info("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
    if len(rows) > most:
        log.info("… and %d more", len(rows) - most)


def _job_name(overrides: Sequence[str]) -> str:
    """Readable, and the same whenever the same job is run again."""
    own = [x for x in overrides if x.partition("=")[0] not in INCIDENTAL]
    words = ",".join(x for x in own if x.lstrip("+").partition("=")[0] not in PATH_KEYS)
    return (
        f"{re.sub(r'[^A-Za-z0-9_.,=-]', '_', words)[-80:]}-{hashlib.sha256(repr(own).encode()).hexdigest()[:6]}".lstrip(
            "-."
        )
    )


def _run_name(overrides: Sequence[str], config: dict[str, Any]) -> str:
    """TensorBoard names a run by its folder. Paths come last and by their names alone, since they are long."""
    settings, files = [], []
    for override in overrides:
        if (key := override.lstrip("+").partition("=")[0]) in PATH_KEYS and key not in INCIDENTAL:
            named = config[key] if isinstance(config.get(key), list) else [config.get(key)]
            files.append(f"{key}={'+'.join(Path(str(x)).name for x in named)}")
        elif key not in INCIDENTAL:
            settings.append(override.lstrip("+"))
    name = re.sub(r"[^\w.,=+ -]", "_", ",".join(settings + files))
    return name.encode()[:LONGEST_RUN_NAME].decode(errors="ignore").rstrip(". ") or "defaults"


def run_job(work: Callable[[Run], Verdict], config: DictConfig) -> float:
    """Do one job, record it for the sweep, and return its score."""
    hydra_config = HydraConfig.get()
    folder, sweeping = Path(hydra_config.runtime.output_dir), hydra_config.mode == RunMode.MULTIRUN
    (folder / RESULT_MARK).touch()
    plain = restored(OmegaConf.to_container(config, resolve=True))
    with closing(Board(folder / _run_name(hydra_config.overrides.task, flattened(plain)))) as board:
        try:
            verdict = work(Run(plain, folder, _job_name(hydra_config.overrides.task) if sweeping else None, board))
        except (InputError, OSError) as error:
            verdict = Verdict({}, failure=str(error))
        except Exception as error:
            if not sweeping:
                raise
            log.debug("The job failed", exc_info=error)
            verdict = Verdict({}, failure=f"failed unexpectedly ({type(error).__name__}: {error})")
        write_row(board, flattened(plain), verdict.figures, failed=bool(verdict.failure), texts=WORD_OR_NUMBER_KEYS)
    if sweeping:
        record = {
            "config": flattened(plain),
            "figures": verdict.figures,
            "output": str(verdict.output or ""),
            "failure": verdict.failure,
        }
        (folder / SCORE).write_text(json.dumps(record), "utf-8")
    elif verdict.failure:
        failures.append(verdict.failure)
    # An optimiser refuses NaN, and must not take the mean over a batch's surviving files for a good score.
    worst = -math.inf if hydra_config.callbacks["sweep"].highest_first else math.inf
    return worst if verdict.failure or math.isnan(score := next(iter(verdict.figures.values()), math.nan)) else score


def _place_logs(sweeping: bool) -> None:
    """Hydra's folders go in the working folder, or in a temporary one if that cannot be written."""
    wanted = Path("multirun" if sweeping else "outputs")
    folder = wanted if wanted.exists() else Path()
    if "SEPKIT_LOGS" not in os.environ and not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        os.environ["SEPKIT_LOGS"] = tempfile.mkdtemp(prefix="sepkit-")
        sys.stderr.write(f"{wanted}/ cannot be written here, so the log goes to {os.environ['SEPKIT_LOGS']}\n")


def launch(task: Callable[[DictConfig], float], name: str, keys: Any) -> None:
    """Run a Hydra task on this process's command line, and exit with one plain message if the user erred."""
    os.environ["HYDRA_FULL_ERROR"] = "1"  # which makes Hydra raise, where it would print a traceback
    logging.raiseExceptions = False  # or each line after a pipe has closed, as `| head` does, prints a traceback
    gc.freeze()  # searching the loaded modules for garbage, again at exit, takes a third of a second
    machine.tune_process(machine.cores())
    try:
        with plain_errors():
            sys.argv[1:] = for_hydra(sys.argv[1:], [x.name for x in fields(keys)])
            _place_logs(any(x in ("-m", "--multirun") or x.startswith("experiment=") for x in sys.argv))
            hydra.main(str(CONF), name, "1.3")(task)()
            if failures:
                raise InputError(failures.pop())
    except KeyboardInterrupt:
        sys.stderr.write("Interrupted. The same command carries on from here.\n")
        sys.exit(130)


def end_process() -> None:
    """Exit after a success, without the sixth of a second that torch takes to unregister its operators."""
    if all(thread.daemon or thread is threading.current_thread() for thread in threading.enumerate()):
        atexit._run_exitfuncs()
        with suppress(OSError, AttributeError):  # the usual exit reports a stream that is closed or absent
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)


@contextmanager
def plain_errors(prefix: str = "") -> Iterator[None]:
    """Exit with one line for a mistake of the user's."""
    try:
        yield
    except (InputError, OSError) as error:
        sys.exit(f"error: {prefix}{error}")
    except (HydraException, OmegaConfBaseException) as error:
        cause = str(error.__cause__ or "").partition("\n")[0]
        sys.exit(f"error: {prefix}{str(error).splitlines()[0].rstrip('.')}{cause and f': {cause}'}")
