"""Result folders: where each goes, whether it is current, and how it is replaced with nothing of the user's lost."""

import hashlib
import itertools
import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from sepkit import __version__
from sepkit.errors import InputError, require
from sepkit.io.files import RESULT_MARK, sha256, sync

FORMAT_VERSION = 2
SUMMARY = "summary.json"
EXPORT, REPORT_FILES = SUBFOLDERS = "export", "report_files"
CHARTS = ".charts"
"""What TensorBoard shows of a result, for later runs that keep it. A result is whole without it."""
GIVEN = "given-events"
"""The stem of a result's copy of the table that it was made from."""
SUMMARY_KEYS = {"fingerprint", "input", "files", "versions", "audio", "pulses", "scores", "timing", "warnings"}
TOLERATED = re.compile(r"\.|(Thumbs\.db|desktop\.ini|earlier-\d+)$")
"""Names in a result that do not stop its replacement, and are carried over."""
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
    """The summary of the result in this folder, if there is one. Version 1 is given the keys that it lacks."""
    try:
        summary = json.loads((folder / SUMMARY).read_text("utf-8"))
    except OSError, ValueError:
        return None
    if not (isinstance(summary, dict) and summary.keys() >= SUMMARY_KEYS):
        return None
    trusted = summary.get("checksum") == _checksum(summary)
    return {"gaps": []} | summary | {"written": summary["written"] if trusted else {}}


def names_in(folder: Path) -> list[str]:
    """What a result holds, with the files of its own subfolders in place of those."""
    opened = [name for name in SUBFOLDERS if (folder / name).is_dir() and not (folder / name).is_symlink()]
    names = sorted(path.name for path in folder.iterdir() if path.name not in opened)
    return names + sorted(f"{name}/{path.name}" for name in opened for path in (folder / name).iterdir())


def _checksum(summary: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(summary | {"checksum": ""}, sort_keys=True).encode()).hexdigest()


def write_summary(folder: Path, summary: dict[str, Any], hashes: Mapping[str, str]) -> dict[str, Any]:
    """Write the summary last, with what is needed to tell later whether any file, itself included, has changed.

    The files in `hashes` are not read again.
    """
    names = [*summary["files"], *[CHARTS] * (folder / CHARTS).exists()]
    written = {x: {"bytes": (folder / x).stat().st_size, "sha256": hashes.get(x) or sha256(folder / x)} for x in names}
    summary = json.loads(json.dumps(summary | {"written": written}))
    summary["checksum"] = _checksum(summary)
    (folder / SUMMARY).write_text(json.dumps(summary, indent=2), "utf-8")
    return summary


def _unchanged(folder: Path, name: str, summary: dict[str, Any], *, thorough: bool = True) -> bool:
    """Whether this file of a result is provably as sepkit wrote it."""
    if name == SUMMARY:
        return bool(summary["written"])
    path, record = folder / name, summary["written"].get(name)
    fits = record and path.is_file() and path.stat().st_size == record["bytes"]
    return bool(fits and (not thorough or sha256(path) == record["sha256"]))


def stored_charts(folder: Path, summary: dict[str, Any]) -> bytes:
    """Nothing, if the result has none or they are damaged."""
    return (folder / CHARTS).read_bytes() if _unchanged(folder, CHARTS, summary) else b""


def fault(folder: Path, summary: dict[str, Any], *, thorough: bool = True) -> str:
    """Why a stored result cannot stand as current, or nothing. Edited tables are no fault."""
    if (version := summary["versions"]["sepkit"]) != __version__:
        return f"was made by sepkit {version}, and this is {__version__}"
    if lost := [name for name in summary["files"] if not (folder / name).exists()]:
        return f"has lost {', '.join(lost[:8])}{', …' * (len(lost) > 8)}"
    vital = [SUMMARY, *(name for name in summary["files"] if name.endswith(".wav") or name.startswith(f"{EXPORT}/"))]
    changed = next((name for name in vital if not _unchanged(folder, name, summary, thorough=thorough)), None)
    return f"has a changed or cut-off {changed}" if changed else ""


def _beside(folder: Path, role: str) -> Path:
    return folder.with_name(f".sepkit-{hashlib.sha256(os.fsencode(folder.name)).hexdigest()[:16]}.{role}")


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold the only right to write this file or folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(lock := _beside(path, "lock")):
        try:
            yield
        finally:
            # A waiter notices that its lock file is gone, and makes a new one.
            if os.name == "posix":
                lock.unlink(missing_ok=True)


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold the only right to make this result, and clear up after any run that was killed making it."""
    with locked(folder := folder.resolve()):
        if (old := _beside(folder, "old")).exists():
            _clear(old, folder) if folder.exists() else old.rename(folder)
        shutil.rmtree(_beside(folder, "partial"), ignore_errors=True)
        yield


def reusable(folder: Path, fingerprint: str, *, overwrite: bool, table: Path | None = None) -> dict[str, Any] | None:
    """The stored summary if this very result is there already. Raises if something else is in the way.

    The `table` of pulses that the new result is made from is not: it is carried over.
    """
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return None
    summary = stored_summary(folder)
    if summary is None:
        raise InputError(f"{folder} is in the way and is not a result of sepkit's; choose another output")
    if not overwrite:
        other = "holds a result from other contents or settings" * (summary["fingerprint"] != fingerprint)
        cause = fault(folder, summary, thorough=not other) or other
        require(not cause, f"{folder} {cause}; give overwrite=true to make it again")
        return summary
    own = {*summary["files"], SUMMARY, *([table.name] if table and table.parent.resolve() == folder.resolve() else [])}
    added = [name for name in names_in(folder) if name not in own and not TOLERATED.match(name.rpartition("/")[2])]
    require(not added, f"{folder} also holds {', '.join(added)}, which is not sepkit's; move that out first")
    return None


@contextmanager
def whole_folder(folder: Path) -> Iterator[Path]:
    """A hidden folder to fill, which replaces `folder` if the block succeeds. The folder must be `claimed`."""
    folder = folder.resolve()
    partial, old = _beside(folder, "partial"), _beside(folder, "old")
    try:
        partial.mkdir()
        (partial / RESULT_MARK).touch()
        yield partial
        for name in names_in(partial):
            sync(partial / name)
        if folder.exists():
            folder.rename(old)
        partial.rename(folder)
        if old.exists():
            _clear(old, folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _clear(old: Path, folder: Path) -> None:
    """Empty a replaced result into its successor. Only what is provably sepkit's own is deleted."""
    summary = stored_summary(old) or {"files": [], "written": {}}
    there = {path.name for path in (*old.iterdir(), *folder.iterdir())}
    earlier = folder / next(name for k in itertools.count(1) if (name := f"earlier-{k}") not in there)
    # The summary goes last, so that a run which is killed here can be finished.
    for name in sorted(names_in(old), key=lambda name: name == SUMMARY):
        path, successor = old / name, folder / name
        # The copy of a table of corrections may by now be the only one.
        precious = name.startswith(f"{GIVEN}.") and not (successor.is_file() and sha256(successor) == sha256(path))
        if (_unchanged(old, name, summary) and not precious) or (name == RESULT_MARK and not path.stat().st_size):
            path.unlink()
        else:
            place = earlier / name if name in summary["files"] or os.path.lexists(successor) else successor
            place.parent.mkdir(parents=True, exist_ok=True)
            path.rename(place)
    for emptied in filter(Path.exists, (old / name for name in SUBFOLDERS)):
        emptied.rmdir()
    old.rmdir()


def set_aside(folder: Path) -> set[Path]:
    """The folders in a result that hold changed files of its predecessors."""
    return set(folder.glob("earlier-*/"))
