"""Change the sample rate, at a cost that does not depend on what the two rates have in common."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import fast_size
from sepkit.dsp.tensors import chunk_rows, indices

CUTOFF, EDGE = 0.97, 0.008
"""The low-pass filter's half-amplitude point and the width of its Gaussian edge, over the lower Nyquist frequency."""
REACH = 192
"""Samples at the lower rate after which that filter has died away."""
OVERSAMPLING = 3
SPLINE = (
    (1, -5, 10, -10, 5, -1),
    (26, -50, 20, 20, -20, 5),
    (66, 0, -60, 0, 30, -10),
    (26, 50, 20, -20, -20, 10),
    (1, 5, 10, 10, 5, -5),
    (0, 0, 0, 0, 0, 1),
)
"""120 times the quintic B-spline: for each of six neighbours, a polynomial in the fraction of a sample."""


def resample(signal: Tensor, rate: int, new_rate: int) -> Tensor:
    """Band-limited change of rate along the last axis, with no delay.

    An FFT filters and oversamples, and a spline reads that at the new instants (Unser 1999).
    """
    if rate == new_rate:
        return signal
    count, ratio = -(-signal.shape[-1] * new_rate // rate), rate / new_rate
    margin = math.ceil(REACH * max(ratio, 1))
    rows = functional.pad(signal.flatten(0, -2) if signal.ndim > 1 else signal[None], (margin, margin + 1))
    step = max(8 * margin, chunk_rows(8 * len(rows), rows))
    parts = [rows[:, :0]]
    for first in range(0, count, outputs := math.ceil(step / ratio)):
        times = (indices(min(outputs, count - first), rows) + first).double() * ratio
        start = math.floor(first * ratio)
        piece = rows[:, start : start + math.ceil(len(times) * ratio) + 2 * margin + 1]
        parts.append(_read_at(piece, times + (margin - start), min(1, 1 / ratio)))
    return torch.cat(parts, -1).reshape(*signal.shape[:-1], count)


def _read_at(rows: Tensor, times: Tensor, band: float) -> Tensor:
    """The lowest `band` of the rows' spectrum, at times in samples that lie well inside them."""
    size = fast_size(rows.shape[-1])
    fine = fast_size(OVERSAMPLING * band * size)
    spectra = torch.fft.rfft(rows, size, norm="forward")[:, : math.ceil(band * size / 2)]
    bins = indices(spectra.shape[-1], rows).to(rows.dtype)
    response = torch.erfc((bins * (2 / size / band) - CUTOFF) / (EDGE * 2**0.5)) / (240 * torch.sinc(bins / fine) ** 6)
    knots, times = torch.fft.irfft(spectra * response, fine, norm="forward"), times * (fine / size)
    whole = times.floor()
    weights = rows.new_tensor(SPLINE) @ torch.linalg.vander((times - whole).to(rows.dtype), N=6).T
    total, whole = rows.new_zeros(len(rows), len(times)), whole.long() - 2
    for shift, weight in enumerate(weights):
        total.addcmul_(knots[:, shift:].gather(1, whole.expand_as(total)), weight)
    return total
