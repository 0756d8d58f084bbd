"""Carry tags and cover art over where FFmpeg would lose some, and find those that were lost all the same."""

import base64
import shutil
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from av.container import InputContainer

from sepkit.io.audio.parts import after_tags, before_tags
from sepkit.io.audio.spans import Span, Spans, peek
from sepkit.io.files import whole_file

AROUND = {"mp3", "mp2", "adts", "latm", "ac3", "eac3", "flac"}
"""Muxers of files whose tags lie before and after the audio, and are copied as bytes."""
OF_THE_ENCODING = (
    "encoder",
    "major_brand",
    "minor_version",
    "compatible_brands",
    "vendor_id",
    "duration",
    "itunsmpb",
    "bps",
    "number_of_",
    "_statistics_",
)
"""Starts of tags that describe how the old file was written."""
MP4_TAGS = {
    tag
    for tags in (
        "title artist album_artist album composer date comment genre copyright grouping lyrics description",
        "synopsis show episode_id network keywords episode_sort season_number media_type hd_video track disc",
        "gapless_playback compilation tmpo location location-eng creation_time timecode",
    )
    for tag in tags.split()
}
"""Those that FFmpeg writes in iTunes's way. Others need QuickTime's keys, which have no place for a cover."""
STREAMINFO, SEEKTABLE, LAST_BLOCK, FRONT_COVER = 0, 3, 0x80, 3


def lasting(tags: dict[str, str]) -> dict[str, str]:
    return {key: value for key, value in tags.items() if not key.lower().startswith(OF_THE_ENCODING)}


def all_tags(container: InputContainer) -> dict[str, str]:
    """The file's, and its audio tracks', where Ogg keeps them."""
    places = [container.metadata, *(stream.metadata for stream in container.streams.audio)]
    return {key.lower(): value for tags in places for key, value in lasting(tags).items()}


def picture_comment(picture: bytes, mime: str) -> str:
    """A cover as the value of Ogg's METADATA_BLOCK_PICTURE."""
    header = struct.pack(">II", FRONT_COVER, len(mime)) + mime.encode() + bytes(20) + struct.pack(">I", len(picture))
    return base64.b64encode(header + picture).decode()


def _flac_blocks(file: BinaryIO, place: int) -> Iterator[tuple[int, Span]]:
    """Each metadata block's kind, and its bytes after the one that tells the kind."""
    place, last = place + 4, peek(file, place, 4) != b"fLaC"
    while not last and len(header := peek(file, place, 4)) == 4:
        stop, last = place + 4 + int.from_bytes(header[1:], "big"), bool(header[0] & LAST_BLOCK)
        yield header[0] & ~LAST_BLOCK, (place + 1, stop)
        place = stop


def wrap_in_tags(source: Path, target: Path) -> None:
    """Give the target the source's ID3 and APE tags and FLAC blocks, in place of its own."""
    with whole_file(target) as wrapped, source.open("rb") as old, target.open("rb") as new, wrapped.open("wb") as file:
        size, start, own = source.stat().st_size, after_tags(old, 0), after_tags(new, 0)
        shutil.copyfileobj(Spans(old, [(0, start)]), file)
        if fresh := list(_flac_blocks(new, own)):
            blocks = [
                (new, *fresh[0]),
                *((old, *x) for x in _flac_blocks(old, start) if x[0] not in (STREAMINFO, SEEKTABLE)),
            ]
            file.write(b"fLaC")
            for count, (holder, kind, span) in enumerate(blocks, 1):
                file.write(bytes([kind | LAST_BLOCK * (count == len(blocks))]))
                shutil.copyfileobj(Spans(holder, [span]), file)
            own = fresh[-1][1][1]
        shutil.copyfileobj(Spans(new, [(own, target.stat().st_size)]), file)
        shutil.copyfileobj(Spans(old, [(before_tags(old, start, size), size)]), file)
