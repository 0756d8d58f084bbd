"""A result's export: one of its stems, as the kind of file that went in."""

from collections.abc import Collection
from pathlib import Path

from sepkit.errors import require
from sepkit.io.audio import open_audio
from sepkit.io.audio.files import AudioFile
from sepkit.io.export import Track, export
from sepkit.io.results import EXPORT

BACKGROUND = "background"


def check_stem(stem: str, stems: Collection[str]) -> None:
    require(stem in stems, f"export: there is no stem named {stem}; give one of {', '.join(stems)}, as in export=NAME")


def export_stem(
    stem: str, folder: Path, source: Path, file: AudioFile, number: int, start: int
) -> tuple[str, list[str]]:
    """Export a stem that begins at this sample of the source's track. Returns its name in the result, and warnings.

    The export is as long as the source, since a picture cannot be cut at will without being encoded again.
    """
    check_stem(stem, sorted(path.stem for path in folder.glob("*.wav")))
    whole = file.recording
    with open_audio(folder / f"{stem}.wav") as own:
        track = Track(whole, own.recording, start, keeps_rest=stem == BACKGROUND)
        path, warnings = export(source, folder / EXPORT, track, number, file.gaps)
    if track.stem.length < whole.length:
        rest = "is the input's, not cleaned" if track.keeps_rest else "is silent"
        warnings.append(f"export: it is as long as the input, and outside start and end its audio {rest}")
    if track.stem.n_channels < whole.n_channels:
        warnings.append(f"export: {stem} has one channel, which went to all; images=true keeps its place among them")
    return f"{EXPORT}/{path.name}", warnings
