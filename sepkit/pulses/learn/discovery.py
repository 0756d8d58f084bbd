"""Guess at templates when there is no example: look for a short sound that recurs."""

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import SINC_REACH, delay, fast_size, overlap_add
from sepkit.dsp.lockstep import batched
from sepkit.dsp.ragged import Ragged, Signals, signal_key
from sepkit.dsp.tensors import indices, tiny
from sepkit.pulses.detect.scan import compare, peaks, whitening
from sepkit.pulses.examples.reading import onset
from sepkit.pulses.templates import Templates

MOST_CLICKS = 160
N_SEEDS = 3
N_AVERAGED = 5
APART_S = 0.3
"""A voice repeats its own glottal pulse, but not for this long."""


def clickiness(audio: Signals, rate: int) -> tuple[Tensor, int]:
    """Power of the locally whitened audio per millisecond, and that cell's size."""
    spectra, response, hop = whitening(audio.samples, rate)
    white = audio.like(overlap_add(torch.fft.irfft(spectra * response, 2 * hop), hop, audio.samples.shape[-1])).samples
    cell = max(4, rate // 1000)
    return functional.pad(white, (0, -white.shape[-1] % cell)).unflatten(-1, (-1, cell)).square().amax(-1), cell


def _cut(audio: Signals, starts: Tensor, size: int) -> Tensor:
    """(n_recordings, n, size) excerpts of one channel."""
    owner = indices(len(audio), starts)[:, None].expand_as(starts)
    return audio.cut(owner.flatten(), starts.flatten(), size).view(*starts.shape, size)


def _clicks(audio: Signals, rate: int) -> tuple[Tensor, Tensor, Tensor, int]:
    """(n_recordings, n) starts of the best clicks, the power before them, and which are real; and a cell's size."""
    levels, cell = clickiness(audio, rate)
    owner, found = (peaks(levels[:, 0], 2) & (levels[:, 0] > 16)).nonzero().unbind(1)
    # Clicks that rise out of quiet show their shape best.
    energy, rows = audio.cut(owner, (found - 3) * cell, 6 * cell).view(-1, 6, cell), Ragged(owner, len(audio))
    energy = (energy - energy.mean(-1, keepdim=True)).square().mean(-1)
    before = energy[:, :2].mean(1) + 1e-4 * energy.mean(1) + tiny(energy)
    merit = rows.padded((levels[owner, 0, found] * energy[:, 3:].mean(1) / before).log(), -torch.inf, N_AVERAGED)
    best = merit.topk(min(MOST_CLICKS, merit.shape[1])).indices
    starts, before = (rows.padded(x, 1, N_AVERAGED).gather(1, best) for x in ((found - 1) * cell, before))
    return starts, before, (best < rows.sizes[:, None]) & (rows.sizes[:, None] > N_AVERAGED), cell


@batched(signal_key)
def seeds(channels: list[Tensor], *, rate: int) -> list[list[Templates]]:
    """A few one-kind templates, each the mean of clicks in (1, length) audio that resemble each other."""
    starts, before, real, cell = _clicks(audio := Signals.of(channels), rate)
    similarity, lags = compare(_cut(audio, starts - 1, 5 * cell + 1).diff(), cell)
    similarity *= ((starts[..., None] - starts[:, None]).abs() > APART_S * rate) & real[..., None] & real[:, None]
    likeness, members = similarity.topk(N_AVERAGED, 1)
    merit, chosen, merits = likeness.mean(1), [], []
    for _ in range(N_SEEDS):
        top, seed = merit.max(1, keepdim=True)
        chosen.append(seed)
        merits.append(top)
        merit = (merit * (similarity.take_along_dim(seed[..., None], 2)[..., 0] < 0.85 * top)).scatter(1, seed, 0)
    own = members.take_along_dim(seed := torch.cat(chosen, 1)[:, None], 2)
    lags = lags.take_along_dim(seed, 2).gather(1, own).flatten(1)
    starts, before = (x.gather(1, own.flatten(1)) for x in (starts, before))
    size = fast_size(10 * cell + 2 * SINC_REACH)
    snippets = torch.fft.rfft(_cut(audio, starts + lags.floor().long() - 3 * cell - SINC_REACH, size))
    snippets = torch.fft.irfft(snippets * delay(lags.floor() - lags, size), size).narrow(-1, SINC_REACH, 10 * cell)
    snippets = snippets - snippets[..., : 2 * cell].mean(-1, keepdim=True)
    weight = (snippets.norm(dim=-1) / before).view(*own.shape, 1)
    means = (weight * snippets.view(*own.shape, -1)).sum(1) / (weight.sum(1) + tiny(weight))
    lead = Templates(means, (), rate).lead
    place = indices(lead + 4 * cell, means) - lead
    taper = ((place / cell * 2 + 2).clamp(0, 1) * (2 - place / cell / 2).clamp(0, 1)).to(means)
    place = place + 2 * cell + onset(means[..., 2 * cell : 7 * cell])[..., None]
    waves = means.gather(-1, place.clamp(0, 10 * cell - 1)) * (taper * (place >= 0) * (place < 10 * cell))
    good = torch.cat(merits, 1) >= 0.6
    guesses = iter(waves[good][:, None, None].unbind())
    return [[Templates(next(guesses), ("pulse",), rate) for _ in range(count)] for count in good.sum(1).tolist()]
