"""The background as a locally autoregressive process: its fit, its whitening filter and its likelihood."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import blur, fast_size
from sepkit.dsp.tensors import indices, power, ramp

WINDOW_S = 0.032
ORDER = 32
DYNAMIC_RANGE = 1e-6
"""A model's valleys lie at most this far below its mean power; float32 resolves no more."""
SILENCE = 1e-12
"""Least power, for signals scaled to a peak near 1."""
CELL_S = 0.0005
MOST_MISSING = 64
FEW_ROWS = 2000
"""Times the order."""


@cache
def _cosines(n_bins: int, order: int, device: torch.device) -> Tensor:
    """The first rows of the inverse real DFT, in float64, which keeps the autocorrelation positive definite."""
    bins, lags = (torch.arange(n, dtype=torch.float64, device=device) for n in (n_bins, order + 1))
    table = torch.cos(lags[:, None] * bins * (torch.pi / (n_bins - 1))) / (n_bins - 1)
    table[:, :: n_bins - 1] /= 2
    return table


def predictor(periodogram: Tensor, order: int = ORDER) -> Tensor:
    """(..., order + 1) taps that turn the process into white noise of variance 1 (Levinson 1947).

    Args:
        periodogram: (..., n_bins) power, scaled so that white noise of variance 1 has power 1.
    """
    return _taps(periodogram.reshape(-1, periodogram.shape[-1]), order).unflatten(0, periodogram.shape[:-1])


def _taps(periodograms: Tensor, order: int) -> Tensor:
    lags = _cosines(periodograms.shape[1], order, periodograms.device) @ periodograms.double().T
    level = lags[0] * (1 + DYNAMIC_RANGE) + SILENCE
    lags.div_(level)[0] = 1
    # The recursion takes the least arithmetic, but for a few rows it is all overhead.
    taps = _by_recursion(lags) if len(level) * order > FEW_ROWS else _by_factoring(lags)
    return taps.mul_(level.rsqrt_()).T.to(periodograms.dtype, memory_format=torch.contiguous_format)


def _by_recursion(lags: Tensor) -> Tensor:
    """Levinson's recursion in Schur's form, which needs no sums, on (order + 1, n) normalised autocorrelations.

    The taps so far and the correlations that they leave obey one recursion and lie at different lags, so one
    array holds both. Where they meet, it holds 1 plus the error.
    """
    order, backward = len(lags) - 1, functional.pad(lags, (0, 0, len(lags) - 1, 0))
    meeting, one = backward[order].fill_(2), lags.new_ones(())
    forward, spare = ((x, x.unbind()) for x in (lags, torch.empty_like(lags)))
    for k, delayed in enumerate(reversed(backward.unfold(0, order + 1, 1)[:order].mT.unbind())):
        reflection = forward[1][k + 1] / (one - meeting)
        torch.addcmul(forward[0], delayed, reflection, out=spare[0])
        delayed.addcmul_(forward[0], reflection)
        forward, spare = spare, forward
    return forward[0].mul_((meeting - 1).rsqrt_())


def _by_factoring(lags: Tensor) -> Tensor:
    """The same taps, as the last column of the inverse Cholesky factor of each Toeplitz matrix."""
    toeplitz = torch.cat([lags.flip(0), lags[1:]]).T.unfold(1, len(lags), 1).flip(1)
    last = torch.eye(len(lags), dtype=lags.dtype, device=lags.device)[:, -1:]
    factor = torch.linalg.cholesky_ex(toeplitz, upper=True).L
    return torch.linalg.solve_triangular(factor, last, upper=True)[..., 0].T.flip(0)


def frame_size(rate: int, least: float = 0) -> int:
    """Samples over which the background is taken to be steady."""
    return fast_size(max(0.9 * WINDOW_S * rate, 4 * ORDER, least))


def hann(size: int, like: Tensor) -> Tensor:
    """A Hann window of energy 1."""
    return torch.sin((ramp(size, like) + 0.5) * (torch.pi / size)).square() * (8 / 3 / size) ** 0.5


def fit(segments: Tensor, window: Tensor, order: int = ORDER) -> Tensor:
    """The `predictor` of each segment's windowed beginning."""
    return predictor(power(torch.fft.rfft(segments[..., : len(window)] * window)), order)


def local_variance(white: Tensor, cell: int) -> Tensor:
    """(..., n_cells) power of a whitened signal over about four cells.

    Voiced speech and crackle are driven by bursts, and this is what lets a fit lean on the quiet between.
    """
    return blur(white.unflatten(-1, (-1, cell)).norm(dim=-1).square_().div_(cell), 3)


@dataclass(frozen=True)
class Gaps:
    """The missing samples of some segments, which a fit may set to whatever suits it best.

    Attributes:
        index: (..., n) their positions, padded to a common count.
        real: Which of those are not padding.
    """

    index: Tensor
    real: Tensor

    @classmethod
    def of(cls, missing: Tensor) -> Gaps:
        """Of a segment with very many, only those nearest its middle count."""
        size = missing.shape[-1]
        count = max(1, min(MOST_MISSING, int(missing.sum(-1).max())))
        nearness, index = (missing * (size - (indices(size, missing) - size * 2 // 5).abs())).topk(count)
        return cls(index, nearness > 0)

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, rows: Tensor) -> Gaps:
        return Gaps(self.index[rows], self.real[rows])

    def fill(self, whitened: Tensor, response: Tensor) -> Tensor:
        """The changes to the missing samples that leave (..., n_rows, n_bins) whitened spectra least."""
        index = self.index.expand(*response.shape[:-1], -1)
        lags = torch.fft.irfft(power(response).to(response.dtype))
        apart = (self.index[..., :, None] - self.index[..., None, :]).abs().flatten(-2)
        gram = lags.gather(-1, apart.expand(*index.shape[:-1], -1)).unflatten(-1, (index.shape[-1], -1))
        gram *= self.real[..., :, None] & self.real[..., None, :]
        gram.diagonal(dim1=-2, dim2=-1).copy_(lags[..., :1] * (1 + 1e-5))
        pull = torch.fft.irfft(whitened * response.conj()[..., None, :])
        pull = pull.gather(-1, index[..., None, :].expand(*pull.shape[:-1], -1)) * self.real[..., None, :]
        return -torch.linalg.solve_ex(gram, pull.mT).result.mT

    def interpolate(self, segments: Tensor, window: Tensor) -> Tensor:
        """Move the missing samples to their likeliest values (Janssen, Veldhuis and Vries 1986)."""
        taps = segments.new_tensor([1.0, -1.9, 0.92]).expand(
            *segments.shape[:-1], -1
        )  # any smooth curve will do to start
        for attempt in range(3):
            response = torch.fft.rfft(fit(segments, window) if attempt else taps, segments.shape[-1])
            change = self.fill((torch.fft.rfft(segments) * response)[..., None, :], response)
            segments = segments.scatter_add(-1, self.index.expand_as(change[..., 0, :]), change[..., 0, :])
        return segments
