"""A picture and an excerpt of every signal in a separation, gathered block by block in bounded memory."""

import math
from functools import cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sepkit.dsp.framing import fade
from sepkit.dsp.metrics import block_errors
from sepkit.dsp.tensors import chunk_rows, indices
from sepkit.pipeline.streaming import Piece

COLUMNS, ROWS = 960, 128
RANGE_DB = 75.0
FRAME = 2 * ROWS
LONGEST_HOP = FRAME * 5 // 8
"""Frames this far apart, each tapered over the rest of its length, lose at most 6 dB of a click between them."""
TAIL = 2 * FRAME
"""Samples kept from a piece, for the frames that end in the next."""
LEAST = 1e-30
EXCERPT_S = 10.0
EXCERPT_SAMPLES = 2_000_000
"""Over all signals, which keeps TensorBoard's files small."""
PALETTE = ((0, 0, 4), (59, 15, 112), (140, 41, 129), (222, 73, 104), (254, 159, 109), (252, 253, 191))


class Overview:
    """A column of a picture holds the greatest value over all its samples and channels, so no short event is lost.

    Everything kept is on the host.

    Attributes:
        names: "input", then the stems.
        channels: How many each signal has.
        peaks: (n_signals, COLUMNS) greatest magnitude in each column.
        excerpt: (n_signals, n) audio of the input's loudest channel from `excerpt_start` on: from just before the
            first pulse, if there is one.
        misfits: The model's own error per block.
        curves: The first block's objectives.
    """

    def __init__(self, rate: int, length: int) -> None:
        self.rate, self.length = rate, length
        self.names: list[str] = []
        self.channels: list[int] = []
        self.misfits: list[Tensor] = []
        self.curves: dict[str, list[float]] = {}
        self.excerpt_start, self._heard_pulses, self._channel = 0, False, 0
        self.peaks = self.excerpt = self._bels = self._energies = self._tails = torch.zeros(0, device="cpu")
        self._frames_per_column = -(-length // (COLUMNS * LONGEST_HOP))
        self._frames_done = 0

    def add(self, piece: Piece) -> None:
        parts = piece.parts
        signals = [piece.audio, *parts.stems.values()]
        if not self.names:
            self.names = ["input", *parts.stems]
            self._channel = int(piece.audio.std(-1, correction=0).argmax()) if len(piece.audio) > 1 else 0
            self.channels = [len(x) for x in signals]
            self.peaks = torch.zeros(len(signals), COLUMNS, device="cpu")
            self._tails = torch.zeros(sum(self.channels), TAIL, device="cpu")
            self._bels = torch.full((len(signals), COLUMNS, ROWS), -torch.inf, device="cpu")
            self._energies = torch.zeros(len(signals), dtype=torch.float64, device="cpu")
        self.curves = self.curves or parts.curves
        self.misfits.append(block_errors(parts.misfit, self.rate, self.length))

        cell = max(1, self.length // (4 * COLUMNS))
        sizes = torch.stack([_peaks(x, cell) for x in signals]).cpu()
        columns = (piece.start + cell * indices(sizes.shape[1], sizes)) * COLUMNS // self.length
        self.peaks.scatter_reduce_(1, columns.expand_as(sizes), sizes, "amax")
        self._add_spectra(signals, piece.start, sizes.amax(1).tolist())
        self._keep_excerpt([x[min(self._channel, len(x) - 1)] for x in signals], piece)

    def _add_spectra(self, signals: list[Tensor], start: int, peaks: list[float]) -> None:
        """Take every frame that ends in this piece. Those that begin before it use the tail of the last."""
        length, tails = signals[0].shape[-1], self._tails.split(self.channels)
        # Squares are taken at unit level, where they neither overflow nor vanish.
        levels = [max(LEAST, peak, float(tail.abs().max())) for peak, tail in zip(peaks, tails, strict=True)]
        joined = signals[0].new_empty(len(self._tails), TAIL + length + FRAME)
        joined[:, :TAIL].copy_(torch.cat([tail / level for tail, level in zip(tails, levels, strict=True)]))
        joined[:, -FRAME:].zero_()
        bodies = joined[:, TAIL:-FRAME].split(self.channels)
        for signal, level, body in zip(signals, levels, bodies, strict=True):
            torch.mul(signal, 1 / level, out=body)
        self._tails = torch.cat([self._tails, torch.cat([x[:, -TAIL:] for x in signals]).cpu()], 1)[:, -TAIL:]
        squares = self._energies.new_tensor(levels).square()
        self._energies += torch.stack([x.norm(dim=1).square().mean() for x in bodies]).cpu() * squares

        total = COLUMNS * self._frames_per_column
        hop, stop = self.length / total, start + length
        upto = total if stop == self.length else max(self._frames_done, int((stop - FRAME // 2) / hop))
        numbers, self._frames_done = np.arange(self._frames_done, upto), upto
        if len(numbers):
            firsts = ((numbers + 0.5) * hop).astype("i8") - FRAME // 2 - start + TAIL
            columns = numbers // self._frames_per_column
            powers = _greatest_powers(joined, firsts, columns - columns[0]).split(self.channels, 1)
            powers = torch.stack([x.amax(1) if x.shape[1] > 1 else x[:, 0] for x in powers])
            bels = powers.clamp_(min=LEAST).log10_().cpu().add_(squares.log10().float()[:, None, None])
            own = self._bels[:, columns[0] : columns[-1] + 1]
            torch.maximum(own, bels, out=own)

    def _keep_excerpt(self, signals: list[Tensor], piece: Piece) -> None:
        events = piece.parts.events
        if piece.start == 0 or (events and not self._heard_pulses):
            self._heard_pulses = bool(events)
            kept = min(round(EXCERPT_S * self.rate), EXCERPT_SAMPLES // len(signals))
            first = round((events[0].time_s - 1) * self.rate) - piece.start if events else 0
            first = max(0, min(first, piece.audio.shape[-1] - kept))
            self.excerpt_start = piece.start + first
            self.excerpt = torch.stack([x[first : first + kept] for x in signals]).cpu()

    def mean_squares(self) -> list[float]:
        """Of each signal, over its samples and channels."""
        return (self._energies / self.length).tolist()

    def shades(self) -> Tensor:
        """(n_signals, ROWS, COLUMNS) levels from 0 to 1, on one scale for all signals, with the highs at the top."""
        top = max(float(self._bels.amax()), 2 * math.log10(LEAST))
        return (self._bels - top).mul_(10 / RANGE_DB).add_(1).clamp_(min=0).flip(2).mT

    def spectrograms(self, *narrowings: int) -> list[Image.Image]:
        """The shades in colour; and then again for each narrowing, with that many columns made one."""
        shades = self.shades().mT.mul_(255).numpy().astype("u1")
        sheets = [shades, *(shades.reshape(len(shades), -1, count, ROWS).max(2) for count in narrowings)]
        pictures = [Image.fromarray(x).transpose(Image.Transpose.TRANSPOSE) for sheet in sheets for x in sheet]
        for picture in pictures:
            picture.putpalette(_colours())
        return pictures

    def playable(self) -> Tensor:
        """The excerpts, all scaled by one factor to peak just under full scale."""
        return 0.9 * self.excerpt / self.excerpt.abs().max().clamp(min=1e-30)


def _peaks(signal: Tensor, cell: int) -> Tensor:
    """The greatest magnitude on any channel in each run of samples, of which the last may be shorter."""
    whole = signal.shape[-1] // cell * cell
    runs = [signal[:, :whole].reshape(len(signal), -1, cell), signal[:, None, whole:]]
    sizes = torch.cat([torch.maximum(x.amax(2), -x.amin(2)) for x in runs if x.numel()], 1)
    return sizes.amax(0) if len(sizes) > 1 else sizes[0]


def _greatest_powers(rows: Tensor, firsts: np.ndarray, columns: np.ndarray) -> Tensor:
    """(n_columns, n_rows, ROWS) over each column's frames, which begin at `firsts` in every row."""
    window, frames = fade(FRAME, FRAME - LONGEST_HOP, rows), rows.flatten().unfold(0, FRAME, 1)
    starts = torch.as_tensor(firsts[:, None] + rows.shape[1] * np.arange(len(rows)), device=rows.device)
    greatest, count = rows.new_zeros(columns[-1] + 1, len(rows) * FRAME), chunk_rows(2 * len(rows) * FRAME, rows)
    for own, places in zip(starts.split(count), torch.as_tensor(columns, device=rows.device).split(count), strict=True):
        squares = torch.view_as_real(torch.fft.rfft(frames.index_select(0, own.flatten()).mul_(window))).square_()
        # Every other sum is a power. Taking all of them is faster than striding.
        powers = (squares.flatten(1)[:, 1:-1] + squares.flatten(1)[:, 2:]).view(len(own), -1)
        greatest.scatter_reduce_(0, places[:, None].expand_as(powers), powers, "amax")
    return greatest.view(-1, len(rows), FRAME)[..., 1::2]


@cache
def _colours() -> bytes:
    """Red, green and blue for each of 256 shades."""
    places = np.linspace(0, 255, len(PALETTE))
    return (
        np.stack([np.interp(np.arange(256), places, x) for x in zip(*PALETTE, strict=True)], 1).astype("u1").tobytes()
    )
