"""Learn a sound from its listed pulses, where the search did not find it."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import cut_at, fade
from sepkit.dsp.recording import Recording
from sepkit.dsp.tensors import tiny
from sepkit.pulses.clipping import clipped
from sepkit.pulses.detect.matched import Detector
from sepkit.pulses.detect.patterns import LEAST_SCORE, NEAREST, PatternDetector, Scores, onset_frames
from sepkit.pulses.detect.scan import peaks
from sepkit.pulses.examples.reading import ExamplePulses
from sepkit.pulses.fits import Fits
from sepkit.pulses.learn import adaptation, coherent
from sepkit.pulses.learn.excerpts import leftovers
from sepkit.pulses.learn.extent import extent
from sepkit.pulses.learn.parts import MOST_SHOWN, pattern_part
from sepkit.pulses.learn.patterns import MOST_AVERAGED, SHORTEST, cycle_of
from sepkit.pulses.learn.sample import Sample
from sepkit.pulses.learn.search import SAMPLE_S, WINDOW_S, at_unit_peak, is_click, templates_of
from sepkit.pulses.learn.waveforms import MOST_PULSES, ROOM_S
from sepkit.pulses.listed.fitting import by_waveform
from sepkit.pulses.remove.variances import EXAMPLE_LEAD_S
from sepkit.pulses.rhythm import Rhythm
from sepkit.pulses.series import columns, middle, near
from sepkit.pulses.source import Part, WaveformPart
from sepkit.pulses.spectrogram import BEFORE, score_of, usual_patches
from sepkit.pulses.templates import LEAD_S, LONGEST_S, Templates

ROUNDS = 3
FEWEST_AVERAGED = 3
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
        exact, pulses = _waveform_part(sample, marks, shapes := templates_of(*shown), variation)
        if is_click(shapes) or _explained(exact, sample.audio, pulses) > EXPLAINED:
            return exact
    pattern = pattern_part(sample, *_detector_at(sample, marks, len(names)), names)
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
    starts = columns(pulses, names=("time",)).astype(int)
    sound, (left,) = leftovers(part, audio, pulses, starts, max(2, part.lasts))
    return float(middle(sound / (sound + left)))


def _waveform_part(sample: Sample, marks: Fits, shown: Templates, variation: bool) -> tuple[WaveformPart, Fits]:
    """Adapt the one-channel templates of examples to the marks, whose kinds index them."""
    missing, (audio, level) = clipped(sample.audio), sample.normalised
    (channels, rotation), marks = coherent.live_channels(audio), marks[:MOST_PULSES]
    waves = at_unit_peak(shown).waves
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


def _detector_at(sample: Sample, marks: Fits, n_kinds: int) -> tuple[PatternDetector, Fits]:
    """For what the spectrogram shows at the marks of each kind; and the marks with their scores and gains."""
    heard, seconds = sample.heard, sample.audio.shape[-1] / sample.rate
    place = onset_frames(heard, marks).clamp(max=heard.count - 1)
    frames, kinds = torch.stack([place, marks.kind]).cpu().numpy()
    groups = [frames[kinds == kind][:MOST_AVERAGED] for kind in range(n_kinds)]
    usual = usual_patches(heard.levels, groups, cycle_of(heard, frames) + BEFORE // 2)
    _, strong, faded = extent(usual, BEFORE + 2)
    usual = usual[..., : max(SHORTEST, faded + 3)]
    lasts, score = max(1, strong - BEFORE), score_of(heard.match(usual)[None])[0].amax(0)
    rest = score * torch.as_tensor(~near(heard.count, frames, max(6, lasts)), device=heard.device)
    others = rest[peaks(rest, max(NEAREST, lasts)) & (rest > 0)]
    (scores,) = Scores.of(score[None, place].clamp(min=LEAST_SCORE), others[None], [seconds])
    rhythm = Rhythm.of(marks.time / sample.rate, seconds)
    detector = PatternDetector(usual, heard.whitener, heard.floor, lasts, scores, rhythm)
    return detector, replace(marks, evidence=score[place], gain=detector.gains(heard, place, marks.kind))
