"""The patterns that an example may stand for: all of it, one sound in it, or the kinds that repeat in it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.tensors import indices, tiny
from sepkit.pulses.detect.patterns import near, strongest
from sepkit.pulses.examples.reading import MOST_KINDS
from sepkit.pulses.learn.patterns import LONGEST_S, SHORTEST, onsets
from sepkit.pulses.spectrogram import BEFORE, RECENT, Spectrogram, as_levels, band_powers, score_of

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


@dataclass(frozen=True)
class Seed:
    """(n_kinds, n_levels, n_bands, size) patterns to start from, and the frames of the example that they came from.

    `gaps` are the seconds between the example's own pulses, if it has several.
    """

    patterns: Tensor
    marks: Tensor
    gaps: Tensor


def seeds_in(audio: Tensor, heard: Spectrogram, *, marked: bool) -> list[Seed]:
    """From 1-D audio at the recording's rate. A `marked` example is part of the recording, with its background."""
    ratios = band_powers(functional.pad(audio, (PAD * heard.hop,) * 2)[None], heard.rate) / heard.floor
    if marked:  # the cuts at its ends are no part of the sound
        ratios = functional.pad(ratios[:, PAD + 2 : max(PAD + 3, ratios.shape[1] - PAD - 2)], (PAD + 2,) * 2, value=2.0)
    scales = [1.0] if marked else [10 ** (x / 10) / (ratios.max() + tiny(ratios)) for x in LEVELS_DB]
    levels = torch.stack([as_levels(ratios * x) for x in scales])
    own = Spectrogram(levels[len(levels) // 2], heard.floor, heard.whitener, heard.rate)
    loud = (own.levels - 1).clamp(min=0).square().sum(0) + tiny(levels)
    first, last = int((loud > 0.1 * loud.max()).int().argmax()), int((loud.cumsum(0) < 0.98 * loud.sum()).sum())
    per_s = heard.rate / heard.hop

    def seed(kinds: list[Tensor], frames: int) -> Seed:
        size = max(SHORTEST, BEFORE + frames)
        cuts = functional.pad(levels, (BEFORE, size)).unfold(-1, size, 1)
        marks = torch.cat(kinds).sort().values - PAD
        steps = marks.diff() if all(len(x) > 1 for x in kinds) else kinds[0].diff()  # a lone sound is off the beat
        return Seed(torch.stack([cuts[:, :, x[:32]].median(2).values for x in kinds]), marks, steps.double() / per_s)

    kinds = _kinds(own, powers := (ratios * heard.floor).sum(0))
    marks = torch.cat(kinds).sort().values
    apart = marks[marks.diff(prepend=marks[:1] - per_s) > APART_S * per_s]
    after = (apart[:, None] + indices(RECENT, apart)).clamp(max=len(powers) - 1)
    rise = (powers[after] - 2 * powers[after - BEFORE]).mean(1)
    apart = apart[rise > 0.1 * rise.max()]  # a tone's end is a change too
    stretch = any(len(x) > 2 or (len(x) == 2 and len(apart) > 1) for x in kinds)
    peak = functional.max_pool1d(loud[None], 5, 1, 2)[0][(marks + 1).clamp(max=len(loud) - 1)].median()
    stretch = stretch and bool(peak > RIPPLE * loud[marks[0] : marks[-1] + 1].quantile(0.2))
    seeds = [seed(kinds, min(HEAD, int(marks.diff().median()) - 2))] if stretch else []
    if len(apart) > 1 and (not stretch or len(kinds) > 1):  # a tick and a tock, or ticks that vary, may be one kind
        seeds.append(seed([apart], HEAD))
    if last - first <= (2 * APART_S if stretch else LONGEST_S) * per_s:
        whole = seed([marks.new_tensor([first])], last - first + 4)
        seeds.append(replace(whole, gaps=seeds[-1].gaps) if seeds and not marked else whole)
    if not seeds or (marked and not stretch):
        seeds += [seed([start[None]], min(HEAD, last - int(start) + 3)) for start in onsets(own)[:3]]
    return seeds


def _kinds(own: Spectrogram, powers: Tensor) -> list[Tensor]:
    """The onset frames of the loudest sound and its repeats; then those of what that leaves, and so on."""
    rise = functional.max_pool1d(powers[None], 7, 1, 3)[0].roll(-2)
    rise = rise - powers[PAD:-PAD].median() if len(powers) > 10 * PAD else rise
    starts, kinds = onsets(own)[:200], list[Tensor]()
    while len(starts) and len(kinds) < MOST_KINDS:
        start = starts[(rise[starts] > 0.3 * rise[starts].max()).int().argmax(), None]
        if kinds and rise[start] < FAINTEST * rise[kinds[0]].median():
            break
        score = score_of(own.match(own.patches(start, BEFORE + 12)))[0]
        place = strongest(score, 6)
        place = place[(score[place] > ALIKE) & (rise[place] > FAINTEST * rise[start])]
        taken = torch.cat([start[:0], *kinds])
        place = torch.cat([start, place[~near(len(score), torch.cat([taken, start]), 6)[place]]]).sort().values
        kinds.append(place)
        gap = int(kinds[0].diff().median()) if len(kinds[0]) > 1 else round(3 * APART_S * own.rate / own.hop)
        starts = starts[~near(len(score), place, max(6, min(gap // 3, 60), gap * 2 // 3 * (gap < 30)))[starts]]
    return kinds
