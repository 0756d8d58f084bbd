"""The table of pulses that one result is made from."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sepkit.dsp.pulse_table import PulseTable
from sepkit.io.pulse_tables import parse_table, table_bytes
from sepkit.io.results import GIVEN


@dataclass(frozen=True)
class Corrections:
    """The file is read once, so that what is obeyed, hashed and kept is the same while its user goes on editing."""

    path: Path
    content: bytes
    table: PulseTable

    @classmethod
    def read(cls, path: Path) -> Corrections:
        content = table_bytes(path)
        return cls(path, content, parse_table(content, str(path)))

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    def keep_in(self, folder: Path) -> dict[str, Any]:
        """Put a copy in a result, and describe it for the summary."""
        copy = folder / f"{GIVEN}{'.txt' if self.path.suffix.lower() == '.txt' else '.csv'}"
        copy.write_bytes(self.content)
        return {"table": str(self.path), "copy": copy.name, "sha256": self.sha256, "rows": len(self.table)}

    def unused(self, start_s: float, stop_s: float, lasts_s: float) -> list[str]:
        """A warning about the rows outside the range that is separated, if there are any."""
        count = len(self.table) - len(self.table.within(start_s, stop_s, lasts_s))
        return [f"{count} of the table's {len(self.table)} rows lie outside start and end, and were not used"][:count]
