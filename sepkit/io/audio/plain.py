"""Read WAV and its relatives through libsndfile: plain samples where they lie, with no copy."""

import re
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import soundfile

from sepkit.io.audio.chunks import Extent
from sepkit.io.audio.spans import Spans, peek
from sepkit.io.audio.timeline import CUT, Gap

SAMPLE_BYTES = dict.fromkeys(("PCM_S8", "PCM_U8", "ULAW", "ALAW"), 1) | {
    "PCM_16": 2,
    "PCM_24": 3,
    "PCM_32": 4,
    "FLOAT": 4,
    "DOUBLE": 8,
}
COMPRESSED = rb"ID3|\xff|fLaC|OggS|RIFF.{4}WAVEfmt .{4}[\x50\x55]\x00"
"""Kept from libsndfile, which calls FLAC plain samples and lets its MP3 decoder print to the terminal."""
BLOCK = 2**16


class Samples(NamedTuple):
    """One track, and what was odd about it. `read(start, stop)` gives (stop − start, n_channels) float32."""

    rate: int
    n_channels: int
    length: int
    read: Callable[[int, int], np.ndarray]
    warnings: list[str]
    gaps: list[Gap]


def open_sound(stack: ExitStack, path: Path, file: BinaryIO) -> soundfile.SoundFile | None:
    """The file as libsndfile sees it, if it does."""
    head = peek(file, 0, 32)
    # libsndfile would play the headers of a VOC file's later blocks.
    in_blocks = head.startswith(b"Creative Voice") and peek(file, 34 + int.from_bytes(head[27:30], "little"), 1)
    if not in_blocks and not re.match(COMPRESSED, head, re.DOTALL):
        # A descriptor of its own, since it moves the position; and no name, from which it would guess a format.
        descriptor = stack.enter_context(path.open("rb")).fileno()
        with suppress(soundfile.LibsndfileError):
            return stack.enter_context(soundfile.SoundFile(descriptor, closefd=False))
    return None


def read_in_place(stack: ExitStack, file: BinaryIO, sound: soundfile.SoundFile, extent: Extent | None) -> Samples:
    """All the samples of a file whose subtype is in `SAMPLE_BYTES`."""
    frame_size = SAMPLE_BYTES[sound.subtype] * sound.channels
    if extent and (extent.stop - extent.start) // frame_size != sound.frames:
        order = extent.order if sound.endian == "FILE" else sound.endian
        view = Spans(file, [(extent.start, extent.stop)])
        sound = stack.enter_context(
            soundfile.SoundFile(view, "r", sound.samplerate, sound.channels, sound.subtype, order, "RAW")
        )
    samples = _samples_of(sound)
    if sound.format == "NIST" and (count := re.search(rb"sample_count -i (\d+)", peek(file, 0, 1024))):
        extent = Extent(0, sound.frames * frame_size, int(count[1]) * frame_size, "big")
    return with_header_checked(samples, extent)


def read_through(stack: ExitStack, sound: soundfile.SoundFile) -> Samples | None:
    """Decode ADPCM and its like to a temporary file, since FFmpeg turns several of them to noise. None on failure."""
    if sound.subtype.startswith(("MPEG", "VORBIS", "OPUS")):
        return None
    spool, count = stack.enter_context(tempfile.TemporaryFile()), 0  # noqa: SIM115
    sound.seekable = lambda: False  # or soundfile seeks after each read, which few of these codecs can
    with suppress(soundfile.LibsndfileError):
        while count < sound.frames and len(block := sound.read(BLOCK, "float32")):
            spool.write(block.data)
            count += len(block)
    if not count or count < sound.frames:
        return None
    spool.seek(0)
    layout = (sound.samplerate, sound.channels, "FLOAT", "CPU", "RAW")
    return _samples_of(stack.enter_context(soundfile.SoundFile(spool, "r", *layout)))


def _samples_of(sound: soundfile.SoundFile) -> Samples:
    def read(start: int, stop: int) -> np.ndarray:
        sound.seek(start)
        return sound.read(stop - start, "float32", always_2d=True, fill_value=0)

    return Samples(sound.samplerate, sound.channels, sound.frames, read, [], [])


def with_header_checked(samples: Samples, extent: Extent | None) -> Samples:
    """Add how the samples that were found differ from those that the header states."""
    if not extent or extent.stated is None or extent.stop <= extent.start:
        return samples
    held_s = samples.length / samples.rate
    stated_s = held_s * (extent.stated - extent.start) / (extent.stop - extent.start)
    if extent.stated < extent.stop:
        warning = f"the header states {stated_s:.3f} s, but the file holds {held_s:.3f} s; all of it was read"
        return samples._replace(warnings=[*samples.warnings, warning])
    if extent.stated > extent.stop:
        others = [gap for gap in samples.gaps if gap.cause != CUT]
        return samples._replace(gaps=[*others, Gap(held_s, stated_s - held_s, CUT)])
    return samples
