"""Look through a recording for a sound, by its waveform and by its pattern."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import fade
from sepkit.dsp.recording import JOIN_S, Example, Recording
from sepkit.dsp.tensors import indices
from sepkit.pulses.examples.patterns import Seed, seeds_in
from sepkit.pulses.examples.reading import ExamplePulses, read
from sepkit.pulses.learn import coherent, patterns
from sepkit.pulses.learn.patterns import Guess
from sepkit.pulses.learn.presence import Presence, by_pattern, by_waveform
from sepkit.pulses.learn.waveforms import Detection
from sepkit.pulses.spectrogram import Spectrogram
from sepkit.pulses.templates import Templates, together

SAMPLE_S, WINDOW_S = 48.0, 12.0
CLICK_S = 0.025
"""A sound with most of its energy within this is also looked for by its waveform."""
SURE = 5.0
"""Log odds at which a window need not be compared with those that are still unread."""


@dataclass(frozen=True)
class Sample:
    """Audio to learn from, and for each stretch in it, where that starts in the recording and in the sample."""

    audio: Tensor
    rate: int
    starts: list[tuple[int, int, int]]

    @classmethod
    def of(cls, recording: Recording, spans: list[tuple[int, int]]) -> "Sample":
        pieces, starts, length = [], [], 0
        for start, stop in sorted(spans):
            piece = recording.read(start, stop)
            pieces.append(
                piece
                if len(spans) == 1
                else (piece - piece.mean(-1, keepdim=True)) * fade(stop - start, JOIN_S * recording.rate, piece)
            )
            starts.append((start, stop, length))
            length += stop - start
        return cls(torch.cat(pieces, -1), recording.rate, starts)

    def placed(self, example: Example, times: Tensor) -> Tensor:
        """Where those of a marked example's samples lie in this sample that do."""
        if example.start_s is None:
            return times[:0]
        times = times + example.start_s * self.rate
        return torch.cat([times[(times >= start) & (times < stop)] - start + own for start, stop, own in self.starts])


class PatternLook(NamedTuple):
    presence: Presence
    guess: Guess
    seed: Seed
    names: tuple[str, ...]


@dataclass(frozen=True)
class Looks:
    """The guesses at one sound in one sample, best first."""

    sample: Sample
    waveforms: list[tuple[Presence, Detection, int]]
    patterns: list[PatternLook]

    def among(self, tries: float) -> "Looks":
        waveforms = [(replace(x, tries=tries), look, channel) for x, look, channel in self.waveforms]
        return Looks(
            self.sample, waveforms, [x._replace(presence=replace(x.presence, tries=tries)) for x in self.patterns]
        )

    @property
    def best(self) -> Presence:
        found = [x[0] for x in self.waveforms] + [x.presence for x in self.patterns]
        return max([Presence("", {}), *found], key=lambda x: x.log_odds)


@dataclass(frozen=True)
class Search:
    """For one sound: the examples of its kinds, at the recording's rate, and what they show. Both may be empty."""

    examples: list[Example]
    readings: list[ExamplePulses]
    sensitivity: float
    by_pattern: bool

    @property
    def templates(self) -> Templates | None:
        return together([x.templates for x in self.readings]) if self.readings else None

    def waveform_looks(self, sample: Sample) -> list[tuple[Presence, Detection, int]]:
        given, rate, looks = self.templates, sample.rate, []
        if given:
            if self.by_pattern and not is_click(given):
                return []
            given = replace(given, waves=given.waves / given.waves.abs().amax((1, 2), keepdim=True))
        marks = [
            sample.placed(x, own.pulses.time)
            for x, own in zip(self.examples, self.readings, strict=True)
            if len(own.pulses) < 4
        ]
        gaps = torch.cat([sample.audio.new_zeros(0), *(x.pulses.time.diff() / rate for x in self.readings)])
        for look, channel in coherent.initial_detections(sample.audio, rate, given, self.sensitivity):
            time = look.pulses.time
            marked = ((time[:, None] - torch.cat([time[:0], *marks])).abs() < CLICK_S * rate).any(1)
            looks.append(
                (by_waveform(look.pulses, marked, gaps, rate, self.sensitivity, aided=bool(given)), look, channel)
            )
        return sorted(looks, key=lambda look: -look[0].log_odds)

    def pattern_looks(self, sample: Sample) -> list[PatternLook]:
        if not self.by_pattern or sample.audio.shape[-1] < 0.2 * sample.rate or not sample.audio.any():
            return []
        audio, level = coherent.normalised(sample.audio)
        heard, aided = Spectrogram.of(audio, sample.rate), bool(self.examples)

        def tried(seeds: list[Seed], names: tuple[str, ...]) -> list[PatternLook]:
            looks = []
            for seed in seeds:
                for first in patterns.first_guesses(heard, seed.patterns, seed.marks, seed.gaps, self.sensitivity):
                    guess = patterns.adapted(heard, first, seed.marks)
                    looks.append(
                        PatternLook(
                            by_pattern(guess, heard, seed.gaps, aided=aided),
                            guess,
                            seed,
                            names * (len(seed.patterns) // len(names)),
                        )
                    )
            return sorted(looks, key=lambda look: -look.presence.log_odds)

        seeds = [
            [
                replace(x, marks=(sample.placed(example, x.marks.double() * heard.hop) / heard.hop).round().long())
                for x in seeds_in(example.audio / level, heard, marked=example.start_s is not None)
            ]
            for example in self.examples
        ] or [[Seed(x[None, None], indices(0, x), x.new_zeros(0)) for x in patterns.recurring(heard)]]
        names = tuple(x.name for x in self.examples) or ("pulse",)
        if len(seeds) > 1:
            best = [tried(own, ("",))[0].seed if len(own) > 1 else own[0] for own in seeds]
            count, size = (max(x.patterns.shape[axis] for x in best) for axis in (1, 3))
            joint = torch.cat(
                [functional.pad(x.patterns, (0, size - x.patterns.shape[-1])).expand(-1, count, -1, -1) for x in best]
            )
            names = tuple(name for name, x in zip(names, best, strict=True) for _ in x.patterns)
            seeds = [[Seed(joint, torch.cat([x.marks for x in best]), torch.cat([x.gaps for x in best]))]]
        looks = tried(seeds[0], names)
        again = patterns.adapted(heard, looks[0].guess, looks[0].seed.marks)
        looks.append(looks[0]._replace(presence=by_pattern(again, heard, looks[0].seed.gaps, aided=aided), guess=again))
        return sorted(looks, key=lambda look: look.presence.log_odds)[::-1]

    def look(self, sample: Sample, *, thorough: bool) -> Looks:
        waveforms = self.waveform_looks(sample)
        settled = not thorough and waveforms and waveforms[0][0].log_odds > SURE
        return Looks(sample, waveforms, [] if settled else self.pattern_looks(sample))

    def through(self, recording: Recording) -> Looks:
        """Look at all of a short recording, or at the windows of a long one in which the sound is likeliest."""
        if recording.seconds <= 1.25 * SAMPLE_S:
            return self.look(Sample.of(recording, [(0, recording.length)]), thorough=True)
        odds, wanted = {}, round(SAMPLE_S / WINDOW_S)
        for span in recording.spans(WINDOW_S):
            odds[span] = self.look(Sample.of(recording, [span]), thorough=False).best.log_odds
            if sum(x > SURE for x in odds.values()) == wanted:
                break
        best = sorted(odds, key=lambda span: -odds[span])[:wanted]
        chosen = best[:1] + [x for x in best[1:] if odds[x] > min(SURE, max(0, odds[best[0]])) / 3]
        # The more windows were tried, the better the best of them looks by chance.
        return self.look(Sample.of(recording, chosen), thorough=True).among(len(odds) / len(chosen))


def is_click(templates: Templates) -> bool:
    return templates.reach(0.7) <= CLICK_S * templates.rate


def searches(known: tuple[Example, ...], rate: int, sensitivity: float, *, by_pattern: bool) -> list[Search]:
    """Clicks are kinds of one source, which keep one rhythm. Any longer sound is looked for on its own."""
    readings = [read(x).at(rate, x.audio.device) for x in known]
    examples = [replace(x, audio=own.audio, rate=rate) for x, own in zip(known, readings, strict=True)]
    clicks = [k for k, x in enumerate(readings) if is_click(x.templates) or not by_pattern]
    groups = [clicks] * bool(clicks or not known) + [[k] for k in range(len(known)) if k not in clicks]
    return [Search([examples[k] for k in own], [readings[k] for k in own], sensitivity, by_pattern) for own in groups]
