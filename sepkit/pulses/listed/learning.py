"""Learn a sound from its listed pulses, where the search did not find it."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import cut_at, fade
from sepkit.dsp.recording import Recording
from sepkit.dsp.tensors import indices, tiny
from sepkit.pulses.clipping import clipped
from sepkit.pulses.detect.matched import Detector
from sepkit.pulses.detect.patterns import PatternDetector, Scores, extent, near, onset_frames, strongest
from sepkit.pulses.examples.reading import ExamplePulses
from sepkit.pulses.fits import Fits
from sepkit.pulses.learn import adaptation, coherent, patterns
from sepkit.pulses.learn.search import SAMPLE_S, WINDOW_S, Sample, is_click
from sepkit.pulses.learn.waveforms import MOST_PULSES, ROOM_S
from sepkit.pulses.listed.fitting import by_waveform
from sepkit.pulses.remove.variances import EXAMPLE_LEAD_S
from sepkit.pulses.rhythm import Rhythm
from sepkit.pulses.source import Part, PatternPart, WaveformPart
from sepkit.pulses.spectrogram import BEFORE, Spectrogram, score_of
from sepkit.pulses.templates import LEAD_S, LONGEST_S, Templates, together

ROUNDS = 3
FEWEST_AVERAGED, MOST_SHOWN = 3, 16
EXPLAINED = 0.8
"""A waveform repeats if it accounts for this share of its pulses."""
LEAD_IN_S = 0.5
"""Of background before the first pulse of a window."""


def sample_around(recording: Recording, marks: np.ndarray) -> tuple[Sample, Fits]:
    """A bounded sample with some pulses of every listed kind and as many others as fit; and those pulses in it."""
    rate, at = recording.rate, marks["time_s"] * recording.rate
    spans = [(0, recording.length)]
    if recording.seconds > 1.25 * SAMPLE_S:
        size, lead = round(WINDOW_S * rate), round(LEAD_IN_S * rate)
        window = (at // size).astype(int)
        fullest = [np.bincount(window[marks["kind"] == kind]).argmax() for kind in np.unique(marks["kind"])]
        chosen = list(dict.fromkeys([*fullest, *window[np.bincount(window)[window].argsort(kind="stable")[::-1]]]))
        spans = []
        for k in sorted(map(int, chosen[: max(len(set(fullest)), round(SAMPLE_S / WINDOW_S))])):
            start = spans.pop()[0] if spans and spans[-1][1] > k * size - lead else max(0, k * size - lead)
            spans.append((start, min(recording.length, (k + 1) * size + lead)))
    sample = Sample.of(recording, spans)
    rows = [np.flatnonzero((at >= start) & (at < stop)) for start, stop, _ in sample.starts]
    times = np.concatenate([at[own] - start + to for own, (start, _, to) in zip(rows, sample.starts, strict=True)])
    time, kind = (
        torch.tensor(x.tolist(), dtype=torch.float64, device=sample.audio.device)
        for x in (times, marks["kind"][np.concatenate(rows)])
    )
    return sample, Fits.at(time, kind.long(), sample.audio.new_ones(len(time)))


def part_from_marks(
    sample: Sample, marks: Fits, names: tuple[str, ...], shown: list[ExamplePulses], *, variation: bool
) -> Part:
    """The examples' waveforms where those recur, or else a pattern. `shown` has one for each kind, or none."""
    if shown and sample.audio.diff().any():
        exact, pulses = _waveform_part(sample, marks, shapes := together([x.templates for x in shown]), variation)
        if is_click(shapes) or _explained(exact, sample.audio, pulses) > EXPLAINED:
            return exact
    pattern = _pattern_part(sample, marks, names)
    if len(shown) == 1:
        return replace(pattern, examples=_cut_out(shown[0].audio, shown[0].pulses, sample.rate, pattern.lasts))
    if len(marks) < FEWEST_AVERAGED:
        # One or two pulses cannot be told from their background by what they share, so each stands for itself.
        loudest = sample.audio[sample.audio.std(-1).argmax()]
        return replace(pattern, examples=_cut_out(loudest, marks, sample.rate, pattern.lasts))
    return pattern


def _cut_out(audio: Tensor, pulses: Fits, rate: int, lasts: int) -> Tensor:
    """(n, length) pulses of 1-D audio, as removal takes examples: after a silent lead."""
    lead, early = round(EXAMPLE_LEAD_S * rate), round(LEAD_S * rate)
    size = 3 * lasts // 2 + 2 * early
    cuts = cut_at(audio / (audio.abs().max() + tiny(audio)), pulses.time[:MOST_SHOWN].long() - 2 * early, size + early)
    return functional.pad(cuts * fade(size + early, early, cuts), (lead - 2 * early, lead))


def _explained(part: WaveformPart, audio: Tensor, pulses: Fits) -> float:
    """The share of the sound at a usual pulse that its template accounts for, with the highs stressed."""
    turned, templates = part.turned(audio), part.detector.templates
    whole, left = (
        cut_at(x.diff(), pulses.time.long(), max(2, part.lasts)).square().sum((1, 2))
        for x in (turned, templates.residual(turned, pulses))
    )
    return 1 - float((left / (whole + tiny(whole))).median())


def _waveform_part(sample: Sample, marks: Fits, shown: Templates, variation: bool) -> tuple[WaveformPart, Fits]:
    """Adapt the one-channel templates of examples to the marks, whose kinds index them."""
    missing, (audio, level) = clipped(sample.audio), coherent.normalised(sample.audio)
    (channels, rotation), marks = coherent.live_channels(audio), marks[:MOST_PULSES]
    waves = shown.waves / shown.waves.abs().amax((1, 2), keepdim=True)
    tries = [(replace(shown, waves=sign * waves), channel) for channel in channels for sign in (1, -1)]
    fits = [by_waveform(Detector(x), audio[channel, None], missing, marks) for x, channel in tries]
    best = int(torch.stack([x.evidence.sum() for x in fits]).argmax())
    (templates, channel), pulses = tries[best], fits[best]
    if len(audio) > 1:
        templates = adaptation.spread(templates, audio, pulses, channel)
    templates, turned = replace(templates, waves=rotation @ templates.waves), rotation @ audio
    period = Rhythm.of(marks.time / sample.rate, audio.shape[-1] / sample.rate).period
    longest = round(min(LONGEST_S, period or LONGEST_S) * sample.rate)
    for _ in range(ROUNDS):
        length = templates.lead + min(longest, templates.reach(0.999) + round(ROOM_S * sample.rate))
        templates = adaptation.adapted(templates, turned, missing, pulses, length)
        pulses = by_waveform(Detector(templates), turned, missing, marks)
    detector = Detector(templates).learned_from(pulses, audio.shape[-1])
    return WaveformPart(detector, rotation / level, rotation.T * level, variation=variation), pulses


def _pattern_part(sample: Sample, marks: Fits, names: tuple[str, ...]) -> PatternPart:
    """What the spectrogram shows at the marks of each kind, which index the names."""
    rate, (audio, level) = sample.rate, coherent.normalised(sample.audio)
    heard, seconds = Spectrogram.of(audio, rate), audio.shape[-1] / rate
    place = onset_frames(heard, marks).clamp(max=heard.levels.shape[1] - 1)
    longest = round(patterns.LONGEST_S * rate / heard.hop)
    cycle = max(2 * BEFORE, min(int(place.diff().median()) if len(place) > 1 else longest, longest))
    rows = [(marks.kind == kind).nonzero()[: patterns.MOST_AVERAGED, 0] for kind in range(len(names))]
    usual = torch.stack([heard.patches(place[own], cycle + BEFORE // 2).median(0).values for own in rows])
    _, strong, faded = extent(usual.amax(0), BEFORE + 2)
    usual = usual[..., : max(patterns.SHORTEST, faded + 3)]
    lasts, score = max(1, strong - BEFORE), score_of(heard.match(usual)).amax(0)
    others = strongest(score.masked_fill(near(len(score), place, max(6, lasts)), 0), lasts)
    scores = Scores.of(score[place].clamp(min=1e-3), score[others], seconds)
    detector = PatternDetector(usual, heard.whitener, heard.floor, lasts, scores, Rhythm.of(marks.time / rate, seconds))
    blank = Templates(audio[None, :, :1], names, rate)
    best = torch.stack([own[score[place[own]].argmax()] for own in rows])
    size = min(round(LONGEST_S * rate), 2 * lasts * heard.hop + 4 * blank.lead)
    gain = detector.gains(heard, place[best], indices(len(names), audio))
    waves = cut_at(audio, marks.time[best].long() - blank.lead, size) * (level / gain[:, None, None])
    return PatternPart(detector, level, replace(blank, waves=waves))
