"""Find the samples in WAV and its relatives, whether or not the header's size is right."""

import re
from collections.abc import Iterator
from typing import BinaryIO, Literal, NamedTuple

from sepkit.io.audio.spans import peek, search

METADATA = rb"LIST|id3 |ID3 |iXML|cue |bext|smpl|axml|_PMX|JUNK|PEAK|MARK|ANNO|COMT"
TAGS = rb"ID3[\x02-\x04]\x00|APETAGEX|TAG[^\x01-\x1f]{30}"
"""What tagging programs append to a file, outside any chunk."""
TAIL_BYTES = 2**20
"""How far from the end metadata is looked for, when the header does not say where the samples stop."""
PADDING_BYTES = 2**16
"""Up to so many zeros only fill a disk's last block."""
WRAP = 2**32
UNKNOWN_SIZES = {WRAP - 1, 2**31 - 1, 2**31, 0x7FFFF000, 2**63 - 1, 2**64 - 1}
"""What programs write when they cannot go back to fill in the size."""


class Dialect(NamedTuple):
    """How a format lays out its chunks, in bytes."""

    order: Literal["little", "big"]
    first_chunk: int
    samples: bytes = b"data"
    preamble: int = 0
    name_size: int = 4
    number_size: int = 4
    alignment: int = 2
    counts_header: bool = False

    @property
    def header_size(self) -> int:
        return self.name_size + self.number_size


DIALECTS = {
    **dict.fromkeys((b"RIFF", b"RF64", b"BW64"), Dialect("little", 12)),
    b"RIFX": Dialect("big", 12),
    b"FORM": Dialect("big", 12, b"SSND", preamble=8),
    b"riff": Dialect("little", 40, name_size=16, number_size=8, alignment=8, counts_header=True),
    b"caff": Dialect("big", 8, preamble=4, number_size=8, alignment=1),
}


class Extent(NamedTuple):
    """The samples lie from byte `start` to `stop`. The header says that they stop at `stated`, if it says."""

    start: int
    stop: int
    stated: int | None
    order: Literal["little", "big"]


def find_samples(file: BinaryIO, size: int) -> Extent | None:
    """None if the file is of another kind, or has no chunk of samples."""
    head = peek(file, 0, 1024)
    if head[:4] in (b".snd", b"dns."):
        order: Literal["little", "big"] = "big" if head[:4] == b".snd" else "little"
        start, count = int.from_bytes(head[4:8], order), int.from_bytes(head[8:12], order)
        stated = None if count in UNKNOWN_SIZES else start + count
        return Extent(start, _true_stop(file, Dialect(order, 0), start, stated, size), stated, order)
    if not (dialect := DIALECTS.get(head[:4])):
        return None
    place = dialect.first_chunk
    while (chunk := _chunk(file, dialect, place)) and chunk[0] != dialect.samples and chunk[2] < size:
        place = chunk[2]
    if not chunk or chunk[0] != dialect.samples:
        return None
    body, count = place + dialect.header_size, chunk[1]
    if head[12:16] == b"ds64":
        count = int.from_bytes(head[28:36], "little")
    start = body + dialect.preamble
    if dialect.samples == b"SSND":
        start += int.from_bytes(peek(file, body, 4), "big")
    stated = None if count in UNKNOWN_SIZES or count > 2**62 else max(start, body + count)
    return Extent(start, _true_stop(file, dialect, start, stated, size), stated, dialect.order)


def chunks_of(file: BinaryIO, extent: Extent) -> Iterator[tuple[bytes, int, int]]:
    """The name of each chunk but the samples', where it starts, and where its body does."""
    dialect = DIALECTS.get(peek(file, 0, 4))
    place = dialect.first_chunk if dialect else 0
    while dialect and (chunk := _chunk(file, dialect, place)):
        if chunk[0] != dialect.samples:
            yield chunk[0], place, place + dialect.header_size
            place = chunk[2]
        elif place < extent.start:
            place = extent.stop + -extent.stop % dialect.alignment
        else:
            return


def _chunk(file: BinaryIO, dialect: Dialect, place: int) -> tuple[bytes, int, int] | None:
    """A chunk's name, its size and where the next one starts; or None if these bytes are no chunk."""
    header = peek(file, place, dialect.header_size)
    if len(header) < dialect.header_size or not re.match(rb"[ -~]{4}", header):
        return None
    count = max(0, int.from_bytes(header[dialect.name_size :], dialect.order) - dialect.counts_header * len(header))
    return header[:4], count, place + len(header) + count + -count % dialect.alignment


def _true_stop(file: BinaryIO, dialect: Dialect, start: int, stated: int | None, size: int) -> int:
    if stated is not None:
        if stated >= size:
            return max(start, size)
        # A 32-bit size wraps around. Not every writer pads an odd one.
        for stop in range(stated, size + 1, WRAP):
            if any(_is_metadata(file, dialect, stop + pad, size) for pad in {0, (start - stop) % dialect.alignment}):
                return stop
    found = search(file, METADATA, max(start, size - TAIL_BYTES), size)
    return next((place for place in found if _chunks_reach(file, dialect, place, {size})), max(start, size))


def _is_metadata(file: BinaryIO, dialect: Dialect, place: int, size: int) -> bool:
    """Whether what follows `place` is anything but more samples."""
    rest = peek(file, place, PADDING_BYTES + 1)
    if len(rest) < dialect.header_size or re.match(METADATA + b"|RIFF|" + TAGS, rest):
        return True
    if len(rest) <= PADDING_BYTES and not rest.strip(b"\0"):
        return True
    return _chunks_reach(file, dialect, place, {size, 8 + int.from_bytes(peek(file, 4, 4), dialect.order)})


def _chunks_reach(file: BinaryIO, dialect: Dialect, place: int, ends: set[int]) -> bool:
    """Samples can spell a chunk's name by chance, but not also sizes that lead exactly to an end."""
    while place < max(ends) and (chunk := _chunk(file, dialect, place)):
        if chunk[2] in ends or place + dialect.header_size + chunk[1] in ends:
            return True
        place = chunk[2]
    return False
