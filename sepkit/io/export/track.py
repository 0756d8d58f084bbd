"""The samples that take the place of a file's audio track."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sepkit.dsp.recording import Recording

BLOCK = 2**15


@dataclass
class Track:
    """A stem that starts at sample `start` of the whole recording. A stem of one channel goes to every channel.

    Attributes:
        keeps_rest: Whether the recording is heard before and after the stem, or silence.
        n_clipped, peak: Of the last pass through `blocks`.
    """

    whole: Recording
    stem: Recording
    start: int = 0
    keeps_rest: bool = True
    n_clipped: int = 0
    peak: float = 0.0

    @property
    def stop(self) -> int:
        return self.start + self.stem.length

    def read(self, start: int, stop: int) -> np.ndarray:
        """(stop − start, n_channels) float32, with silence before sample 0."""
        samples = np.zeros((stop - start, self.whole.n_channels), "f4")
        if self.keeps_rest and (start < self.start or stop > self.stop) and stop > 0:
            samples[max(0, -start) :] = self.whole.read(max(0, start), stop).cpu().numpy().T
        if (first := max(start, self.start)) < (last := min(stop, self.stop)):
            samples[first - start : last - start] = (
                self.stem.read(first - self.start, last - self.start).cpu().numpy().T
            )
        return samples

    def blocks(self, start: int, stop: int, bits: int | None = None) -> Iterator[np.ndarray]:
        """Floats; or rounded to so many bits, which fill an int32 from the top."""
        self.n_clipped, self.peak = 0, 0.0
        for first in range(start, stop, BLOCK):
            samples = self.read(first, min(stop, first + BLOCK))
            if bits:
                full = 2 ** (bits - 1)
                steps = np.rint(samples.astype(float) * full)
                self.n_clipped += int((np.abs(steps) > full).sum())
                self.peak = max(self.peak, float(np.abs(samples).max()))
                samples = steps.clip(-full, full - 1).astype("i4") << (32 - bits)
            yield samples

    @property
    def warnings(self) -> list[str]:
        if not self.n_clipped:
            return []
        over = f"by up to {20 * math.log10(self.peak):.2f} dB"
        return [f"{self.n_clipped} samples exceed full scale, {over}, and were clipped; the float stem has them whole"]
