"""Parts of an open file, seen as a file of their own without copying them."""

import io
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, BinaryIO

type Span = tuple[int, int]
SEARCH_BYTES = 2**20
LONGEST_MATCH_BYTES = 64


class Spans(io.RawIOBase):
    """The bytes `start` to `stop` of each span, one after another."""

    def __init__(self, file: BinaryIO, spans: Sequence[Span]) -> None:
        self.file, self.spans, self.place, self.name = file, spans, 0, ""
        self.edges = [0, *accumulate(stop - start for start, stop in spans)]
        self.size = self.edges[-1]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self.place = max(0, offset + (0, self.place, self.size)[whence])
        return self.place

    def readinto(self, buffer: Any) -> int:
        target, done = memoryview(buffer), 0
        while done < len(target) and self.place < self.size:
            index = bisect_right(self.edges, self.place) - 1
            wanted = min(len(target) - done, self.edges[index + 1] - self.place)
            content = peek(self.file, self.spans[index][0] + self.place - self.edges[index], wanted)
            if not content:
                break
            target[done : done + len(content)] = content
            done, self.place = done + len(content), self.place + len(content)
        return done


def peek(file: BinaryIO, start: int, count: int) -> bytes:
    """Up to `count` bytes from `start`, or none if that is before the file's beginning."""
    if start < 0:
        return b""
    file.seek(start)
    return file.read(count)


def search(file: BinaryIO, pattern: bytes, start: int, stop: int) -> Iterator[int]:
    """Where a short regular expression matches, without holding the file in memory."""
    compiled = re.compile(pattern, re.DOTALL)
    for place in range(start, stop, SEARCH_BYTES):
        block = peek(file, place, min(SEARCH_BYTES + LONGEST_MATCH_BYTES, stop - place))
        yield from (place + match.start() for match in compiled.finditer(block) if match.start() < SEARCH_BYTES)
