"""Find and load what the keys name."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from sepkit.cli.arguments import paths
from sepkit.dictionaries.source_model import SourceModel
from sepkit.io import models
from sepkit.io.files import expand
from sepkit.io.matrix import read_matrix
from sepkit.pipeline.request import checked_mixing

log = logging.getLogger(__name__)


def listed(named: list[Path], wanted: Callable[[Path], bool], key: str, *, skip: Path | None = None) -> list[Path]:
    """The files to read. The others in a folder are counted aloud, and named in the run's log."""
    files, others = expand(named, wanted, key, skip=skip)
    if others:
        names = ", ".join(path.name for path in others[:3]) + ", …" * (len(others) > 3)
        log.info("%s: passed over %d file%s with no audio (%s).", key, len(others), "s" * (len(others) > 1), names)
        log.debug("Passed over:\n%s", "\n".join(map(str, others)))
    return files


def models_of(value: Any) -> tuple[dict[str, SourceModel], list[Path]]:
    """The models by their stems' names, and their files. A name that would be used twice is numbered."""
    files = [path for named in paths(value) for path in expand([named], models.is_model, "dictionaries").files]
    taken = ["residual", *(path.stem.casefold() for path in files)]
    names = [
        f"{path.stem}_{k}" if taken.count(path.stem.casefold()) > 1 else path.stem for k, path in enumerate(files, 1)
    ]
    return {name: models.load_model(path) for name, path in zip(names, files, strict=True)}, files


def mixing_of(value: Any, sources: list[str]) -> Tensor | None:
    if value is None:
        return None
    return checked_mixing(read_matrix(Path(value).expanduser(), sources) if isinstance(value, str) else value)
