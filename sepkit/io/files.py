"""Find the files that a user names, hash them, and write a file whole or not at all."""

import hashlib
import os
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from sepkit.errors import InputError, require

RESULT_MARK = ".sepkit"
"""A file by this name marks a folder as sepkit's own output, which is never read back as input."""


class Listing(NamedTuple):
    """Absolute paths without repeats: the files to read, and those in a named folder that are of another kind."""

    files: list[Path]
    passed_over: list[Path]


def expand(paths: Iterable[Path], wanted: Callable[[Path], bool], key: str, *, skip: Path | None = None) -> Listing:
    """A folder stands for its `wanted` files, in name order. Hidden files, results and `skip` are not looked at."""
    found: dict[Path, bool] = {}
    for named in paths:
        path = Path(os.path.abspath(named.expanduser()))
        require(path.exists(), f"{key}: {named} does not exist")
        if path.is_dir():
            seen = {*path.resolve().parents, *([skip.resolve()] if skip else [])}
            inside = {x: found.get(x) or (x.is_file() and wanted(x)) for x in _walk(path, seen)}
            require(any(inside.values()), f"{key}: the folder {named} holds no files of a kind that sepkit reads")
            found |= inside
        else:
            require(path.is_file(), f"{key}: {named} is not a regular file; save what it gives to one")
            found[path] = True
    return Listing([x for x, read in found.items() if read], [x for x, read in found.items() if not read])


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Each folder is entered once, however many links lead to it."""
    seen.add(folder.resolve())
    for path in sorted(x for x in folder.iterdir() if not x.name.startswith(".")):
        if not path.is_dir():
            yield path
        elif not (path / RESULT_MARK).exists() and path.resolve() not in seen:
            yield from _walk(path, seen)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class HashedFile:
    """A new file that is written from start to end. `digest` is its SHA-256 so far."""

    def __init__(self, path: Path) -> None:
        self._file, self.digest = path.open("wb"), hashlib.sha256()

    def write(self, *parts: bytes | bytearray | memoryview) -> None:
        for part in parts:
            self.digest.update(part)
            self._file.write(part)
        if hasattr(os, "posix_fadvise"):
            # The disk starts now, and not at the final sync; and a long file does not fill the cache.
            with suppress(OSError):
                os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        self._file.close()


def in_background[Value](work: Callable[[], Value]) -> Future[Value]:
    """Begin on a thread that, unlike a pool's, does not hold up an interrupted process."""
    future = Future[Value]()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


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
