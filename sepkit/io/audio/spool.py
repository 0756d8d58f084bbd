"""Hold decoded audio in a temporary file, and bring its stretches to one rate and one set of channels."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, NamedTuple

import av
import numpy as np

BATCH = 2**16
"""Samples converted at once. A frame at a time, the calls would cost more than the decoding."""
SHORTEST_FORMAT_S = 0.25
"""A damaged frame can claim any rate or layout, so one that is this brief does not widen the whole recording."""


class Format(NamedTuple):
    rate: int
    channels: tuple[str, ...]

    def __str__(self) -> str:
        return f"{len(self.channels)} channel{'s' * (len(self.channels) > 1)} at {self.rate} Hz"


@dataclass
class Stretch:
    """Interleaved float32 samples of one format, from byte `place` of the spool."""

    format: Format
    start_s: float
    place: int
    length: int = 0

    @property
    def stop_s(self) -> float:
        return self.start_s + self.length / self.format.rate


class Spool:
    """Frames one after another, with nothing where audio is missing.

    Attributes:
        seconds: How much has been added.
        highest_rate: Frames added from now on hold nothing that needs a higher rate than this.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.stretches, self.seconds = file, list[Stretch](), 0.0
        self.highest_rate: int | None = None
        self._kind: tuple[int, str, str] | None = None

    def add(self, frame: av.AudioFrame) -> None:
        rate, layout = frame.rate, frame.layout
        if (kind := (rate, layout.name, frame.format.name)) != self._kind:
            self.flush()
            new = Format(min(rate, self.highest_rate or rate), tuple(channel.name for channel in layout.channels))
            self.stretches.append(Stretch(new, self.seconds, self.file.tell()))
            self._kind, self._queue = kind, av.AudioFifo()
            self._converter = av.AudioResampler("flt", layout, new.rate, options={"filter_size": "128"})
            self._start_s, self._count = self.seconds, 0
        frame.pts = None  # the queue refuses timestamps that do not follow on
        self._queue.write(frame)
        self._count += frame.samples
        self.seconds = self._start_s + self._count / rate
        if self._queue.samples >= BATCH:
            self._write(self._queue.read())

    def flush(self) -> None:
        """End the current stretch."""
        if self._kind:
            if self._queue.samples:
                self._write(self._queue.read())
            self._write(None)
            self._kind, self.seconds = None, self.stretches[-1].stop_s
        self.file.flush()

    def shorten(self, seconds: float) -> None:
        """Take back the end of the stretch that was just flushed."""
        stretch = self.stretches[-1]
        stretch.length = max(0, stretch.length - round(seconds * stretch.format.rate))
        self.file.seek(stretch.place + 4 * stretch.length * len(stretch.format.channels))
        self.seconds = stretch.stop_s

    def _write(self, batch: av.AudioFrame | None) -> None:
        stretch = self.stretches[-1]
        for frame in self._converter.resample(batch):
            self.file.write(memoryview(frame.planes[0])[: 4 * frame.samples * len(stretch.format.channels)])
            stretch.length += frame.samples

    def widest(self) -> Format:
        """The highest rate and the most channels, so that no stretch loses anything."""
        seconds = defaultdict[Format, float](float)
        for stretch in self.stretches:
            seconds[stretch.format] += stretch.stop_s - stretch.start_s
        real = [found for found, total in seconds.items() if total >= min(SHORTEST_FORMAT_S, max(seconds.values()))]
        return Format(max(found.rate for found in real), max((found.channels for found in real), key=len))

    def convert(self, target: Format, file: IO[bytes]) -> None:
        """Write all of the audio to `file` in one format."""
        frame_size = 4 * len(target.channels)
        for stretch in self.stretches:
            routes = _routes(stretch.format.channels, target.channels)
            file.seek(frame_size * round(stretch.start_s * target.rate))
            for samples in self._resampled(stretch, target.rate):
                file.write((samples @ routes).data)
        file.truncate(frame_size * round(self.seconds * target.rate))
        file.flush()

    def _resampled(self, stretch: Stretch, rate: int) -> Iterator[np.ndarray]:
        width = len(stretch.format.channels)
        converter = av.AudioResampler("flt", rate=rate, options={"filter_size": "128"})
        self.file.seek(stretch.place)
        for done in range(0, stretch.length, BATCH):
            samples = np.frombuffer(self.file.read(4 * width * min(BATCH, stretch.length - done)), "f4")
            frame = av.AudioFrame.from_ndarray(samples[None], "flt", f"{width} channels")
            frame.rate = stretch.format.rate
            yield from (new.to_ndarray().reshape(-1, width) for new in converter.resample(frame))
        yield from (new.to_ndarray().reshape(-1, width) for new in converter.resample(None))


def _routes(source: tuple[str, ...], target: tuple[str, ...]) -> np.ndarray:
    """(n_source, n_target) gains of 0 or 1: each channel goes to the one of its name, or else to a free one."""
    if len(source) == 1 and source[0] not in target:
        return np.ones((1, len(target)), "f4")
    routes, homeless = np.zeros((len(source), len(target)), "f4"), []
    for row, name in enumerate(source):
        if name in target and not routes[:, target.index(name)].any():
            routes[row, target.index(name)] = 1
        else:
            homeless.append(row)
    for row in homeless:
        routes[row, routes.sum(0).argmin()] = 1
    return routes
