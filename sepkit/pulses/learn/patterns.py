"""Learn a source's pattern in the spectrogram: from a first guess, to what its pulses in this recording share."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import blur
from sepkit.dsp.tensors import indices, unit
from sepkit.pulses.detect.neighbours import gain_priors
from sepkit.pulses.detect.patterns import PatternDetector, Scores, extent, moved, near, onset_frames, strongest
from sepkit.pulses.detect.scan import peaks
from sepkit.pulses.fits import Fits
from sepkit.pulses.rhythm import FEWEST_IN_RHYTHM, Rhythm
from sepkit.pulses.spectrogram import BEFORE, Spectrogram, score_of

LONGEST_S = 2.2
SHORTEST = BEFORE + 8
SHORT_SEED, LONG_SEED, N_SEEDS = 20, 56, 3
MOST_AVERAGED = 96
SHARED = 0.3
"""The quantile over pulses that shows what they share, since the background only adds."""
FEWEST = 4
"""Pulses needed before what they share can be told from what one of them holds."""


@dataclass(frozen=True)
class Guess:
    """A detector with the pulses that it finds in a sample, and how they match.

    Attributes:
        likeness: (2, n) each pulse's match with the first guess, whitened and plain.
        agreement: The same with the other pulses.
        marked: Which pulses the first guess was cut from.
    """

    detector: PatternDetector
    pulses: Fits
    likeness: Tensor
    agreement: Tensor
    marked: Tensor


def onsets(heard: Spectrogram, radius: int = 5) -> Tensor:
    """The frames at which something starts, strongest first."""
    strength = blur(heard.own[0].clamp(min=0).square().sum(0))
    place = peaks(strength, radius).nonzero()[:, 0]
    return place[strength[place].argsort(descending=True)]


def recurring(heard: Spectrogram) -> list[Tensor]:
    """A few unlike patterns, short and long, each the median of some starts that are alike.

    A tone fills too few bands to make two starts alike under a voice, so the long ones are sought on ridges too.
    """
    ridges = (heard.levels - functional.avg_pool1d(heard.levels.T, 9, 1, 4, count_include_pad=False).T).clamp(min=0)
    held = -functional.max_pool1d(-functional.pad(ridges, (0, SHORTEST - 1)), SHORTEST, 1)
    tonal = replace(heard, levels=held.square() / 4)
    seeds = [
        heard.patches(starts, size).median(0).values
        for size in (SHORT_SEED, LONG_SEED)
        for starts in _alike(heard, size, N_SEEDS)
    ]
    for starts in _alike(tonal, LONG_SEED, 2):
        levels, ridge = (x.patches(starts, LONG_SEED).quantile(SHARED, 0) for x in (heard, tonal))
        seeds.append(levels * (ridge.amax(1, keepdim=True) > 0.3 * ridge.max()))
    return seeds


def _alike(heard: Spectrogram, size: int, count: int) -> Tensor:
    """The frames of `count` unlike groups of starts."""
    starts = onsets(heard)[:400]
    shapes = unit(heard.features(heard.patches(starts, size))[0].flatten(1))
    similarity = shapes @ shapes.T * ((starts[:, None] - starts).abs() > size - BEFORE)
    likeness, members = similarity.topk(min(FEWEST, len(starts)))
    merit, chosen = likeness.mean(1), []
    left = merit.clone()
    for _ in range(count):
        chosen.append(best := left.argmax()[None])
        left = left.masked_fill(similarity[best][0] > 0.6 * merit[best], -1).index_fill(0, best, -1)
    best = torch.cat(chosen)
    return starts[torch.cat([best[:, None], members[best]], 1)]


def _split(top: Tensor) -> int:
    """How many of the falling scores are the source's: where the two classes lie furthest apart (Otsu 1979)."""
    count = indices(len(top) - 1, top) + 1
    so_far = top.cumsum(0)[:-1]
    apart = (so_far / count - (top.sum() - so_far) / (len(top) - count)).square() * count * (len(top) - count)
    return int((apart * (top[:-1] > 0.45 * top[min(2, len(top) - 1)])).argmax()) + 1


def _settled(
    heard: Spectrogram, detector: PatternDetector, scores: Tensor, marked: Tensor, most: int, least: int = 1
) -> tuple[PatternDetector, Fits]:
    """From the `most` best peaks or fewer, learn the scores, gains and rhythm, in turn with accepting pulses."""
    seconds, (score, kind) = heard.levels.shape[1] * heard.hop / heard.rate, scores.max(0)
    place = strongest(score, detector.radius(heard))
    top = functional.pad(score[place[~marked[place]]], (0, 2), value=1e-3).sort(descending=True).values
    count = min(most, len(top), max(least, _split(top)))
    found = replace(
        Fits.at(place * heard.hop, kind[place], detector.gains(heard, place, kind[place])), evidence=score[place]
    )
    pulses, others, own = found[found.evidence >= top[count - 1]], found[found.evidence < top[count - 1]], top[:count]
    shown = detector.rhythm
    for _ in range(3):
        (gains,), rhythm = gain_priors(pulses, len(scores), 0.25), Rhythm.of(pulses.time / heard.rate, seconds)
        usual = scores.new_tensor(gains.usual) if gains.usual else None
        if len(pulses) < FEWEST_IN_RHYTHM:
            rhythm = replace(shown, stray_rate=rhythm.stray_rate)
        wander, best = min(gains.spread, 0.45), others[others.evidence.topk(min(15, len(others))).indices]
        like = len(best) if usual is None else int(((best.gain / usual[best.kind]).log().abs() < 2.5 * wander).sum())
        detector = replace(
            detector,
            scores=Scores.of(own, others.evidence, seconds),
            rhythm=rhythm,
            level=usual,
            wander=wander,
            as_loud=(like + 1) / (len(best) + 1),
        )
        pulses, others = detector.accepted(heard, scores)
        if not len(own := pulses.evidence[~marked[onset_frames(heard, pulses).clamp(0, len(marked) - 1)]]):
            break
    return detector, pulses


def first_guesses(heard: Spectrogram, patterns: Tensor, marks: Tensor, gaps: Tensor, sensitivity: float) -> list[Guess]:
    """Look for (n_kinds, n_levels, n_bands, size) patterns, each at whichever of its levels matches best.

    Too few pulses to show a rhythm are expected to keep the example's `gaps`.

    One guess starts from all that stands out. If that is much, another starts from only the best few, since the
    background may have many sounds of its own that are nearly like the source. If it is little, another starts from
    many peaks, since in an echo only a burst's first pulse stands out.
    """
    matches = heard.match(patterns.flatten(0, 1)).unflatten(1, patterns.shape[:2])
    marked, kinds = near(matches.shape[-1], marks, 6), indices(len(patterns), patterns)
    tops = functional.max_pool1d(score_of(matches) * ~marked, 16, ceil_mode=True)
    level = tops.topk(min(4, tops.shape[-1])).values.mean(-1).argmax(1)
    patterns, matches = patterns[kinds, level], matches[:, kinds, level]
    lasts = extent(patterns.amax(0), BEFORE)[1] - BEFORE
    blank = PatternDetector(
        patterns, heard.whitener, heard.floor, lasts, Scores(1, 1, 0, 1, 1), Rhythm.with_gaps(gaps), sensitivity
    )

    def guess(most: int, least: int = 1) -> Guess:
        detector, pulses = _settled(heard, blank, score_of(matches), marked, most, least)
        place = onset_frames(heard, pulses).clamp(0, len(marked) - 1)
        likeness = matches[:, pulses.kind, place]
        return Guess(detector, pulses, likeness, 0 * likeness, marked[place])

    first = guess(matches.shape[-1])
    if len(first.pulses) < FEWEST:
        return [first, *(x for x in [guess(MOST_AVERAGED, MOST_AVERAGED)] if x.detector.rhythm.period)]
    unsteady = len(first.pulses) > FEWEST + 2 and first.detector.rhythm.steadiness < 0.8
    return [first, guess(FEWEST + 1)] if unsteady else [first]


def adapted(heard: Spectrogram, guess: Guess, marks: Tensor) -> Guess:
    """Add to each kind's first pattern the medians of two halves of its pulses, and score each half by the other."""
    detector, pulses, first = guess.detector, guess.pulses, guess.detector.patterns
    if len(pulses) < FEWEST:
        return guess
    count, place = heard.levels.shape[1], onset_frames(heard, pulses)
    cycle = max(2 * BEFORE, min(int(place.diff().median()), round(LONGEST_S * heard.rate / heard.hop)))
    best = (pulses.confidence + pulses.evidence).topk(min(MOST_AVERAGED, len(pulses))).indices.sort().values
    place, kind, ahead = place[best], pulses.kind[best], cycle * 2 // 3
    few = place[:: 1 + len(place) * cycle // 4000]
    start = extent(heard.patches(few - ahead + BEFORE, ahead + cycle // 2).quantile(SHARED, 0), ahead + 2)[0]
    late = start - ahead
    _, strong, faded = extent(heard.patches(few + late, cycle + BEFORE // 2).quantile(SHARED, 0), BEFORE + 2)
    size = max(SHORTEST, min(faded + 3, cycle + BEFORE // 2))
    patches, halves, members = heard.patches(place + late, size), [], []
    for k, pattern in enumerate(first):
        own = (kind == k).nonzero()[:, 0]
        # Taken two by two, each half has both of any two sounds that alternate.
        for half in (own[(indices(len(own), own) + 1) // 2 % 2 == side] for side in (0, 1)):
            halves.append(
                patches[half].quantile(SHARED, 0)
                if len(own) >= FEWEST
                else pattern[:, (indices(size, own) + late).clamp(0, pattern.shape[1] - 1)]
            )
            members.append(near(count, place[half], 4))
    learned, member = torch.stack(halves), torch.stack(members).unflatten(0, (-1, 2))
    given, theirs = heard.match(first), moved(heard.match(learned), -late).unflatten(1, (-1, 2))
    theirs = torch.where(member.any(1), (theirs * member.flip(1)).sum(2), theirs.mean(2))
    usual = [float(score_of(x)[kind, place.clamp(0, count - 1)].median().clamp(min=1e-3)) ** 2 for x in (given, theirs)]
    share, marked = usual[0] / (usual[0] + 2 * usual[1]), near(count, marks, 6)
    detector = replace(detector, lasts=strong - BEFORE, learned=learned.unflatten(0, (-1, 2)), share=share, late=late)
    most = count if detector.rhythm.period else len(pulses) + 1
    detector, pulses = _settled(heard, detector, score_of(theirs).lerp(score_of(given), share), marked, most)
    place = onset_frames(heard, pulses).clamp(0, count - 1)
    return Guess(detector, pulses, given[:, pulses.kind, place], theirs[:, pulses.kind, place], marked[place])
