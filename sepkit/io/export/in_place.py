"""Export WAV and its relatives by copying the file and writing over its samples, so that every other byte stays."""

import shutil
from contextlib import ExitStack
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import soundfile

from sepkit.io.audio import plain
from sepkit.io.audio.chunks import WRAP, Extent, chunks_of, find_samples
from sepkit.io.audio.parts import wav_follows
from sepkit.io.audio.spans import peek
from sepkit.io.export.track import Track

BITS = {"PCM_S8": 8, "PCM_U8": 8, "ULAW": 16, "ALAW": 16, "PCM_16": 16, "PCM_24": 24, "PCM_32": 32}
STALE = {b"PEAK": b"JUNK", b"levl": b"JUNK", b"MD5 ": b"JUNK", b"peak": b"free", b"ovvw": b"free"}
"""Chunks that describe the old samples, and the name under which readers pass over them."""


def export_in_place(source: Path, target: Path, track: Track) -> bool:
    """Returns whether the file is of such a kind."""
    with ExitStack() as stack:
        file, size = stack.enter_context(source.open("rb")), source.stat().st_size
        extent, sound = find_samples(file, size), plain.open_sound(stack, source, file)
        if not (extent and sound and sound.subtype in plain.SAMPLE_BYTES) or wav_follows(file, extent.stop, size):
            return False
        frame_size = plain.SAMPLE_BYTES[sound.subtype] * sound.channels
        mendable = peek(file, 0, 4) == b"RIFF" and size < WRAP
        if (extent.stop - extent.start) // frame_size != track.whole.length or not (
            mendable or extent.stated == extent.stop
        ):
            return False
        order = _byte_order(file, sound, extent)
        shutil.copyfile(source, target)
        copy = stack.enter_context(target.open("r+b"))
        if extent.stated != extent.stop:
            for place, count in ((4, size - 8), (extent.start - 4, extent.stop - extent.start)):
                copy.seek(place)
                copy.write(count.to_bytes(4, "little"))
        for name, place, _ in list(chunks_of(copy, extent)):
            copy.seek(place)
            copy.write(STALE.get(name, name))
        start, stop = (track.start, track.stop) if track.keeps_rest else (0, track.whole.length)
        copy.seek(extent.start + start * frame_size)
        for samples in track.blocks(start, stop, BITS.get(sound.subtype)):
            soundfile.write(coded := BytesIO(), samples, sound.samplerate, sound.subtype, order, "RAW")
            copy.write(coded.getbuffer())
    return True


def _byte_order(file: BinaryIO, sound: soundfile.SoundFile, extent: Extent) -> str:
    """CAF keeps it in a flag, which libsndfile obeys and does not report."""
    if sound.format == "CAF":
        return "LITTLE" if peek(file, 35, 1)[0] & 2 else "BIG"
    return extent.order.upper() if sound.endian == "FILE" else sound.endian
