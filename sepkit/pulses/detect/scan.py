"""Propose pulses: a matched filter over the whole signal, whitened against the local background."""

import itertools
import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import fast_size, frame, overlap_add, sine_window
from sepkit.dsp.ragged import Ragged, Signals, each
from sepkit.dsp.tensors import chunk_rows, indices, power, threaded_rows, tiny, unit
from sepkit.pulses import background
from sepkit.pulses.fits import Fits
from sepkit.pulses.templates import Bank


def whitening(signal: Tensor, rate: int) -> tuple[Tensor, Tensor, int]:
    """Half-overlapped Hann spectra of a signal, each frame's whitening response, and the hop."""
    size = background.frame_size(rate)
    window = background.hann(size, signal)
    spectra = torch.fft.rfft(frame(signal, size, size // 2) * window)
    response = torch.fft.rfft(background.predictor(power(spectra)), size)
    return spectra.mul_((3 * size / 8) ** 0.5), response, size // 2


def correlate(signal: Tensor, waves: Tensor) -> Tensor:
    """(..., n_kinds, length) inner products of (..., n_kinds, n_channels, n) waves, starting at each sample."""
    length, span = signal.shape[-1], waves.shape[-1]
    size = fast_size(max(2048, 4 * span))
    hop = size - span
    blocks = torch.fft.rfft(functional.pad(signal, (0, span + -length % hop)).unfold(-1, size, hop))
    product = torch.fft.rfft(waves, size).conj().resolve_conj()[..., None, :] * blocks[..., None, :, :, :]
    product = product.sum(-3) if signal.shape[-2] > 1 else product.squeeze(-3)
    return torch.fft.irfft(product, size)[..., :hop].flatten(-2)[..., :length]


def peaks(values: Tensor, radius: int = 1) -> Tensor:
    """Where a series, or each of (n, length) series, is the largest within `radius` places."""
    return values == functional.max_pool1d(values[None], 2 * radius + 1, 1, radius)[0]


def scan(signals: Signals, bank: Bank, *, spacing: int, least_z: float) -> Fits:
    """The peaks of the whitened matched filter, in order of time, with z²/2 as their evidence.

    Args:
        signals: (n_channels, length) each, with channels that are about uncorrelated.
        bank: The kinds to look for in each; only positive gains count.
        spacing: Samples within which only the highest peak is proposed.
        least_z: Least height of a peak, in standard errors.
    """
    size, (count, n_channels, longest) = background.frame_size(bank.own[0].rate), signals.samples.shape
    grid, most = math.lcm(spacing, size // 2), threaded_rows(n_channels, signals.samples)
    margin = grid * math.ceil((2 * size + bank.waves.shape[-1] + spacing) / grid)
    step, together, parts = max(8 * margin, most // grid * grid), max(1, most // longest), []
    for owner, start in itertools.product(range(0, count, together), range(0, longest, step)):
        own, first, stop = slice(owner, owner + together), max(0, start - margin), start + step + margin
        lengths = tuple(max(1, min(stop, length) - first) for length in signals.lengths[own])
        found = _scan(Signals(signals.samples[own, :, first:stop], lengths), Bank(bank.own[own]), spacing, least_z)
        found = replace(found, time=(time := found.time + first), rival_time=time, owner=found.owner + owner)
        parts.append(found[(time.round() >= start) & (time.round() < start + step)])
    return replace(Fits.joined(parts), count=count)


def _scan(signals: Signals, bank: Bank, spacing: int, least_z: float) -> Fits:
    length, lead = signals.samples.shape[-1], bank.own[0].lead
    spectra, response, hop = whitening(signals.samples, bank.own[0].rate)
    precision = power(response)
    # Windowing again keeps a quiet frame's great precision off the loud sound at its edge.
    window = sine_window(2 * hop, precision).square()
    weighted = signals.like(overlap_add(torch.fft.irfft(spectra * precision, 2 * hop).mul_(window), hop, length))
    match = correlate(functional.pad(weighted.samples, (lead, -length % spacing)), bank.waves)
    cells = match[..., : length + -length % spacing].unflatten(-1, (-1, spacing))

    # A long template's power is averaged onto the frames' coarser bins through its autocorrelation.
    lags = torch.fft.irfft(power(torch.fft.rfft(bank.waves, fast_size(2 * max(bank.waves.shape[-1], hop)))))
    shape = torch.fft.rfft(torch.cat([lags[..., :hop], lags[..., -hop:]], -1)).real / hop
    shape[..., ::hop] /= 2
    norm = (shape.transpose(1, 2) @ precision.mT).sum(1).clamp_(min=tiny(shape))
    starts, ends = indices(cells.shape[2], cells) * spacing, signals.ends[:, None, None]
    # Whitening may leave only a template's onset, and a norm that is too high would hide a pulse for good.
    lags = each([[[[0]], [[spacing // 2 + x.reach(0.5)]]] for x in bank.own], starts).movedim(1, 0)
    place = (starts + lags).minimum(ends - 1)
    before, norm = (place // hop).expand(2, *cells.shape[:3]), norm.expand(2, *norm.shape)
    late, early = window.square().view(2, hop)[:, place % hop]
    norm = (norm.gather(3, before) * early).addcmul_(norm.gather(3, before + 1), late).amin(0)

    heights = (functional.max_pool1d(cells.flatten(2), spacing) * norm.rsqrt()).masked_fill_(starts >= ends, 0)
    best = heights.amax(1)
    owner, cell = (peaks(best) & (best > least_z)).nonzero().unbind(1)
    kind = heights[owner, :, cell].argmax(1)
    sample, norm = cell * spacing + cells[owner, kind, cell].argmax(-1), norm[owner, kind, cell]
    offset, top = summit(*match[owner, kind, (sample + indices(3, sample)[:, None] - 1).clamp(0, match.shape[-1] - 1)])
    found = Fits.at(sample.double() + offset, kind, top / norm, Ragged(owner, len(signals)))
    return replace(found, evidence=top * found.gain / 2, gain_variance=1 / norm)


def summit(left: Tensor, middle: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Offset and height of the parabola's peak through three neighbouring values."""
    bend = (2 * middle - left - right).clamp(min=tiny(middle))
    offset = ((right - left) / (2 * bend)).clamp(-0.5, 0.5)
    return offset, middle + offset * (right - left) / 4


def compare(snippets: Tensor, most_lag: int, own_lag: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """(..., n, n) best correlation of each snippet (row) with each other (column), and the row's delay.

    `own_lag` gives each of the leading entries a bound of its own.
    """
    size = fast_size(snippets.shape[-1] + most_lag + 2)
    spectra, best, lags = torch.fft.rfft(unit(snippets), size), [], []
    beyond = (indices(2 * most_lag + 1, snippets) - most_lag).abs() > (
        most_lag if own_lag is None else own_lag[..., None, None, None]
    )
    for rows in spectra.split(max(1, 2 * chunk_rows(1, snippets) // spectra.numel()), -2):
        cross = torch.fft.irfft(rows[..., None, :] * spectra.conj()[..., None, :, :], size)
        cross = torch.cat([cross[..., -most_lag - 1 :], cross[..., : most_lag + 2]], -1)
        place = cross[..., 1:-1].masked_fill(beyond, -torch.inf).argmax(-1, keepdim=True)
        fraction, top = summit(*cross.gather(-1, place + indices(3, place)).unbind(-1))
        best.append(top.clamp(max=1))
        lags.append(place[..., 0] + fraction - most_lag)
    return torch.cat(best, -2), torch.cat(lags, -2)
