"""Guess at patterns when there is no example: look for starts that are alike."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import blur
from sepkit.dsp.lockstep import batched
from sepkit.dsp.ragged import Signals, stacked
from sepkit.dsp.tensors import indices, unit
from sepkit.pulses.detect.scan import peaks
from sepkit.pulses.learn.patterns import FEWEST, SHARED, SHORTEST, Seed
from sepkit.pulses.series import in_pieces, inside, to_device
from sepkit.pulses.spectrogram import BEFORE, Spectrogram, patches, rises, usual_patches, with_levels

SHORT_SEED, LONG_SEED, N_SEEDS = 20, 56, 3
MOST_ONSETS = 400


@batched(lambda heard: heard.key)
def onsets(heard: list[Spectrogram]) -> list[np.ndarray]:
    """The frames at which something starts, strongest first."""
    own = Signals.of([x.own for x in heard])
    strength, real = own.samples[:, 0].clamp(min=0).square_().sum(1), inside(own)
    strength = blur(strength.where(real, strength.gather(1, own.ends[:, None] - 1))).where(real, -1)
    strength, frames = strength.where(peaks(strength, 5), -1).sort(descending=True, stable=True)
    return [x[x >= 0] for x in frames.where(strength >= 0, -1)[:, :MOST_ONSETS].cpu().numpy()]


def recurring(heard: Spectrogram) -> list[Seed]:
    """A few unlike patterns, short and long, each the median of some starts that are alike.

    A tone fills too few bands to make two starts alike under a voice, so the long ones are sought on ridges too.
    """
    starts, tonal = onsets(heard), _ridges(heard)
    found = [
        usual_patches(heard.levels, _alike(heard, starts, size=size, count=N_SEEDS), size)
        for size in (SHORT_SEED, LONG_SEED)
    ]
    groups = _alike(tonal, onsets(tonal), size=LONG_SEED, count=2)
    found.append(_on_ridges(*(usual_patches(x.levels, groups, LONG_SEED, share=SHARED) for x in (heard, tonal))))
    return [Seed(x, np.zeros(0, int), np.zeros(0)) for own in found for x in own[:, None, None].unbind()]


@batched(lambda heard: heard.key)
@in_pieces(lambda heard: heard.own.numel())
def _ridges(heard: list[Spectrogram]) -> list[Spectrogram]:
    """What stands above the bands beside it, and stays so."""
    levels = Signals.of([x.levels for x in heard])
    ridges = levels.samples - functional.avg_pool1d(levels.samples.mT, 9, 1, 4, count_include_pad=False).mT
    held = functional.max_pool1d(-functional.pad(ridges.clamp(min=0), (0, SHORTEST - 1)), SHORTEST, 1)
    return with_levels(levels.like(held.square() / 4), heard)


@batched(lambda levels, _: (levels.device, levels.shape))
def _on_ridges(levels: list[Tensor], ridges: list[Tensor]) -> list[Tensor]:
    height = stacked(ridges).amax(3, keepdim=True)
    return list((stacked(levels) * (height > 0.3 * height.amax(2, keepdim=True))).unbind())


@batched(lambda heard, _: heard.key)
@in_pieces(lambda heard, starts: len(starts) * len(heard.floor) * LONG_SEED)
def _alike(heard: list[Spectrogram], frames: list[np.ndarray], *, size: int, count: int) -> list[list[np.ndarray]]:
    """The frames of `count` unlike groups of starts."""
    starts = to_device([np.resize(x, max(FEWEST, len(x))) for x in frames], heard[0].levels, -1)
    cuts, whiteners = patches([x.levels for x in heard], starts, size).mT, torch.stack([x.whitener for x in heard])
    changes = rises(Signals(cuts, (size,) * len(cuts))).mT.flatten(1, 2)
    shapes = unit((changes @ whiteners.mT).view(*starts.shape, -1))
    similarity = shapes @ shapes.mT * ((starts[..., None] - starts[:, None]).abs() > size - BEFORE)
    likeness, members = similarity.masked_fill_(starts[:, None] < 0, -2).topk(FEWEST)
    row, merit, groups = indices(len(starts), starts), likeness.mean(2), []
    left = merit.masked_fill(starts < 0, -2)
    for _ in range(count):
        best = left.argmax(1)
        groups.append(starts.gather(1, torch.cat([best[:, None], members[row, best]], 1)))
        left = left.masked_fill(similarity[row, best] > 0.6 * merit[row, best, None], -1).scatter(1, best[:, None], -1)
    return [list(x) for x in torch.stack(groups, 1).cpu().numpy()]
