"""Choose how a file is exported."""

from collections.abc import Sequence
from pathlib import Path

from sepkit.io.audio.timeline import Gap
from sepkit.io.export.in_place import export_in_place
from sepkit.io.export.track import Track
lazy from sepkit.io.export.remuxing import remux


def export(
    source: Path, folder: Path, track: Track, number: int = 0, gaps: Sequence[Gap] = ()
) -> tuple[Path, list[str]]:
    """Write a file like `source` into a folder, with `track` in place of its audio track of this number.

    Args:
        gaps: Those that were found in reading that audio track.

    Returns:
        The file, which has the source's name unless its container had to change; and how it differs from the source.
    """
    folder.mkdir(exist_ok=True)
    target, warnings = folder / source.name, list[str]()
    if not export_in_place(source, target, track):
        target, warnings = remux(source, target, track, number, gaps)
    return target, [f"export: {warning}" for warning in warnings + track.warnings]
