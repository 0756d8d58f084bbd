"""When a recording was made, as the `bext` chunk by which an editor puts a WAV in its place (EBU Tech 3285)."""

import re
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO

lazy import av

from sepkit.io.audio.chunks import chunks_of, find_samples
from sepkit.io.audio.spans import Spans, peek
lazy from sepkit.io.audio.decoding import open_by_content

BEXT_SIZE, TIME_REFERENCE, VERSION = 602, slice(338, 346), 346
"""The bytes of the chunk's fixed part, those of its count of samples since midnight, and where its version starts."""
DAY_S = 86_400
TIMECODE = re.compile(r"(\d+):(\d\d):(\d\d)([:;.])(\d+)")


def bext_at(path: Path, rate: int, start: int) -> bytes | None:
    """The chunk's body for audio that begins at this sample of a file; None if the file has no timecode."""
    with path.open("rb") as file:
        size, body = path.stat().st_size, None
        if not (extent := find_samples(file, size)):
            body = _from_tags(file, size, path.suffix, rate)
        elif place := next((body for name, _, body in chunks_of(file, extent) if name == b"bext"), None):
            body = peek(file, place, VERSION)
    if body is None:
        return None
    # What follows the time, such as the loudness, holds only for the input's own samples.
    moved = (int.from_bytes(body[TIME_REFERENCE], "little") + start) % 2**64
    return (body.ljust(VERSION, b"\0")[: TIME_REFERENCE.start] + moved.to_bytes(8, "little")).ljust(BEXT_SIZE, b"\0")


def timecode_s(code: str, frame_rate: Fraction) -> Fraction | None:
    """Seconds since midnight. A semicolon marks drop-frame code, which skips numbers in nine minutes of ten."""
    if not (match := TIMECODE.fullmatch(code)):
        return None
    minutes, nominal = 60 * int(match[1]) + int(match[2]), round(frame_rate)
    skipped = (match[4] != ":") * (nominal // 15) * (minutes - minutes // 10)
    return ((60 * minutes + int(match[3])) * nominal + int(match[5]) - skipped) / frame_rate


def _from_tags(file: BinaryIO, size: int, suffix: str, rate: int) -> bytes | None:
    count = None
    with suppress(av.FFmpegError, ValueError), open_by_content(Spans(file, [(0, size)]), suffix) as container:
        tags = {key.lower(): x for own in (*container.streams, container) for key, x in own.metadata.items()}
        video = next((x for x in container.streams.video if x.guessed_rate), None)
        if video and (seconds := timecode_s(tags.get("timecode", ""), exact(video.guessed_rate))) is not None:
            # The code is that of the first picture, and the sound may start before it.
            lead_s = (video.start_time or 0) * exact(video.time_base) - Fraction(
                container.start_time or 0, av.time_base
            )
            count = round((seconds - lead_s) % DAY_S * rate)
        elif "time_reference" in tags:
            count = int(tags["time_reference"]) % 2**64
    return None if count is None else bytes(TIME_REFERENCE.start) + count.to_bytes(8, "little")


def exact(ratio: Any) -> Fraction:
    """From one of PyAV's rationals."""
    return Fraction(ratio.numerator, ratio.denominator)
