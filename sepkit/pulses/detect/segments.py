"""The short stretches of audio in which pulses are fitted, and their sizes."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from sepkit.dsp.framing import fast_size
from sepkit.pulses import background
from sepkit.pulses.templates import Templates

FINE_ORDER_S = 0.01


class Layout(NamedTuple):
    """The background model's order; and the samples in its window, in a segment, and in a cell of its variance."""

    order: int
    window: int
    size: int
    cell: int

    @classmethod
    def of(cls, templates: Templates, fine: bool = False) -> Layout:
        """A `fine` model is long enough to resolve a voice's harmonics.

        It tells kinds apart better, but costs more and can hide a fit that starts far off.
        """
        order = max(background.ORDER, min(256, round(FINE_ORDER_S * templates.rate) * fine))
        window = background.frame_size(templates.rate, max(2 * templates.reach(0.95), 4.5 * order * fine))
        size = fast_size(max(window, cls(order, window, 0, 0).shift(templates) + templates.length + order // 2))
        cells = (n for n in range(4, 129) if size % n == 0 == window % n)
        return cls(order, window, size, min(cells, key=lambda n: abs(n - max(8, background.CELL_S * templates.rate))))

    def shift(self, templates: Templates) -> int:
        """Where a template starts in its segment, so that its energy lies under the window's middle."""
        return max(self.order, self.window // 2 - templates.reach(0.6) - templates.lead)


@dataclass(frozen=True)
class Segments:
    """The audio around some pulses. In every tensor the first axis is the pulse, the second a hypothesis.

    Attributes:
        audio: (n, 1, n_channels, size), with all other pulses already subtracted.
        gaps: The missing samples of the last few, or None.
        owner: (n, 1) their recordings.
        origin: (n, 1) the onset time, in the signal, of a template that starts at the segment's start.
    """

    audio: Tensor
    gaps: background.Gaps | None
    owner: Tensor
    origin: Tensor

    def __getitem__(self, rows: Tensor) -> Segments:
        """The `rows` must not fall."""
        gaps = None
        if self.gaps and len(own := rows[rows >= len(self.audio) - len(self.gaps)]):
            gaps = self.gaps[own - (len(self.audio) - len(self.gaps))]
        return Segments(self.audio.index_select(0, rows), gaps, self.owner[rows], self.origin[rows])
