"""Look through a recording for a sound, by its waveform and by its pattern."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from sepkit.dsp.lockstep import in_lockstep, shared
from sepkit.dsp.recording import Example, Recording
from sepkit.pulses.examples.reading import ExamplePulses, read
from sepkit.pulses.learn import coherent
from sepkit.pulses.learn.patterns import Guess, Seed, adapted, first_guesses, joined
from sepkit.pulses.learn.presence import CLICK_S, Presence, by_pattern, by_waveform
from sepkit.pulses.learn.recurring import recurring
from sepkit.pulses.learn.sample import Sample
from sepkit.pulses.learn.waveforms import Detection
from sepkit.pulses.series import columns
from sepkit.pulses.templates import Templates, together

SAMPLE_S, WINDOW_S = 48.0, 12.0
SAMPLES_AT_ONCE = 2**22
"""Of a long recording's windows, over all channels."""
SURE = 5.0
"""Log odds at which a window need not be compared with those that are still unread."""


class WaveformLook(NamedTuple):
    presence: Presence
    detection: Detection
    channel: int


class PatternLook(NamedTuple):
    presence: Presence
    guess: Guess
    seed: Seed
    names: tuple[str, ...]


@dataclass(frozen=True)
class Search:
    """For one sound: the examples of its kinds, at the recording's rate, and what they show. Both may be empty.

    Attributes:
        templates: Those of all the readings.
        clicks: Whether the sound is looked for by its waveform.
    """

    examples: list[Example]
    readings: list[ExamplePulses]
    templates: Templates | None
    clicks: bool
    sensitivity: float
    by_pattern: bool

    def waveform_looks(self, sample: Sample) -> list[WaveformLook]:
        if not self.clicks:
            return []
        given, rate = at_unit_peak(self.templates) if self.templates else None, sample.rate
        times = [columns(x.pulses, names=("time",))[0] for x in self.readings]
        shown = zip(self.examples, times, strict=True)
        marks = np.concatenate([[], *(sample.placed(x, own) for x, own in shown if len(own) < 4)])
        gaps = np.concatenate([[], *map(np.diff, times)]) / rate

        def weighed(found: tuple[Detection, int]) -> WaveformLook:
            presence = by_waveform(found[0], marks, gaps, rate, self.sensitivity, aided=bool(given))
            return WaveformLook(presence, *found)

        looks = in_lockstep(weighed, coherent.initial_detections(sample.audio, rate, given, self.sensitivity))
        return sorted(looks, key=lambda look: -look.presence.log_odds)

    def pattern_looks(self, sample: Sample) -> list[PatternLook]:
        if not self.by_pattern or sample.audio.shape[-1] < 0.2 * sample.rate or not sample.audio.any():
            return []
        heard = sample.heard

        def weighed(guess: Guess, seed: Seed, names: tuple[str, ...]) -> PatternLook:
            guess = adapted(heard, guess, seed)
            return PatternLook(by_pattern(guess, heard, seed.gaps, aided=bool(self.examples)), guess, seed, names)

        def tried(seeds: list[Seed], names: tuple[str, ...]) -> list[PatternLook]:
            guesses = zip(seeds, in_lockstep(lambda x: first_guesses(heard, x, self.sensitivity), seeds), strict=True)
            starts = [(x, seed, names * (len(seed.patterns) // len(names))) for seed, own in guesses for x in own]
            return sorted(in_lockstep(lambda x: weighed(*x), starts), key=lambda look: -look.presence.log_odds)

        def placed(example: Example) -> list[Seed]:
            seeds = sample.seeds(example)
            marks = [(sample.placed(example, x.marks * heard.hop) / heard.hop).round().astype(int) for x in seeds]
            return [replace(x, marks=own) for x, own in zip(seeds, marks, strict=True)]

        seeds = in_lockstep(placed, self.examples) or [recurring(heard)]
        names = tuple(x.name for x in self.examples) or ("pulse",)
        if len(seeds) > 1:
            best = in_lockstep(lambda own: tried(own, ("",))[0].seed if len(own) > 1 else own[0], seeds)
            names = tuple(name for name, x in zip(names, best, strict=True) for _ in range(len(x.patterns)))
            seeds = [[joined(best)]]
        looks = tried(seeds[0], names)
        return sorted([weighed(*looks[0][1:]), *looks], key=lambda look: -look.presence.log_odds)

    def through(self, recording: Recording) -> Looks:
        """Look at all of a short recording, or at the windows of a long one in which the sound is likeliest."""
        if recording.seconds <= 1.25 * SAMPLE_S:
            return Looks(self, Sample.of(recording, [(0, recording.length)]))
        odds, wanted = self._windows(recording), round(SAMPLE_S / WINDOW_S)
        best = sorted(odds, key=lambda span: -odds[span])[:wanted]
        # A sure window needs no doubtful ones beside it. Short of that, each likely one adds to the case.
        chosen = best[:1] + [x for x in best[1:] if odds[x] > (SURE / 3 if odds[best[0]] > SURE else 0)]
        sounding = max(1, sum(x > 0 for x in odds.values())) / len(odds)
        return Looks(self, Sample.of(recording, chosen), len(odds) / len(chosen), sounding)

    def _windows(self, recording: Recording) -> dict[tuple[int, int], float]:
        """The log odds in each window, until a sample's worth are sure. Those read beyond that do not count."""

        def glance(span: tuple[int, int]) -> float:
            looks = Looks(self, Sample.of(recording, [span]))
            return looks.waveform_odds if looks.waveform_odds > SURE else looks.best.log_odds

        spans, odds, wanted = recording.spans(WINDOW_S), dict[tuple[int, int], float](), round(SAMPLE_S / WINDOW_S)
        most = max(1, SAMPLES_AT_ONCE // round(WINDOW_S * recording.rate * recording.n_channels))
        while group := list(islice(spans, min(most, max(wanted, len(odds))))):
            for span, own in zip(group, in_lockstep(glance, group), strict=True):
                odds[span] = own
                if sum(x > SURE for x in odds.values()) == wanted:
                    return odds
        return odds


@dataclass(frozen=True)
class Looks:
    """The guesses at one sound in one sample, best first. Each sort is made when it is first asked for.

    The more windows were tried for each that was kept, the better those look by chance: that is `tries`.
    `sounding` is the share of those tried in which the sound is likely.
    """

    search: Search
    sample: Sample
    tries: float = 1.0
    sounding: float = 1.0

    @cached_property
    def waveforms(self) -> list[WaveformLook]:
        looks = self.search.waveform_looks(self.sample)
        return [x._replace(presence=replace(x.presence, tries=self.tries)) for x in looks]

    @cached_property
    def patterns(self) -> list[PatternLook]:
        looks = self.search.pattern_looks(self.sample)
        return [x._replace(presence=replace(x.presence, tries=self.tries)) for x in looks]

    @property
    def waveform_odds(self) -> float:
        return self.waveforms[0].presence.log_odds if self.waveforms else -np.inf

    @property
    def best(self) -> Presence:
        found = [x.presence for x in self.waveforms] + [x.presence for x in self.patterns]
        return max([Presence("", {}), *found], key=lambda x: x.log_odds)


def is_click(templates: Templates) -> bool:
    return templates.reach(0.7) <= CLICK_S * templates.rate


@shared
def at_unit_peak(templates: Templates) -> Templates:
    return replace(templates, waves=templates.waves / templates.waves.abs().amax((1, 2), keepdim=True))


@shared
def templates_of(*readings: ExamplePulses) -> Templates:
    return together([x.templates for x in readings])


@shared
def _brought(reading: ExamplePulses, *, rate: int, device: torch.device) -> tuple[ExamplePulses, bool]:
    """At a recording's rate; and whether it is a click."""
    return (own := reading.at(rate, device)), is_click(own.templates)


def searches(known: tuple[Example, ...], rate: int, sensitivity: float, *, by_pattern: bool) -> list[Search]:
    """Clicks are kinds of one source, which keep one rhythm. Any longer sound is looked for on its own."""
    brought = [_brought(read(x), rate=rate, device=x.audio.device) for x in known]
    clicks = [k for k, (_, click) in enumerate(brought) if click or not by_pattern]

    def search(group: list[int]) -> Search:
        readings = [brought[k][0] for k in group]
        examples = [replace(known[k], audio=own.audio, rate=rate) for k, own in zip(group, readings, strict=True)]
        templates = templates_of(*readings) if group else None
        return Search(examples, readings, templates, group == clicks, sensitivity, by_pattern)

    return list(map(search, [clicks] * bool(clicks or not known) + [[k] for k in range(len(known)) if k not in clicks]))
