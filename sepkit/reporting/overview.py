"""A picture and an excerpt of every signal in a separation, gathered block by block in bounded memory."""

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import Frames, cut_at, sine_window
from sepkit.dsp.metrics import block_errors
from sepkit.dsp.tensors import indices, power
from sepkit.pipeline.streaming import Piece

COLUMNS, ROWS = 960, 128
RANGE_DB = 75.0
EXCERPT_S = 10.0
EXCERPT_SAMPLES = 2_000_000
"""Over all signals, which keeps a page small."""
PALETTE = ((0, 0, 4), (59, 15, 112), (140, 41, 129), (222, 73, 104), (254, 159, 109), (252, 253, 191))


class Overview:
    """Of the input's loudest channel and the same channel of each stem. Everything kept is on the host.

    Attributes:
        names: "input", then the stems.
        peaks: (n_signals, COLUMNS) greatest magnitude in each column.
        excerpt: (n_signals, n) audio from `excerpt_start` on: from just before the first pulse, if there is one.
        misfits: The model's own error per block.
        curves: The first block's objectives.
    """

    def __init__(self, rate: int, length: int) -> None:
        self.rate, self.length = rate, length
        self.names: list[str] = []
        self.misfits: list[Tensor] = []
        self.curves: dict[str, list[float]] = {}
        self._spectra: list[Tensor] = []
        self.excerpt_start, self._heard_pulses, self._channel = 0, False, 0
        self.peaks = self.excerpt = torch.zeros(0, device="cpu")

    def add(self, piece: Piece) -> None:
        parts, count = piece.parts, piece.audio.shape[-1]
        if not self.names:
            self.names, self._channel = ["input", *parts.stems], int(piece.audio.std(-1, correction=0).argmax())
            self.peaks = torch.zeros(len(self.names), COLUMNS, device="cpu")
        signals = [x[min(self._channel, len(x) - 1)] for x in (piece.audio, *parts.stems.values())]
        self.curves = self.curves or parts.curves
        self.misfits.append(block_errors(parts.misfit, self.rate, self.length))

        cell = max(1, self.length // (4 * COLUMNS))
        sizes = torch.stack([_peaks(x, cell) for x in signals]).cpu()
        columns = (piece.start + cell * indices(sizes.shape[1], sizes)) * COLUMNS // self.length
        self.peaks.scatter_reduce_(1, columns.expand_as(sizes), sizes, "amax")

        centres = (2 * indices(COLUMNS, piece.audio) + 1) * self.length // (2 * COLUMNS) - piece.start
        size = max(2 * ROWS, Frames.lasting(0.024, self.rate).size)
        if len(centres := centres[(centres >= 0) & (centres < count)]):
            frames = torch.stack([cut_at(x, centres - size // 2, size) for x in signals], 1)
            frames *= sine_window(size, frames).square()
            self._spectra.append(functional.adaptive_avg_pool1d(power(torch.fft.rfft(frames.double())), ROWS).cpu())

        if piece.start == 0 or (parts.events and not self._heard_pulses):
            self._heard_pulses = bool(parts.events)
            kept = min(round(EXCERPT_S * self.rate), EXCERPT_SAMPLES // len(signals))
            first = round((parts.events[0].time_s - 1) * self.rate) - piece.start if parts.events else 0
            first = max(0, min(first, count - kept))
            self.excerpt_start, self.excerpt = (
                piece.start + first,
                torch.stack([x[first : first + kept] for x in signals]).cpu(),
            )

    def spectrograms(self) -> Tensor:
        """(n_signals, ROWS, COLUMNS, 3) colours, on one scale for all signals, with the highs at the top."""
        levels = 10 * (torch.cat(self._spectra) + 1e-300).log10().permute(1, 2, 0).flip(1)
        return coloured(1 + (levels - levels.max().clamp(min=-1000)) / RANGE_DB)

    def playable(self) -> Tensor:
        """The excerpts, all scaled by one factor to peak just under full scale."""
        return 0.9 * self.excerpt / self.excerpt.abs().max().clamp(min=1e-30)


def _peaks(signal: Tensor, cell: int) -> Tensor:
    """The greatest magnitude in each run of samples, of which the last may be shorter."""
    whole = len(signal) // cell * cell
    runs = [signal[:whole].reshape(-1, cell), signal[None, whole:]]
    return torch.cat([torch.maximum(x.amax(1), -x.amin(1)) for x in runs if x.numel()])


def coloured(values: Tensor) -> Tensor:
    """Values from 0 to 1 as (..., 3) bytes."""
    table = functional.interpolate(values.new_tensor(PALETTE).T[None], 256, mode="linear", align_corners=True)[0].T
    return table.to(torch.uint8)[(255 * values.clamp(0, 1)).long()]
