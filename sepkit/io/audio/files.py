"""Tell which files hold audio, and open one as a `Recording`."""

import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from sepkit.dsp.recording import Recording
from sepkit.errors import InputError, require
from sepkit.io.audio import plain
from sepkit.io.audio.chunks import find_samples
from sepkit.io.audio.parts import wav_follows
from sepkit.io.audio.timeline import Gap, describe
lazy from sepkit.io.audio.decoding import decode, has_audio_stream

SUFFIXES = {
    f".{suffix}"
    for kind in (
        "wav wave bwf rf64 w64 aif aiff aifc au snd caf voc sph nist sf",
        "flac wv ape tta tak shn dsf dff thd mlp",
        "mp3 mp2 mpa mpc ogg oga opus spx m4a m4b aac wma mka weba ac3 eac3 ec3 dts ra oma",
        "amr awb 3ga gsm g722 dss qcp",
        "mp4 m4v mov mkv webm avi wmv asf 3gp 3g2 ts mts m2ts m2t mpg mpeg vob flv f4v mxf ogv rm rmvb dv wtv",
    )
    for suffix in kind.split()
}
"""Names that promise audio. How a file is read depends on its content."""
NOT_AUDIO = (
    rb"PK\x03\x04|\x1f\x8b|7z\xbc\xaf|Rar!|.{257}ustar|%PDF|\xd0\xcf\x11\xe0|SQLite|\x7fELF"
    rb"|\x89PNG|\xff\xd8\xff|GIF8|II\*\x00|MM\x00\*|\x93NUMPY|.{4}\x00{4}\{|\xff\xfe[\t-~]\x00"
    rb"|(?!#!AMR)[^\x00-\x08\x0e-\x1a]*\Z"
)
"""Archives, documents, images, arrays and text. FFmpeg would be slow to refuse them, or find audio stored inside."""


@dataclass(frozen=True)
class AudioFile:
    """An open file: all of one track, what was odd about it, and every stretch that was lost or filled."""

    recording: Recording
    warnings: list[str]
    gaps: list[Gap]


def holds_audio(path: Path) -> bool:
    """Whether a file in a folder is an input: its name promises audio, or its content has some."""
    if path.suffix.lower() in SUFFIXES:
        return True
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            head = file.read(4096)
            if re.match(NOT_AUDIO, head, re.DOTALL):
                return False
            if re.match(rb"(RIFF|RIFX|RF64|BW64).{4}WAVE|FORM.{4}AIF[FC]|riff.{20}wave", head, re.DOTALL):
                return True
            return has_audio_stream(file, path.stat().st_size)
    except OSError:
        return False


@contextmanager
def open_audio(path: Path, device: torch.device | str = "cpu", track: int = 0) -> Iterator[AudioFile]:
    """Open one track of a file, whatever its name.

    Plain samples are read where they lie. Compressed audio cannot be sought to the sample, so it is first decoded to
    a temporary file.
    """
    require(path.is_file(), "is not a regular file" if path.exists() else "there is no such file")
    with ExitStack() as stack:
        source = _open_samples(stack, path, track)
        require(source.length, "the file holds no samples")
        lock = threading.Lock()

        def read(start: int, stop: int) -> Tensor:
            with lock:
                samples = torch.from_numpy(source.read(start, stop))
            if not samples.sum().isfinite():
                place = start + int((~samples.isfinite()).any(1).int().argmax())
                raise InputError(f"holds NaN or infinity, first near {place / source.rate:.3f} s")
            return samples.T.contiguous().to(device)

        recording = Recording(source.rate, source.n_channels, source.length, read)
        yield AudioFile(recording, describe(source.gaps) + source.warnings, source.gaps)


def _open_samples(stack: ExitStack, path: Path, track: int) -> plain.Samples:
    file, size = stack.enter_context(path.open("rb")), path.stat().st_size
    require(size, "the file is empty")
    extent, sound = find_samples(file, size), plain.open_sound(stack, path, file)
    joined = extent and wav_follows(file, extent.stop, size)
    require(track == 0 or not sound, f"track is {track}, but this kind of file has only track 0")
    stop = extent.stop if extent and extent.stated is not None and extent.stated < extent.stop else None
    if sound and not joined:
        if sound.subtype in plain.SAMPLE_BYTES:
            return plain.read_in_place(stack, file, sound, extent)
        if stop is None and (samples := plain.read_through(stack, sound)):
            return plain.with_header_checked(samples, extent)
    return plain.with_header_checked(decode(stack, file, size, path.suffix, track, samples_stop=stop), extent)
