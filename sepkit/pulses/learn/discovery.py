"""Guess at templates when there is no example: look for a short sound that recurs."""

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import cut_at, cut_between, overlap_add
from sepkit.dsp.tensors import indices, ramp, tiny
from sepkit.pulses.detect.scan import peaks, whitening
from sepkit.pulses.examples.reading import compare, onset
from sepkit.pulses.templates import Templates

MOST_CLICKS = 160
N_SEEDS = 3
N_AVERAGED = 5
APART_S = 0.3
"""A voice repeats its own glottal pulse, but not for this long."""


def clickiness(audio: Tensor, rate: int) -> tuple[Tensor, int]:
    """Power of the locally whitened (..., length) audio per millisecond, and that cell's size."""
    spectra, response, hop = whitening(audio, rate)
    white = overlap_add(torch.fft.irfft(spectra * response, 2 * hop), hop, audio.shape[-1])
    cell = max(4, rate // 1000)
    return functional.pad(white, (0, -white.shape[-1] % cell)).unflatten(-1, (-1, cell)).square().amax(-1), cell


def seeds(audio: Tensor, rate: int) -> list[Templates]:
    """A few one-kind templates, each the mean of clicks in (length,) audio that resemble each other."""
    levels, cell = clickiness(audio, rate)
    found = (peaks(levels, 2) & (levels > 16)).nonzero()[:, 0]
    if len(found) <= N_AVERAGED:
        return []
    # Clicks that rise out of quiet show their shape best.
    energy = cut_at(audio, (found - 3) * cell, 6 * cell).view(-1, 6, cell).var(-1)
    before = energy[:, :2].mean(1) + 1e-4 * energy.mean(1) + tiny(audio)
    best = (levels[found].log() + (energy[:, 3:].mean(1) / before).log()).topk(min(MOST_CLICKS, len(found))).indices
    starts, before = (found[best] - 1) * cell, before[best]
    similarity, lags = compare(cut_at(audio.diff(prepend=audio[:1]), starts, 5 * cell), cell)
    similarity *= (starts[:, None] - starts).abs() > APART_S * rate
    likeness, members = similarity.topk(N_AVERAGED, 0)
    merit, guesses = likeness.mean(0), []
    for _ in range(N_SEEDS):
        seed = int(merit.argmax())
        if merit[seed] < 0.6:
            break
        own = members[:, seed]
        snippets = cut_between(audio, starts[own].double() + lags[own, seed] - 3 * cell, 10 * cell)
        snippets -= snippets[:, : 2 * cell].mean(1, keepdim=True)
        weight = snippets.norm(dim=1) / before[own]
        mean = weight @ snippets / (weight.sum() + tiny(weight))
        blank = Templates(mean[None, None], ("pulse",), rate)
        start = 2 * cell + onset(mean[2 * cell : 7 * cell]) - blank.lead
        place = ramp(blank.lead + 4 * cell, audio) - blank.lead
        taper = (place / cell * 2 + 2).clamp(0, 1) * (2 - place / cell / 2).clamp(0, 1)
        guesses.append(Templates(cut_at(mean[None], indices(1, mean) + start, len(taper)) * taper, blank.names, rate))
        merit = merit * (similarity[:, seed] < 0.85 * merit[seed])
        merit[seed] = 0
    return guesses
