"""A picture and an excerpt of every signal in a separation, gathered block by block in bounded memory."""

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import cut_at, fade
from sepkit.dsp.metrics import block_errors
from sepkit.dsp.tensors import indices
from sepkit.pipeline.streaming import Piece

COLUMNS, ROWS = 960, 128
RANGE_DB = 75.0
FRAME = 2 * ROWS
LONGEST_HOP = FRAME * 5 // 8
"""Frames this far apart, each tapered over the rest of its length, lose at most 6 dB of a click between them."""
FRAMES_AT_ONCE = 1024
"""Few enough to stay in the processor's cache."""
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
        self.peaks = self.excerpt = self._powers = self._energies = torch.zeros(0, device="cpu")
        self._frames_per_column = -(-length // (COLUMNS * LONGEST_HOP))
        self._frames_done = 0
        self._tails: list[Tensor] = []

    def add(self, piece: Piece) -> None:
        parts = piece.parts
        signals = [piece.audio, *parts.stems.values()]
        if not self.names:
            self.names, self._channel = ["input", *parts.stems], int(piece.audio.std(-1, correction=0).argmax())
            self.channels, self._tails = [len(x) for x in signals], [x[:, :0].cpu() for x in signals]
            self.peaks = torch.zeros(len(signals), COLUMNS, device="cpu")
            self._powers = torch.zeros(len(signals), COLUMNS, ROWS, dtype=torch.float64, device="cpu")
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
        stop, total = start + signals[0].shape[-1], COLUMNS * self._frames_per_column
        hop = self.length / total
        upto = total if stop == self.length else max(self._frames_done, int((stop - FRAME // 2) / hop))
        numbers = self._frames_done + indices(upto - self._frames_done, self.peaks)
        firsts = ((numbers.double() + 0.5) * hop).long() - FRAME // 2 - start + self._tails[0].shape[-1]
        columns, self._frames_done = numbers // self._frames_per_column, upto
        for k, (signal, peak) in enumerate(zip(signals, peaks, strict=True)):
            joined = torch.cat([self._tails[k].to(signal.device), signal], -1)
            peak = max(peak, float(joined[:, : 2 * FRAME].abs().max()))
            self._tails[k] = joined[:, -2 * FRAME :].cpu().clone()
            if peak > 1e-30:  # squares are taken at unit level, where they neither overflow nor vanish
                joined /= peak
                self._energies[k] += float(joined[:, start - stop :].square().sum()) * peak**2 / len(signal)
                if len(firsts):
                    greatest = _greatest_powers(joined, firsts.to(signal.device), columns.to(signal.device))
                    own = self._powers[k, int(columns[0]) :][: len(greatest)]
                    torch.maximum(own, greatest.cpu().double() * peak**2, out=own)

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
        relative = (self._powers / self._powers.max().clamp(min=1e-100)).float().clamp_(min=10 ** (-RANGE_DB / 10))
        return relative.log10_().mul_(10 / RANGE_DB).add_(1).mT.flip(1)

    def spectrograms(self) -> Tensor:
        """(n_signals, ROWS, COLUMNS, 3) the shades in colour."""
        return coloured(self.shades())

    def playable(self) -> Tensor:
        """The excerpts, all scaled by one factor to peak just under full scale."""
        return 0.9 * self.excerpt / self.excerpt.abs().max().clamp(min=1e-30)


def _peaks(signal: Tensor, cell: int) -> Tensor:
    """The greatest magnitude on any channel in each run of samples, of which the last may be shorter."""
    whole = signal.shape[-1] // cell * cell
    runs = [signal[:, :whole].reshape(len(signal), -1, cell), signal[:, None, whole:]]
    return torch.cat([torch.maximum(x.amax(2), -x.amin(2)).amax(0) for x in runs if x.numel()])


def _greatest_powers(signal: Tensor, firsts: Tensor, columns: Tensor) -> Tensor:
    """(n_columns, ROWS) over all channels, and over the frames that begin at `firsts`, from their first column on."""
    window, columns = fade(FRAME, FRAME - LONGEST_HOP, signal), columns - columns[0]
    greatest, count = signal.new_zeros(int(columns[-1]) + 1, ROWS), max(1, FRAMES_AT_ONCE // len(signal))
    for starts, places in zip(firsts.split(count), columns.split(count), strict=True):
        squares = torch.view_as_real(torch.fft.rfft(cut_at(signal, starts, FRAME).mul_(window))).square_()
        powers = (squares[..., 1:, 0] + squares[..., 1:, 1]).amax(1)
        greatest.scatter_reduce_(0, places[:, None].expand_as(powers), powers, "amax")
    return greatest


def coloured(values: Tensor) -> Tensor:
    """Values from 0 to 1 as (..., 3) bytes."""
    table = functional.interpolate(values.new_tensor(PALETTE).T[None], 256, mode="linear", align_corners=True)[0].T
    return functional.embedding((255 * values.clamp(0, 1)).int(), table.to(torch.uint8).contiguous())
