"""Propose pulses: a matched filter over the whole signal, whitened against the local background."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import fast_size, frame, overlap_add, sine_window
from sepkit.dsp.tensors import chunk_rows, indices, power, tiny
from sepkit.pulses import background
from sepkit.pulses.fits import Fits
from sepkit.pulses.templates import Templates


def whitening(signal: Tensor, rate: int) -> tuple[Tensor, Tensor, int]:
    """Half-overlapped Hann spectra of a signal, each frame's whitening response, and the hop."""
    size = background.frame_size(rate)
    window = background.hann(size, signal)
    spectra = torch.fft.rfft(frame(signal, size, size // 2) * window)
    response = torch.fft.rfft(background.predictor(power(spectra)), size)
    return spectra.mul_((3 * size / 8) ** 0.5), response, size // 2


def correlate(signal: Tensor, waves: Tensor) -> Tensor:
    """(n_kinds, length) inner products of each wave, starting at each sample, with the signal."""
    length, span = signal.shape[-1], waves.shape[-1]
    size = fast_size(max(2048, 4 * span))
    hop = size - span
    blocks = torch.fft.rfft(functional.pad(signal, (0, span + -length % hop)).unfold(-1, size, hop))
    product = torch.fft.rfft(waves, size).conj().resolve_conj()[:, :, None] * blocks
    return torch.fft.irfft(product.sum(1) if len(signal) > 1 else product[:, 0], size)[..., :hop].flatten(1)[:, :length]


def peaks(values: Tensor, radius: int = 1) -> Tensor:
    """Where a series, or each of (n, length) series, is the largest within `radius` places."""
    return values == functional.max_pool1d(values[None], 2 * radius + 1, 1, radius)[0]


def scan(signal: Tensor, templates: Templates, *, spacing: int, least_z: float) -> Fits:
    """The peaks of the whitened matched filter, in order of time, with z²/2 as their evidence.

    Args:
        signal: (n_channels, length), with channels that are about uncorrelated.
        templates: The kinds to look for; only positive gains count.
        spacing: Samples within which only the highest peak is proposed.
        least_z: Least height of a peak, in standard errors.
    """
    size = background.frame_size(templates.rate)
    grid = math.lcm(spacing, size // 2)
    margin = grid * math.ceil((2 * size + templates.length + spacing) / grid)
    step = max(8 * margin, chunk_rows(len(signal), signal) // grid * grid)
    parts = []
    for start in range(0, signal.shape[-1], step):
        first = max(0, start - margin)
        found = _scan(signal[:, first : start + step + margin], templates, spacing, least_z)
        time = found.time + first
        parts.append(
            replace(found, time=time, rival_time=time)[(time.round() >= start) & (time.round() < start + step)]
        )
    return Fits.joined(parts)


def _scan(signal: Tensor, templates: Templates, spacing: int, least_z: float) -> Fits:
    length, lead = signal.shape[-1], templates.lead
    spectra, response, hop = whitening(signal, templates.rate)
    precision = power(response)
    # Windowing again keeps a quiet frame's great precision off the loud sound at its edge.
    window = sine_window(2 * hop, signal).square()
    weighted = overlap_add(torch.fft.irfft(spectra * precision, 2 * hop).mul_(window), hop, length)
    match = correlate(functional.pad(weighted, (lead, -length % spacing)), templates.waves)
    cells = match[:, : length + -length % spacing].unflatten(-1, (-1, spacing))

    # A long template's power is averaged onto the frames' coarser bins through its autocorrelation.
    lags = torch.fft.irfft(power(torch.fft.rfft(templates.waves, 2 * max(templates.length, hop))))
    shape = torch.fft.rfft(torch.cat([lags[..., :hop], lags[..., -hop:]], -1)).real / hop
    shape[..., ::hop] /= 2
    norm = torch.einsum("ctf,kcf->kt", precision, shape).clamp_(min=tiny(shape))
    place = (indices(cells.shape[1], cells) * spacing + spacing // 2 + templates.reach(0.5)).clamp_(max=length - 1)
    before = place // hop
    share = window.square().view(2, hop).index_select(1, place - before * hop)
    norm = (norm.index_select(1, before) * share[1]).addcmul_(norm.index_select(1, before + 1), share[0])

    heights = functional.max_pool1d(cells.flatten(1), spacing) * norm.rsqrt()
    best = heights.amax(0)
    cell = (peaks(best) & (best > least_z)).nonzero()[:, 0]
    kind = heights[:, cell].argmax(0)
    sample = cell * spacing + cells[kind, cell].argmax(-1)
    offset, top = summit(*(match[kind, (sample + step).clamp(0, match.shape[1] - 1)] for step in (-1, 0, 1)))
    found = Fits.at(sample.double() + offset, kind, top / norm[kind, cell])
    return replace(found, evidence=top * found.gain / 2, gain_variance=1 / norm[kind, cell])


def summit(left: Tensor, middle: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Offset and height of the parabola's peak through three neighbouring values."""
    bend = (2 * middle - left - right).clamp(min=tiny(middle))
    offset = ((right - left) / (2 * bend)).clamp(-0.5, 0.5)
    return offset, middle + offset * (right - left) / 4
