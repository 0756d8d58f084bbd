"""Find the files that a user names, hash them, and write a file whole or not at all."""

import hashlib
import os
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from sepkit.errors import InputError, require

RESULT_MARK = ".sepkit"
"""A file by this name marks a folder as sepkit's own output, which is never read back as input."""


def expand(paths: Iterable[Path], suffixes: Collection[str], key: str, *, skip: Path | None = None) -> list[Path]:
    """Absolute paths, without repeats. A folder stands for its files with these suffixes, in name order.

    Hidden files, results and the folder `skip` are passed over.
    """
    found: list[Path] = []
    for named in paths:
        path = Path(os.path.abspath(named.expanduser()))
        require(path.exists(), f"{key}: {named} does not exist")
        inside = list(_walk(path, suffixes, skip)) if path.is_dir() else [path]
        require(inside, f"{key}: the folder {named} holds no files of a kind that sepkit reads")
        found += inside
    return list(dict.fromkeys(found))


def _walk(folder: Path, suffixes: Collection[str], skip: Path | None) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if not path.is_dir():
            yield from [path] if path.suffix.lower() in suffixes else []
        elif not (
            (path / RESULT_MARK).exists()
            or path.resolve() in (skip and skip.resolve(), *folder.resolve().parents, folder.resolve())
        ):
            yield from _walk(path, suffixes, skip)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync(path: Path) -> None:
    """Wait until a file's bytes are on the disk."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """A temporary path beside `path`, which takes its place if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield temporary
        sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def about(path: Path) -> Iterator[None]:
    """Name the file in any error from the block that is the user's to mend."""
    try:
        yield
    except (InputError, OSError) as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
        raise InputError(cause if cause.startswith(str(path)) else f"{path}: {cause}") from None
