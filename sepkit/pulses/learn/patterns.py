"""Learn a source's pattern in the spectrogram: from a first guess, to what its pulses in this recording share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.lockstep import batched
from sepkit.dsp.ragged import Ragged, Signals, each, stacked, unstacked
from sepkit.dsp.tensors import indices
from sepkit.pulses.detect.neighbours import GainPrior, gain_priors, usual_gains
from sepkit.pulses.detect.patterns import LEAST_SCORE, NEAREST, PatternDetector, Peaks, Scores, joint_key
from sepkit.pulses.fits import Fits
from sepkit.pulses.learn.extent import extent
from sepkit.pulses.rhythm import FEWEST_IN_RHYTHM, Rhythm, rhythms
from sepkit.pulses.series import advanced, middle, near, to_device, to_host
from sepkit.pulses.spectrogram import BEFORE, Spectrogram, score_of, usual_patches

LONGEST_S = 2.2
SHORTEST = BEFORE + 8
MOST_AVERAGED = 96
SHARED = 0.3
"""The quantile over pulses that shows what they share, since the background only adds."""
TWIN = 2.0
"""Lengths of its tail by which a score must pass the background's usual peak, which one in eight of those does."""
FEWEST = 4
"""Pulses needed before what they share can be told from what one of them holds."""


@dataclass(frozen=True)
class Seed:
    """(n_kinds, n_levels, n_bands, size) patterns to start from, and the frames that they came from.

    `gaps` are the seconds between the example's own pulses, if it has several. It sounds for `lasts` frames in all.
    """

    patterns: Tensor
    marks: np.ndarray
    gaps: np.ndarray
    lasts: int = 0


def joined(seeds: list[Seed]) -> Seed:
    """One that has the kinds of all."""
    count, size = (max(x.patterns.shape[axis] for x in seeds) for axis in (1, 3))
    parts = [functional.pad(x.patterns, (0, size - x.patterns.shape[-1])).expand(-1, count, -1, -1) for x in seeds]
    return Seed(torch.cat(parts), np.concatenate([x.marks for x in seeds]), np.concatenate([x.gaps for x in seeds]))


@dataclass(frozen=True)
class Guess:
    """A detector with the pulses that it finds in a sample, and how they match.

    Attributes:
        matches: (2, n_kinds, n_frames) of the first guess.
        frames, kinds: The pulses'.
        merit: Their confidence plus their score.
        likeness: (2, n) their match with the first guess, whitened and plain.
        agreement: The same with the other pulses.
        marked: Which of them the first guess was cut from.
    """

    detector: PatternDetector
    pulses: Fits
    matches: Tensor
    frames: np.ndarray
    kinds: np.ndarray
    merit: np.ndarray
    likeness: np.ndarray
    agreement: np.ndarray
    marked: np.ndarray


def _marked(marks: Sequence[np.ndarray], like: Tensor, radius: int = 6) -> Tensor:
    """(n, n_frames) which frames of `like` are near each list of marks."""
    return to_device([near(like.shape[-1], x, radius) for x in marks], like, False)


def _bar(scores: Tensor, rows: Ragged, most: list[int], least: list[int]) -> Tensor:
    """The lowest score that is the source's: where the two classes lie furthest apart (Otsu 1979)."""
    top = rows.padded(scores, 0, 2 + max(1, *rows.counts)).clamp(min=LEAST_SCORE).sort(descending=True).values
    total, count, so_far = rows.sizes[:, None] + 2, indices(top.shape[1], top) + 1, top.cumsum(1)
    rest = total - count
    apart = (so_far / count - (so_far.gather(1, total - 1) - so_far) / rest).square() * count * rest
    split = apart.where((rest > 0) & (top > 0.45 * top[:, 2:3]), 0).argmax(1) + 1
    return top.gather(1, split.clamp(each(least, split), each(most, split))[:, None].minimum(total) - 1)[:, 0]


def _relearned(
    blanks: list[PatternDetector], pulses: Fits, own: Tensor, others: Fits, seconds: list[float], rate: int
) -> list[PatternDetector]:
    """With the scores, gains and rhythm of these pulses, of which only their `own` say how the source scores."""
    n_kinds, rows = len(blanks[0].patterns), pulses.rows
    priors = [GainPrior(x.usual, min(x.spread, 0.45)) for x in gain_priors(pulses, n_kinds, 0.25)]
    beats = [
        x if count >= FEWEST_IN_RHYTHM else replace(blank.rhythm, stray_rate=x.stray_rate)
        for x, blank, count in zip(rhythms(pulses.time / rate, rows, seconds), blanks, rows.counts, strict=True)
    ]
    scores = Scores.of(
        rows.padded(pulses.evidence.where(own, torch.nan), torch.nan),
        others.rows.padded(others.evidence, torch.nan),
        seconds,
    )
    off = (others.gain / usual_gains(priors, n_kinds, others.gain)[others.owner, others.kind]).log().abs()
    best = others.rows.rank(others.evidence) < 15
    unlike = best & (off >= each([2.5 * x.spread for x in priors], off)[others.owner])
    n_best, n_unlike = others.rows.sum(torch.stack([best, unlike]))
    as_loud = (1 - n_unlike / (n_best + 1)).tolist()
    return [
        replace(blank, scores=law, rhythm=beat, prior=prior, as_loud=share)
        for blank, law, beat, prior, share in zip(blanks, scores, beats, priors, as_loud, strict=True)
    ]


@batched(joint_key)
def _settled(
    heard: list[Spectrogram],
    blanks: list[PatternDetector],
    given: list[Tensor],
    theirs: list[Tensor],
    marks: list[np.ndarray],
    most: list[int],
    least: list[int],
) -> list[Guess]:
    """From the `most` best peaks or fewer, learn the scores, gains and rhythm, in turn with accepting pulses.

    `given` and `theirs` are the matches of the first guess and of the learned patterns.
    """
    rate, seconds = heard[0].rate, [x.count * x.hop / x.rate for x in heard]
    matches = stacked(given), stacked(theirs)
    peaks = Peaks.of(heard, blanks, *matches)
    found, alone = peaks.pulses, peaks.alone(blanks)
    marked = _marked(marks, peaks.score)[found.owner, peaks.place]
    fresh = (alone & ~marked).nonzero()[:, 0]
    kept = alone & (found.evidence >= _bar(found.evidence[fresh], found.rows[fresh], most, least)[found.owner])
    detectors, moving = blanks, [True] * len(blanks)
    for _ in range(3):
        learned = _relearned(blanks, found[kept], ~marked[kept], found[alone & ~kept], seconds, rate)
        detectors = [new if goes else old for new, old, goes in zip(learned, detectors, moving, strict=True)]
        before = torch.stack([alone, kept])
        alone, kept, confidence = peaks.judged(detectors)
        changed = (before != torch.stack([alone, kept])).any(0)
        if not any(moving := found.rows.sum(torch.stack([changed, kept & ~marked])).all(0).tolist()):
            break
    pulses, place = replace(found, confidence=confidence)[kept], peaks.place[kept]
    fields = torch.stack([place, pulses.kind, marked[kept], (pulses.confidence + pulses.evidence).double()])
    fields = torch.cat([fields, *(x[pulses.owner, :, pulses.kind, place].T for x in matches)])
    parts = zip(detectors, pulses.apart(), given, to_host(fields, pulses.rows.counts), strict=True)
    return [
        Guess(detector, own, match, x[0].astype(int), x[1].astype(int), x[3], x[4:6], x[6:], x[2] > 0)
        for detector, own, match, x in parts
    ]


@batched(lambda patterns, *_: (patterns.device, patterns.shape[:-1]))
def _at_best_level(
    patterns: list[Tensor], matches: list[Tensor], marks: list[np.ndarray]
) -> list[tuple[Tensor, Tensor]]:
    """Each kind's pattern, and its matches, at the level whose few best scores away from the marks are highest."""
    shapes, heard = Signals.of(patterns), Signals.of(matches)
    scores = score_of(heard.samples).clamp(min=0) * ~_marked(marks, heard.samples)[:, None, None]
    tops = functional.pad(scores, (0, 64 + -scores.shape[-1] % 16)).unflatten(-1, (-1, 16)).amax(-1)
    level = tops.topk(4).values.sum(-1).argmax(-1)
    row, kind = indices(len(level), level)[:, None], indices(level.shape[1], level)
    chosen = unstacked(shapes.samples[row, kind, level], shapes.lengths)
    return list(zip(chosen, unstacked(heard.samples[row, :, kind, level].movedim(2, 1), heard.lengths), strict=True))


def first_guesses(heard: Spectrogram, seed: Seed, sensitivity: float) -> list[Guess]:
    """Look for a seed's patterns. Too few pulses to show a rhythm are expected to keep the example's.

    One guess starts from all that stands out. Unless that keeps a steady beat, another starts from only the best few,
    since the background may have many sounds of its own that are nearly like the source. A third starts from many
    peaks, since only some pulses may stand out: a burst's first in an echo, or those in a talker's pauses.
    """
    patterns, matches = _at_best_level(seed.patterns, heard.match(seed.patterns), seed.marks)
    lasts, rhythm = extent(patterns, BEFORE).strong - BEFORE, Rhythm.with_gaps(seed.gaps, patterns)
    blank = PatternDetector(patterns, heard.whitener, heard.floor, lasts, Scores(1, 1, 0, 1, 1), rhythm, sensitivity)
    settled = partial(_settled, heard, blank, matches, matches, seed.marks)
    first = settled(heard.count, 1)
    if len(first.pulses) >= FEWEST and first.detector.rhythm.steadiness >= 0.8:
        return [first]
    guesses = [first, settled(FEWEST + 1, 1)] if len(first.pulses) > FEWEST + 2 else [first]
    many = settled(MOST_AVERAGED, MOST_AVERAGED)
    return [*guesses, many] if many.detector.rhythm.period and len(many.pulses) > len(first.pulses) else guesses


def cycle_of(heard: Spectrogram, frames: np.ndarray) -> int:
    """The frames from one pulse to the next, as far as a pattern may cover them."""
    longest = round(LONGEST_S * heard.rate / heard.hop)
    return max(2 * BEFORE, min(int(middle(np.diff(frames))), longest) if len(frames) > 1 else longest)


@batched(lambda matches, _: (matches.device, matches.shape[:-1]))
def _best_near(matches: list[Tensor], frames: list[np.ndarray]) -> list[np.ndarray]:
    """The best score of any kind within two frames of each of these."""
    best = functional.max_pool1d(score_of(stacked(matches)).amax(1), 5, 1, 2)
    index = to_device([x.clip(0, own.shape[-1] - 1) for x, own in zip(frames, matches, strict=True)], best, 0)
    return [x[: len(own)] for x, own in zip(best.gather(1, index).cpu().numpy(), frames, strict=True)]


def _as_one(guess: Guess, lasts: int) -> Guess | None:
    """With one pulse for each lone pair, if the sound matches twice within an example that `lasts` so many frames.

    That is a second arrival, or a tone's other end. It shows beside most pulses, even where it was too faint to list.
    Left as they are, the pairs' fixed interval would pass for a beat, and no pattern could grow past it.
    """
    frames, scores = guess.frames, guess.detector.scores
    gaps = np.diff(frames, prepend=-np.inf, append=np.inf)
    close = gaps <= lasts
    first, single = np.flatnonzero(close[1:-1] & ~close[:-2] & ~close[2:]), frames[~close[:-1] & ~close[1:]]
    if not len(first):
        return None
    gap = int(middle(gaps[first + 1]))
    first = first[np.abs(gaps[first + 1] - gap) <= NEAREST]
    sign = -1 if guess.merit[first + 1].sum() > guess.merit[first].sum() else 1
    beside = _best_near(guess.matches, single + sign * gap) > scores.chance + TWIN * scores.tail
    if 2 * len(first) + beside.sum() <= len(frames) / 2 or len(first) + beside.sum() < 2:
        return None
    own = np.delete(np.arange(len(frames)), first + (sign > 0))
    detector = replace(guess.detector, twin=sign * gap, rhythm=Rhythm())
    return replace(guess, detector=detector, frames=frames[own], kinds=guess.kinds[own], merit=guess.merit[own])


def adapted(heard: Spectrogram, guess: Guess, seed: Seed) -> Guess:
    """Add to each kind's first pattern what two halves of its pulses share, and score each half by the other."""
    if len(guess.pulses) < FEWEST:
        return guess
    guess = _adapted(heard, _as_one(guess, seed.lasts) or guess, seed.marks)
    return _adapted(heard, whole, seed.marks) if (whole := _as_one(guess, seed.lasts)) else guess


def _adapted(heard: Spectrogram, guess: Guess, marks: np.ndarray) -> Guess:
    detector = guess.detector

    def shared(groups: list[np.ndarray], size: int) -> Tensor:
        return usual_patches(heard.levels, groups, size, share=SHARED)

    best, cycle = np.sort(np.argsort(-guess.merit, kind="stable")[:MOST_AVERAGED]), cycle_of(heard, guess.frames)
    place, kind, ahead = guess.frames[best], guess.kinds[best], cycle * 2 // 3
    few = place[:: 1 + len(place) * cycle // 4000]
    # The sound starts with the first of two twins, and ends with the second.
    first, gap = min(0, detector.twin), abs(detector.twin)
    lead_in = shared([few + first - ahead + BEFORE], ahead + max(NEAREST, (gap or cycle) // 2))
    late = extent(lead_in, ahead + 2).start + first - ahead
    end = extent(shared([few + late + gap], max(SHORTEST, cycle + BEFORE // 2 - gap)), BEFORE + 2)
    strong, faded = end.strong + gap, end.faded + gap
    size = max(SHORTEST, min(faded + 3, cycle + BEFORE // 2))
    # Taken two by two, each half has both of any two sounds that alternate.
    kinds = [place[kind == k] for k in range(len(detector.patterns))]
    halves = [own[(np.arange(len(own)) + 1) // 2 % 2 == side] for own in kinds for side in (0, 1)]
    groups = [x + late if len(kinds[k // 2]) >= FEWEST else x[:0] for k, x in enumerate(halves)]
    learned = _or_first(shared(groups, size), detector.patterns, late)
    theirs, share = _by_the_other_half(heard.match(learned), guess.matches, late, halves)
    detector = replace(detector, lasts=strong - BEFORE, learned=learned, share=share, late=late)
    # Pulses that keep a beat stay one class, however much better the clear ones score than the masked.
    most, least = (heard.count, int((~guess.marked).sum())) if detector.rhythm.period else (len(guess.frames) + 1, 1)
    return _settled(heard, detector, guess.matches, theirs, marks, most, least)


@batched(lambda learned, *_: (learned.device, learned.shape[:-1]))
def _or_first(learned: list[Tensor], first: list[Tensor], late: list[int]) -> list[Tensor]:
    """A kind with too few pulses to learn from, which is NaN, keeps its first guess."""
    own, given = Signals.of(learned), Signals.of(first)
    frames = indices(own.samples.shape[-1], given.ends) + each(late, given.ends)[:, None]
    frames = frames.clamp(min=0).minimum(given.ends[:, None] - 1)[:, None, None]
    moved = given.samples.take_along_dim(frames, 3).repeat_interleave(2, 1)
    return unstacked(moved.where(own.samples.isnan(), own.samples), own.lengths)


@batched(lambda matches, *_: (matches.device, matches.shape[:-1]))
def _by_the_other_half(
    matches: list[Tensor], given: list[Tensor], late: list[int], halves: list[list[np.ndarray]]
) -> list[tuple[Tensor, float]]:
    """Each kind's matches, with no pulse matched to itself; and the share that the `given` ones deserve beside them."""
    both, frames = Signals.of(matches), [x for own in halves for x in own]
    theirs = advanced(both, late).unflatten(2, (-1, 2))
    member, exact = (_marked(frames, theirs, radius).view_as(theirs[:, :1]) for radius in (4, 0))
    theirs = torch.where(member.any(3), (theirs * member.flip(3)).sum(3), theirs.mean(3))
    row, kind, place = exact.any(3)[:, 0].nonzero().T.contiguous()
    scores = torch.stack([score_of(x[row, :, kind, place]) for x in (stacked(given), theirs)])
    first, learned = Ragged(row, len(both)).median(scores).clamp(min=LEAST_SCORE).square()
    return list(zip(unstacked(theirs, both.lengths), (first / (first + 2 * learned)).tolist(), strict=True))
