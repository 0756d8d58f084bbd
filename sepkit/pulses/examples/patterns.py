"""The patterns that an example may stand for: all of it, one sound in it, or the kinds that repeat in it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.lockstep import batched
from sepkit.dsp.ragged import Signals, each, length_class, stacked, unstacked
from sepkit.dsp.tensors import indices, tiny
from sepkit.pulses.detect.scan import peaks
from sepkit.pulses.examples.reading import MOST_KINDS
from sepkit.pulses.learn.patterns import LONGEST_S, SHORTEST, Seed
from sepkit.pulses.learn.recurring import onsets
from sepkit.pulses.series import in_pieces, middle, near
from sepkit.pulses.spectrogram import (
    BEFORE,
    RECENT,
    Spectrogram,
    as_levels,
    band_powers,
    score_of,
    usual_patches,
    with_levels,
)

LEVELS_DB = (20.0, 30.0, 40.0, 50.0)
"""Over the recording's floor, at which an example's peak is tried."""
PAD = 2 * BEFORE
APART_S = 0.25
"""Two like sounds that are nearer than this are parts of one pulse."""
ALIKE, FAINTEST = 0.6, 0.03
"""In an example, a repeat scores at least this, and another kind has this share of the loudest one's power."""
RIPPLE = 1.3
"""Pulses rise above what lies between them by more than this, unlike the beats of a held tone."""
HEAD = 24
"""Frames of a sound that stand for it, where its end is not known."""


class _Shown(NamedTuple):
    """An example, as it would look in a recording.

    Attributes:
        levels: (n_levels, n_bands, n_frames), and `own` is the middle one.
        loud, powers: Of each frame, by its levels and by its power.
        peak, rise: The most of those two nearby.
    """

    levels: Tensor
    own: Spectrogram
    loud: np.ndarray
    powers: np.ndarray
    peak: np.ndarray
    rise: np.ndarray


@batched(lambda audio, _, heard: (audio.device, heard.rate, length_class(len(audio) + 2 * PAD * heard.hop)))
@in_pieces(lambda audio, *_: 4 * len(audio))
def _shown(audio: list[Tensor], level: list[float], heard: list[Spectrogram], *, marked: bool) -> list[_Shown]:
    pad, floors = PAD * heard[0].hop, torch.stack([x.floor for x in heard])
    padded = functional.pad(stacked(audio) / each(level, floors)[:, None], (pad, pad))
    bands = band_powers(Signals(padded[:, None], tuple(len(x) + 2 * pad for x in audio)), heard[0].rate)
    ratios = bands.samples / floors
    if marked:  # the cuts at its ends are no part of the sound
        frames, stop = indices(ratios.shape[2], ratios), (bands.ends[:, None, None] - PAD - 2).clamp(min=PAD + 3)
        ratios = bands.like(ratios.where((frames >= PAD + 2) & (frames < stop), 2.0)).samples
        levels = as_levels(ratios[:, None])
    else:
        scales = each([10 ** (x / 10) for x in LEVELS_DB], ratios) / (ratios.amax((1, 2))[:, None] + tiny(ratios))
        levels = as_levels(ratios[:, None] * scales[..., None, None])
    own = levels[:, levels.shape[1] // 2]
    loud, powers = (own - 1).clamp(min=0).square().sum(1) + tiny(levels), (ratios * floors).sum(1)
    series = [loud, powers, functional.max_pool1d(loud, 5, 1, 2), functional.max_pool1d(powers, 7, 1, 3)]
    return [
        _Shown(values, spectrogram, *x[:, : spectrogram.count].astype(float))
        for values, spectrogram, x in zip(
            unstacked(levels, bands.lengths),
            with_levels(Signals(own, bands.lengths), heard),
            torch.stack(series, 1).cpu().numpy(),
            strict=True,
        )
    ]


def seeds_in(audio: Tensor, level: float, heard: Spectrogram, *, marked: bool) -> list[Seed]:
    """From 1-D audio at the rate of a recording that was `heard` once it had been divided by `level`.

    A `marked` example is part of the recording, with its background.
    """
    shown = _shown(audio, level, heard, marked=marked)
    loud, powers, starts, per_s = shown.loud, shown.powers, onsets(shown.own), heard.rate / heard.hop
    first, last = int((loud > 0.1 * loud.max()).argmax()), int((loud.cumsum() < 0.98 * loud.sum()).sum())

    def seed(kinds: list[np.ndarray], frames: int) -> Seed:
        patterns = usual_patches(shown.levels, [x[:32] for x in kinds], max(SHORTEST, BEFORE + frames))
        marks = np.sort(np.concatenate(kinds)) - PAD
        steps = np.diff(marks if all(len(x) > 1 for x in kinds) else kinds[0])  # a lone sound is off the beat
        return Seed(patterns, marks, steps / per_s, last - first + 4)

    kinds = _kinds(shown, starts[:200])
    marks = np.sort(np.concatenate(kinds))
    apart = marks[np.diff(marks, prepend=-np.inf) > APART_S * per_s]
    after = (apart[:, None] + np.arange(RECENT)).clip(max=len(powers) - 1)
    rise = (powers[after] - 2 * powers[after - BEFORE]).mean(1)
    apart = apart[rise > 0.1 * rise.max()]  # a tone's end is a change too
    stretch = any(len(x) > 2 or (len(x) == 2 and len(apart) > 1) for x in kinds)
    peak = middle(shown.peak[(marks + 1).clip(max=len(loud) - 1)])
    stretch = stretch and peak > RIPPLE * np.quantile(loud[marks[0] : marks[-1] + 1], 0.2)
    seeds = [seed(kinds, min(HEAD, int(middle(np.diff(marks))) - 2))] if stretch else []
    if len(apart) > 1 and (not stretch or len(kinds) > 1):  # a tick and a tock, or ticks that vary, may be one kind
        seeds.append(seed([apart], HEAD))
    if last - first <= (2 * APART_S if stretch else LONGEST_S) * per_s:
        whole = seed([np.array([first])], last - first + 4)
        seeds.append(replace(whole, gaps=seeds[-1].gaps) if seeds and not marked else whole)
    if not seeds or (marked and not stretch):
        seeds += [seed([start], min(HEAD, last - int(start[0]) + 3)) for start in starts[:3, None]]
    return seeds


@batched(lambda matches: matches.device)
def _repeats(matches: list[Tensor]) -> list[np.ndarray]:
    """The frames at which one pattern matches well."""
    score = score_of(stacked(matches))[:, 0]
    return [np.flatnonzero(x) for x in (peaks(score, 6) & (score > ALIKE)).cpu().numpy()]


def _kinds(shown: _Shown, starts: np.ndarray) -> list[np.ndarray]:
    """The onset frames of the loudest sound and its repeats; then those of what that leaves, and so on."""
    own, rise, kinds = shown.own, np.roll(shown.rise, -2), list[np.ndarray]()
    rise = rise - middle(shown.powers[PAD:-PAD]) if own.count > 10 * PAD else rise
    while len(starts) and len(kinds) < MOST_KINDS:
        start = starts[(rise[starts] > 0.3 * rise[starts].max()).argmax(), None]
        if kinds and rise[start[0]] < FAINTEST * middle(rise[kinds[0]]):
            break
        place = _repeats(own.match(usual_patches(own.levels, [start], BEFORE + 12)))
        free = ~near(own.count, np.concatenate([start, *kinds]), 6)
        place = np.sort(np.concatenate([start, place[(rise[place] > FAINTEST * rise[start]) & free[place]]]))
        kinds.append(place)
        gap = int(middle(np.diff(kinds[0]))) if len(kinds[0]) > 1 else round(3 * APART_S * own.rate / own.hop)
        starts = starts[~near(own.count, place, max(6, min(gap // 3, 60), gap * 2 // 3 * (gap < 30)))[starts]]
    return kinds
