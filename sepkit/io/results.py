"""Result folders: where each goes, and how it comes to appear whole or not at all."""

import hashlib
import json
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from sepkit.errors import InputError, require
from sepkit.io.files import RESULT_MARK, sync

FORMAT_VERSION = 1
SUMMARY = "summary.json"
BATCH_FILES = ("index.html", "results.csv", "sweep.csv")


def result_folders(inputs: list[Path], output: Path) -> list[Path]:
    """Each input's path below their common parent, without its suffix unless two folders would then clash."""
    parent = Path(os.path.commonpath([path.parent for path in inputs]))
    full = [path.relative_to(parent) for path in inputs]
    short = [path.with_suffix("") for path in full]
    # Some file systems take names that differ only in case for the same.
    taken = Counter(
        str(x).casefold()
        for x in (*short, *{p for x in full for p in x.parents}, *(x for x in full if x.suffix), *BATCH_FILES)
    )
    return [
        output / (brief if taken[str(brief).casefold()] == 1 else whole)
        for brief, whole in zip(short, full, strict=True)
    ]


def stored_summary(folder: Path) -> dict[str, Any] | None:
    """The summary of the result in this folder, if there is one."""
    try:
        summary = json.loads((folder / SUMMARY).read_text("utf-8"))
    except (OSError, ValueError):
        return None
    return summary if isinstance(summary, dict) and "fingerprint" in summary else None


def _beside(folder: Path, role: str) -> Path:
    return folder.with_name(f".sepkit-{hashlib.sha256(os.fsencode(folder.name)).hexdigest()[:16]}.{role}")


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold the only right to make this result, and clear up after any run that was killed making it."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(lock := _beside(folder, "lock")):
        if _beside(folder, "old").exists() and not folder.exists():
            _beside(folder, "old").rename(folder)
        for role in ("old", "partial"):
            shutil.rmtree(_beside(folder, role), ignore_errors=True)
        try:
            yield
        finally:
            # A waiter notices that its lock file is gone, and makes a new one.
            if os.name == "posix":
                lock.unlink(missing_ok=True)


def reusable(folder: Path, fingerprint: str, *, overwrite: bool) -> dict[str, Any] | None:
    """The stored summary if this very result is there already. Raises if something else is in the way."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return None
    summary = stored_summary(folder)
    if summary is None:
        raise InputError(f"{folder} is in the way and is not a result of sepkit's; choose another output")
    if not overwrite:
        require(
            summary["fingerprint"] == fingerprint,
            f"{folder} holds a result from other contents or settings; give overwrite=true to replace it",
        )
        require(
            all((folder / name).exists() for name in summary["files"]),
            f"{folder} has lost some files; give overwrite=true to make it again",
        )
        return summary
    own = {*summary["files"], SUMMARY, "Thumbs.db", "desktop.ini"}
    added = [path.name for path in folder.iterdir() if path.name not in own and not path.name.startswith(".")]
    require(not added, f"{folder} also holds {', '.join(added)}, which overwriting would delete; move that out first")
    return None


@contextmanager
def whole_folder(folder: Path) -> Iterator[Path]:
    """A hidden folder to fill, which replaces `folder` if the block succeeds. The folder must be `claimed`."""
    partial, old = _beside(folder, "partial"), _beside(folder, "old")
    try:
        partial.mkdir()
        (partial / RESULT_MARK).touch()
        yield partial
        for path in partial.iterdir():
            sync(path)
        if folder.exists():
            folder.rename(old)
        partial.rename(folder)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
