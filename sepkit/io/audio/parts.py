"""Split a file into the recordings that were joined to make it, and see whether each was written to its end.

FFmpeg stops at many joins, or applies the first header to all that follows; and it passes over a missing end in
silence. Both show in the bytes.
"""

import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import BinaryIO

from sepkit.io.audio.chunks import UNKNOWN_SIZES
from sepkit.io.audio.spans import Span, peek, search

OPENINGS = (
    rb"fLaC[\x00\x80]\x00\x00\x22",
    rb"FLV\x01.\x00\x00\x00\x09",
    rb"RIFF....WAVE",
    rb"#!AMR(?:-WB)?\n",
    rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11\xa6\xd9",
)
"""Headers that a file has only once: FLAC, FLV, WAV, AMR, ASF."""
ID3 = rb"ID3[\x02-\x04]\x00.[\x00-\x7f]{4}(?:[A-Z][A-Z0-9]{2}|\x00{3})"
MP3_SUMMARY = rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb].{4}(?:\x00{7}|\x00{15}|\x00{30})(?:Xing|Info|VBRI)"
"""The frame in which an encoder records the length and delay of the frames after it."""
ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee4")
MATROSKA_CLUSTER = rb"\x1f\x43\xb6\x75"
MATROSKA_ELEMENTS = MATROSKA_CLUSTER + rb"|\x1a\x45\xdf\xa3|\x18\x53\x80\x67|\x1c\x53\xbb\x6b|[\xa0\xa3\xe7]"
"""A cluster, the header, the segment, the index; and a cluster's blocks and timestamp."""
TRANSPORT_PACKETS = ((188, 0), (192, 4), (204, 0))
"""Each size of MPEG-TS packet, and where its sync byte lies."""
REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


@dataclass
class Part:
    """One recording in a file.

    Attributes:
        cut: Its own structure shows that its end is missing.
        unfinished: Its header holds placeholders, so the length in it means nothing.
        lost_start: Ogg pages are missing before the first that holds audio.
        lost_end: Ogg pages are missing just before the last.
    """

    spans: list[Span]
    cut: bool = False
    unfinished: bool = False
    lost_start: bool = False
    lost_end: bool = False


def split(file: BinaryIO, size: int) -> list[Part]:
    start = after_tags(file, 0)
    head = peek(file, start, 64)
    if head.startswith(b"OggS"):
        return list(_ogg_links(file, start, size)) or [Part([(0, size)])]
    if re.match(rb"\x00*\xff[\xe2-\xe7\xf0-\xff]", head):
        return list(_mpeg_parts(file, start, size))
    opening = next((opening for opening in OPENINGS if re.match(opening, head, re.DOTALL)), None)
    later = search(file, opening, start + 1, size) if opening else ()
    return [_inspected(file, *span) for span in pairwise([start if opening else 0, *later, size])]


def wav_follows(file: BinaryIO, start: int, size: int) -> bool:
    """Whether another WAV file was appended after these samples."""
    return any(search(file, rb"RIFF....WAVE", start, size))


def _inspected(file: BinaryIO, start: int, stop: int) -> Part:
    head, size = peek(file, start, 4096), stop - start
    part = Part([(start, before_tags(file, start, stop) if head.startswith(b"fLaC") else stop)])
    if head.startswith(b"\x1a\x45\xdf\xa3"):
        part.cut = _matroska_is_cut(file, start, stop)
    elif head.startswith(b"RIFF") and head[8:12] == b"AVI ":
        stated = int.from_bytes(head[4:8], "little")
        part.unfinished = stated in UNKNOWN_SIZES
        part.cut = not part.unfinished and stated > size
    elif (place := head.find(ASF_PROPERTIES)) > 0:
        part.cut = int.from_bytes(head[place + 40 : place + 48], "little") > size
    else:
        part.cut = any(size % step for step, sync in TRANSPORT_PACKETS if head[sync::step][:8] == b"G" * 8)
    return part


def after_tags(file: BinaryIO, place: int) -> int:
    while re.match(rb"ID3[\x02-\x04].{6}", header := peek(file, place, 10), re.DOTALL):
        has_footer = bool(header[5] & 0x10)
        place += 10 + 10 * has_footer + sum(byte << 7 * k for k, byte in enumerate(header[:5:-1]))
    return place


def before_tags(file: BinaryIO, start: int, stop: int) -> int:
    if peek(file, stop - 128, 3) == b"TAG":
        stop -= 128
    if (footer := peek(file, stop - 32, 32)).startswith(b"APETAGEX"):
        has_header = footer[23] >> 7
        stop -= int.from_bytes(footer[12:16], "little") + 32 * has_header
    return max(start, stop)


def _mpeg_parts(file: BinaryIO, start: int, size: int) -> Iterator[Part]:
    """MP3 or bare AAC without its tags, which would pass for damage. Only a summary frame starts a new recording."""
    summaries = set(search(file, MP3_SUMMARY, start, size))
    spans: list[Span] = []
    for place in sorted({*summaries, *search(file, ID3, start, size), size}):
        if place > start:
            spans.append((start, before_tags(file, start, place)))
        if place >= start:
            if spans and (place in summaries or place == size):
                yield Part(spans)
                spans = []
            start = min(size, after_tags(file, place))


def _matroska_is_cut(file: BinaryIO, place: int, stop: int) -> bool:
    """Whether the last element runs past the end. A live recording leaves sizes open, and those are entered."""
    while place < stop:
        header = peek(file, place, 12).ljust(12, b"\x80")
        name_size = 9 - header[0].bit_length()
        if not re.match(MATROSKA_ELEMENTS, header) or not header[name_size]:
            place = next(search(file, MATROSKA_CLUSTER, place + 1, stop), stop)
            continue
        number_size = 9 - header[name_size].bit_length()
        unknown = 2 ** (7 * number_size) - 1
        count = int.from_bytes(header[name_size : name_size + number_size], "big") & unknown
        place += name_size + number_size + (0 if count == unknown else count)
    return place > stop


def _ogg_pages(file: BinaryIO, place: int, size: int) -> Iterator[tuple[int, bytes]]:
    """Each page whose checksum holds, and where it starts."""
    while place < size:
        header = peek(file, place, 27 + 255).ljust(27, b"\0")
        page = peek(file, place, 27 + header[26] + sum(header[27 : 27 + header[26]]))
        # Ogg's checksum is zlib's with the bits in the other order, and with no inversions.
        blanked = (page[:22] + bytes(4) + page[26:]).translate(REVERSED_BITS)
        checksum = (zlib.crc32(blanked, 0xFFFFFFFF) ^ 0xFFFFFFFF).to_bytes(4, "big").translate(REVERSED_BITS)
        if page.startswith(b"OggS") and checksum == page[22:26]:
            yield place, page
            place += len(page)
        else:
            place = next(search(file, rb"OggS\x00", place + 1, size), size)


def _ogg_links(file: BinaryIO, start: int, size: int) -> Iterator[Part]:
    link, numbers, opening, playing = None, dict[bytes, int](), False, False
    for place, page in _ogg_pages(file, start, size):
        first, last, serial = bool(page[5] & 2), bool(page[5] & 4), page[14:18]
        number = int.from_bytes(page[18:22], "little")
        if link is None or (first and not opening):
            if link:
                yield link
            link, numbers, playing, start = Part([]), {}, False, place
        # A capture of a broadcast also skips page numbers after its headers, but no bytes.
        link.lost_start |= not playing and any(stop < place for _, stop in link.spans)
        link.lost_end = number != numbers.get(serial, number)
        link.spans, link.cut, opening = [(start, place + len(page))], not last, first
        playing |= int.from_bytes(page[6:14], "little", signed=True) > 0
        numbers[serial] = number + 1
    if link:
        yield link
