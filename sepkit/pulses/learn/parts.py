"""From the best guesses at a sound to the model that detection and removal use."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from sepkit.dsp.framing import cut_at, fade
from sepkit.dsp.recording import Example
from sepkit.dsp.tensors import indices, tiny
from sepkit.pulses.detect.stage import detect_part
from sepkit.pulses.examples.patterns import seeds_in
from sepkit.pulses.examples.reading import MOST_COMPARED, MOST_KINDS, compare, read
from sepkit.pulses.fits import Fits
from sepkit.pulses.learn import coherent
from sepkit.pulses.learn.presence import PRESENT, Presence
from sepkit.pulses.learn.search import CLICK_S, SURE, Looks, PatternLook, Sample, Search, is_click
from sepkit.pulses.learn.waveforms import Detection
from sepkit.pulses.remove.stage import BEFORE_S
from sepkit.pulses.remove.steady import Lines
from sepkit.pulses.remove.variances import EXAMPLE_LEAD_S
from sepkit.pulses.source import Part, PatternPart, WaveformPart
from sepkit.pulses.spectrogram import Spectrogram
from sepkit.pulses.templates import LONGEST_S, Templates, together

DIRECT_S = 0.012
"""Of an example, what is taken for the direct sound."""
EXACT, NEARLY_EXACT = 0.05, 0.2
"""A waveform repeats if it leaves less than this share of its clearest pulses, and this share of nearly all."""


def _pattern_part(search: Search, sample: Sample, look: PatternLook) -> PatternPart:
    audio, level = coherent.normalised(sample.audio)
    guess, names = look.guess, look.names
    part = PatternPart(guess.detector, level, Templates(audio[None, :, :1], names, sample.rate))
    pulses = guess.detector.at_onsets(guess.pulses, sample.rate)
    own = pulses.kind == indices(len(names), audio)[:, None]
    best = (pulses.evidence + 100 * own).argmax(1)
    size = min(round(LONGEST_S * sample.rate), 2 * part.lasts + 4 * part.templates.lead)
    waves = cut_at(audio, pulses.time[best].long() - part.templates.lead, size) * (
        level / pulses.gain[best, None, None]
    )
    return replace(
        part,
        templates=replace(part.templates, waves=waves),
        dry=_dry(search, names),
        examples=_shown(search, sample, part.lasts),
    )


def _shown(search: Search, sample: Sample, lasts: int) -> Tensor | None:
    """(n, length) pulses from an example of one kind that was recorded apart, if each `lasts` so many samples."""
    if len(search.examples) != 1 or (example := search.examples[0]).start_s is not None:
        return None
    audio, level = coherent.normalised(sample.audio)
    heard, pick = Spectrogram.of(audio, sample.rate), max if len(example.audio) > 2 * lasts else min
    marks = pick((x.marks for x in seeds_in(example.audio / level, heard, marked=False)), key=len)[:16] * heard.hop
    lead = round(EXAMPLE_LEAD_S * sample.rate)
    gap = int(marks.diff().median()) if len(marks) > 1 else len(example.audio) + lead
    return cut_at(
        example.audio / example.audio.abs().max(), marks + heard.hop - lead, max(2 * lead, lead + gap - lead // 2)
    )


def _dry(search: Search, names: tuple[str, ...]) -> Templates | None:
    """The start of each kind's own example, where a room is then the same for all kinds."""
    given = search.templates
    if not given or len(set(names)) < max(2, len(names)) or not is_click(given):
        return None
    waves = given.waves[[given.names.index(name) for name in names]]
    return Templates(waves / waves.norm(dim=-1).max(), names, given.rate).head(DIRECT_S)


def _same_pulses(waveform: Fits, pattern: Fits, part: PatternPart, own_period: float) -> bool:
    """Whether the waveform finds nearly all that the pattern does, and does not break its pulses into several."""
    slack = 0.02 * part.templates.rate
    lags = waveform.time[:, None] - pattern.time
    inside = ((lags > -slack) & (lags < part.lasts + slack)).sum(0)
    covered = (pattern.confidence * (inside > 0)).sum() > 0.85 * pattern.confidence.sum()
    span_s = float(pattern.time[-1] - pattern.time[0]) / part.templates.rate if len(pattern) else 0.0
    steady_train = len(waveform) * own_period > span_s / 2
    return bool(covered and (steady_train or (inside > 1).float().mean() < 0.15))


def _misfit(exact: WaveformPart, pattern: PatternPart, audio: Tensor) -> float:
    """The mean share of a pulse that the waveforms leave; infinite if they do not repeat, or miss the pattern's."""
    pulses = detect_part(exact, audio)
    if not len(pulses) or not _same_pulses(pulses, detect_part(pattern, audio), pattern, exact.period):
        return math.inf
    templates, starts = exact.detector.templates, pulses.time[:200].long() - exact.templates.lead
    gap = int(pulses.time.diff().median()) if len(pulses) > 1 else audio.shape[-1]
    size = min(max(exact.lasts, pattern.lasts), gap) + templates.lead
    sound = templates.render(pulses, audio.shape[-1])[0].diff()
    rest, whole = exact.turned(audio)[0].diff() - sound, cut_at(sound, starts, size).var(-1)
    left, early, before, after = (cut_at(rest, starts + step * size, size).var(-1) for step in (0, -3, -1, 1))
    at_best = ((left - 2 * early.minimum(early.median())) / whole).quantile(0.25)
    surely = ((left - 3 * before.maximum(after)) / whole).clamp(min=0)
    return float(surely.mean()) if exact.dry or (at_best < EXACT and surely.quantile(0.85) < NEARLY_EXACT) else math.inf


def _is_beating(sample: Sample, presence: Presence) -> bool:
    """Whether the pulses are a shallow ripple on steady lines, which beat against each other within a band."""
    return presence.measures["contrast"] < 0 and Lines.of(sample.audio, sample.rate) is not None


def _vouched(looks: Looks) -> float:
    """The best pattern's log odds, which gain if a few of its pulses match the example's very waveform."""
    presence, guess, *_ = looks.patterns[0]
    for exact, look, _ in looks.waveforms[:1]:
        near = (look.pulses.time[:, None] - guess.pulses.time).abs() < 2 * CLICK_S * looks.sample.rate
        if exact.by == "waveform" and len(look.pulses) < len(guess.pulses) / 2 and near.any(1).all():
            return presence.log_odds + min(max(0.0, exact.log_odds), SURE / 2)
    return presence.log_odds


def _waveform_part(search: Search, sample: Sample, look: Detection, channel: int, *, cluster: bool) -> WaveformPart:
    part = coherent.learn_waveforms(sample.audio, look, channel, cluster=cluster)
    dry, examples = _dry(search, part.templates.names), _shown(search, sample, part.lasts)
    return replace(part, dry=dry, examples=examples, variation=search.by_pattern)


def _waveform_of(pattern: PatternPart, search: Search, sample: Sample) -> WaveformPart | None:
    """From the pattern's cleanest pulses, if those are clicks and alike: the example may not have shown them well."""
    names, rate = set(pattern.templates.names), sample.rate
    if len(names) > 1 or pattern.lasts > 2 * CLICK_S * rate or len(pulses := detect_part(pattern, sample.audio)) < 6:
        return None
    audio, lead = coherent.normalised(sample.audio)[0], round(BEFORE_S * rate)
    audio, size = audio[audio.std(-1).argmax()], pattern.lasts + 2 * lead
    own, *around = (cut_at(audio, pulses.time.long() - lead + step, size) for step in (0, -size, size))
    rise = own.var(-1) / (torch.cat(around, 1).var(-1) + tiny(audio))
    own = own[rise.topk(min(MOST_COMPARED // 2, len(rise))).indices] * fade(size, lead // 2, audio)
    likeness = compare(own.diff(), size // 2)[0]
    left, cleanest = (likeness > 1 - EXACT).sum(1) > 1, list[Tensor]()
    while left.any() and len(cleanest) < MOST_KINDS:
        cleanest.append(own[best := left.int().argmax()])
        left &= likeness[best] < 0.7
    if not cleanest:
        return None
    shown = together([read(Example(pattern.templates.names[0], x, rate)).templates for x in cleanest])
    shown = replace(shown, waves=shown.waves / shown.waves.abs().amax((1, 2), keepdim=True))
    looks = coherent.initial_detections(sample.audio, rate, shown, search.sensitivity)
    look, channel = max(looks, key=lambda look: look[0].worth)
    return _waveform_part(search, sample, look, channel, cluster=False) if len(look.pulses) > 2 else None


def learned_part(search: Search, looks: Looks) -> tuple[Part | None, Presence]:
    """The waveform where it repeats exactly, or else the pattern; and the decision that it is there."""
    sample, pattern, choices = looks.sample, None, list[tuple[float, Part, Presence]]()
    if looks.patterns and _vouched(looks) > PRESENT and not _is_beating(sample, looks.patterns[0].presence):
        pattern = _pattern_part(search, sample, looks.patterns[0])
    if looks.waveforms and looks.waveforms[0][0].log_odds > PRESENT:
        presence, look, channel = looks.waveforms[0]
        cluster = not search.readings or any(len(x.pulses) > 1 for x in search.readings)
        exact = _waveform_part(search, sample, look, channel, cluster=cluster)
        if not pattern or (exact.dry and looks.best is presence):
            return exact, presence
        if (misfit := _misfit(exact, pattern, sample.audio)) < EXACT:
            return exact, presence
        choices.append((misfit, exact, presence))
    if not pattern:
        return None, looks.best
    presence = looks.patterns[0].presence
    if own := _waveform_of(pattern, search, sample):
        choices.append((_misfit(own, pattern, sample.audio), own, presence))
    return min([(math.inf, pattern, presence), *choices], key=lambda choice: choice[0])[1:]
