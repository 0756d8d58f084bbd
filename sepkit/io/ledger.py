"""The tables in an output folder, which the user may share. A hidden ledger records which of them are sepkit's."""

import itertools
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sepkit.io.files import sha256, whole_file
from sepkit.io.results import locked

NAME = ".sepkit-tables.json"


@dataclass(frozen=True)
class Ledger:
    """`entries` holds under "sha256" the hashes that each table has had lately, and whatever else a caller keeps."""

    folder: Path
    entries: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> Ledger:
        path = folder / NAME
        return cls(folder, json.loads(path.read_text("utf-8")) if path.exists() else {"sha256": {}})

    def save(self) -> None:
        with whole_file(self.folder / NAME) as temporary:
            temporary.write_text(json.dumps(self.entries), "utf-8")

    def _owns(self, path: Path) -> bool:
        return path.is_file() and not path.is_symlink() and sha256(path) in self.entries["sha256"].get(path.name, ())

    def place(self, name: str) -> Path:
        """A table goes under its name; if another file has that, under the first free one of name-2, name-3…"""
        wish = self.folder / name
        others = (wish.with_stem(f"{wish.stem}-{k}") for k in itertools.count(2))
        return next(x for x in itertools.chain([wish], others) if not os.path.lexists(x) or self._owns(x))

    def write(self, name: str, fill: Callable[[Path], None]) -> Path:
        wish, path = self.folder / name, self.place(name)
        with whole_file(path) as temporary:
            fill(temporary)
            # Both hashes stand, since the run may be killed before the new table takes the old one's place.
            self.entries["sha256"][path.name] = [sha256(x) for x in (temporary, path) if x.exists()]
            self.save()
        for stale in self.folder.glob(f"{wish.stem}-*{wish.suffix}"):
            if stale != path and self._owns(stale):
                stale.unlink()
        return path


@contextmanager
def ledger_of(folder: Path) -> Iterator[Ledger]:
    """The ledger, and the only right to write the folder's tables."""
    with locked(folder / NAME):
        yield Ledger.read(folder)
