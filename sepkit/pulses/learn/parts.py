"""From the best guesses at a sound to the model that detection and removal use."""

import math
from dataclasses import replace

import numpy as np
from torch import Tensor

from sepkit.dsp.framing import fade
from sepkit.dsp.lockstep import shared
from sepkit.dsp.recording import Example
from sepkit.pulses.detect.patterns import PatternDetector
from sepkit.pulses.detect.stage import detect_part
from sepkit.pulses.examples.reading import MOST_COMPARED, MOST_KINDS, compare, read
from sepkit.pulses.fits import Fits
from sepkit.pulses.learn import coherent
from sepkit.pulses.learn.excerpts import excerpts, leftovers, variances
from sepkit.pulses.learn.presence import CLICK_S, PRESENT, Presence
from sepkit.pulses.learn.sample import Sample
from sepkit.pulses.learn.search import SURE, Looks, at_unit_peak, is_click, templates_of
from sepkit.pulses.learn.waveforms import Detection
from sepkit.pulses.remove.stage import BEFORE_S
from sepkit.pulses.remove.steady import Lines
from sepkit.pulses.remove.variances import EXAMPLE_LEAD_S
from sepkit.pulses.series import columns, middle
from sepkit.pulses.source import Part, PatternPart, WaveformPart
from sepkit.pulses.templates import LONGEST_S, Templates

DIRECT_S = 0.012
"""Of an example, what is taken for the direct sound."""
EXACT, NEARLY_EXACT = 0.05, 0.2
"""A waveform repeats if it leaves less than this share of its clearest pulses, and this share of nearly all."""
CERTAIN = 2 * SURE
"""Log odds from which the waveforms of several named kinds need no second opinion from their patterns."""
MOST_SHOWN = 16


def pattern_part(sample: Sample, detector: PatternDetector, pulses: Fits, names: tuple[str, ...]) -> PatternPart:
    """With each kind's best pulse for its template. The pulses' times are those of the detector's first guess."""
    (audio, level), hop, blank = sample.normalised, sample.heard.hop, Templates(sample.audio, names, sample.rate)
    time, kind, evidence, gain = columns(pulses, names=("time", "kind", "evidence", "gain"))
    best = (evidence + 100 * (kind == np.arange(len(names))[:, None])).argmax(1)
    size = min(round(LONGEST_S * sample.rate), 2 * max(1, detector.lasts) * hop + 4 * blank.lead)
    waves = excerpts(audio, (time[best] + detector.late * hop).astype(int) - blank.lead, size, level / gain[best])
    return PatternPart(detector, level, replace(blank, waves=waves))


def _thinned(part: PatternPart, share: float) -> PatternPart:
    """The sample is where the source sounds. In the whole recording, lone pulses and new bursts are that much rarer."""
    rhythm = replace(part.detector.rhythm, stray_rate=share * part.detector.rhythm.stray_rate)
    return replace(part, detector=replace(part.detector, rhythm=rhythm))


def _with_examples[Chosen: (PatternPart, WaveformPart)](part: Chosen, looks: Looks) -> Chosen:
    """With what removal can use of the examples."""
    given, names = (
        looks.search.templates,
        part.templates.names if isinstance(part, PatternPart) else part.detector.templates.names,
    )
    dry = _dry(given, names=names) if given and len(set(names)) == len(names) > 1 else None
    return replace(part, dry=dry, examples=_shown(looks, part))


def _shown(looks: Looks, part: Part) -> Tensor | None:
    """(n, length) pulses from an example of one kind that was recorded apart."""
    sample, examples = looks.sample, looks.search.examples
    if len(examples) != 1 or (example := examples[0]).start_s is not None:
        return None
    hop, lead, pick = (
        sample.heard.hop,
        round(EXAMPLE_LEAD_S * sample.rate),
        max if len(example.audio) > 2 * part.lasts else min,
    )
    marks = pick((x.marks for x in sample.seeds(example)), key=len)[:MOST_SHOWN] * hop
    gap = int(middle(np.diff(marks))) if len(marks) > 1 else len(example.audio) + lead
    scales = np.full(len(marks), 1 / _peak(example.audio))
    return excerpts(example.audio, marks + hop - lead, max(2 * lead, lead + gap - lead // 2), scales)


@shared
def _peak(audio: Tensor) -> float:
    return float(audio.abs().max())


@shared
def _dry(given: Templates, *, names: tuple[str, ...]) -> Templates | None:
    """The start of each kind's own example, where a room is then the same for all kinds."""
    if not is_click(given):
        return None
    waves = given.waves[[given.names.index(name) for name in names]]
    return Templates(waves / waves.norm(dim=-1).max(), names, given.rate).head(DIRECT_S)


def _same_pulses(times: np.ndarray, pattern: Fits, part: PatternPart, own_period: float) -> bool:
    """Whether the waveform's times hold nearly all of the pattern's pulses, and do not break those into several."""
    slack, (theirs, confidence) = 0.02 * part.templates.rate, columns(pattern, names=("time", "confidence"))
    inside = times.searchsorted(theirs + part.lasts + slack) - times.searchsorted(theirs - slack, "right")
    if confidence[inside > 0].sum() <= 0.85 * confidence.sum():
        return False
    steady_train = len(times) * own_period > (theirs[-1] - theirs[0]) / part.templates.rate / 2
    return bool(steady_train or (inside > 1).mean() < 0.15)


def _misfit(exact: WaveformPart, pattern: PatternPart, theirs: Fits, audio: Tensor) -> float:
    """The mean share of a pulse that the waveforms leave; infinite if they do not repeat, or miss the pattern's."""
    times = np.sort(columns(pulses := detect_part(exact, audio), names=("time",))[0])
    if not _same_pulses(times, theirs, pattern, exact.period):
        return math.inf
    gap, lead = int(middle(np.diff(times))) if len(times) > 1 else audio.shape[-1], exact.detector.templates.lead
    size = min(max(exact.lasts, pattern.lasts), gap) + lead
    starts = times[:200].astype(int) - lead + size * np.array([0, -3, -1, 1])[:, None]
    whole, (left, early, before, after) = leftovers(exact, audio, pulses, starts, size)
    at_best = np.quantile((left - 2 * np.minimum(early, middle(early))) / whole, 0.25)
    surely = ((left - 3 * np.maximum(before, after)) / whole).clip(min=0)
    repeats = exact.dry or (at_best < EXACT and np.quantile(surely, 0.85) < NEARLY_EXACT)
    return float(surely.mean()) if repeats else math.inf


def _is_beating(sample: Sample, presence: Presence) -> bool:
    """Whether the pulses are a shallow ripple on steady lines, which beat against each other within a band."""
    return presence.measures["contrast"] < 0 and Lines.of(sample.audio, sample.rate) is not None


def _vouched(looks: Looks) -> float:
    """The best pattern's log odds, which gain if a few of its pulses match the example's very waveform."""
    presence, guess, *_ = looks.patterns[0]
    for exact, look, _ in looks.waveforms[:1]:
        if exact.by == "waveform" and len(look.pulses) < len(guess.pulses) / 2:
            (own,), (theirs,) = (columns(x.pulses, names=("time",)) for x in (look, guess))
            if (np.abs(own[:, None] - theirs) < 2 * CLICK_S * looks.sample.rate).any(1).all():
                return presence.log_odds + min(max(0.0, exact.log_odds), SURE / 2)
    return presence.log_odds


def _waveform_part(looks: Looks, look: Detection, channel: int, *, cluster: bool) -> WaveformPart:
    part = coherent.learn_waveforms(looks.sample.audio, look, channel, cluster=cluster)
    return _with_examples(replace(part, variation=looks.search.by_pattern), looks)


def _waveform_of(pattern: PatternPart, pulses: Fits, looks: Looks) -> WaveformPart | None:
    """From the pattern's cleanest pulses, if those are clicks and alike: the example may not have shown them well."""
    sample, names, rate = looks.sample, pattern.templates.names, looks.sample.rate
    audio, lead = sample.normalised[0], round(BEFORE_S * rate)
    audio, size = audio[audio.std(-1).argmax() if len(audio) > 1 else 0], pattern.lasts + 2 * lead
    starts = columns(pulses, names=("time",))[0].astype(int) - lead
    before, during, after = variances(audio, starts + size * np.array([-1, 0, 1])[:, None], size)
    starts = starts[np.argsort((before + after) / during, kind="stable")[: MOST_COMPARED // 2]]
    own = excerpts(audio, starts, size, np.ones(len(starts))) * fade(size, lead // 2, audio)
    likeness = compare(own.diff(), size // 2)[0].cpu().numpy()
    left, cleanest = (likeness > 1 - EXACT).sum(1) > 1, list[Tensor]()
    while left.any() and len(cleanest) < MOST_KINDS:
        cleanest.append(own[best := int(left.argmax())])
        left &= likeness[best] < 0.7
    if not cleanest:
        return None
    shown = at_unit_peak(templates_of(*(read(Example(names[0], x, rate)) for x in cleanest)))
    found = coherent.initial_detections(sample.audio, rate, shown, looks.search.sensitivity)
    look, channel = max(found, key=lambda look: look[0].worth)
    return _waveform_part(looks, look, channel, cluster=False) if len(look.pulses) > 2 else None


def learned_part(looks: Looks) -> tuple[Part | None, Presence]:
    """The waveform where it repeats exactly, or else the pattern; and the decision that it is there."""
    search, sample, exact = looks.search, looks.sample, None
    if looks.waveform_odds > PRESENT:
        by_waveform, look, channel = looks.waveforms[0]
        cluster = not search.readings or any(len(x.pulses) > 1 for x in search.readings)
        exact = _waveform_part(looks, look, channel, cluster=cluster)
        if exact.dry and by_waveform.log_odds > CERTAIN:
            return exact, by_waveform
    if not looks.patterns or _vouched(looks) <= PRESENT or _is_beating(sample, looks.patterns[0].presence):
        return exact, by_waveform if exact else looks.best
    if exact and exact.dry:
        if looks.best is by_waveform:
            return exact, by_waveform
        exact = exact if by_waveform.log_odds > SURE else None  # or the direct sound is too faint to tell kinds by
    presence, guess, _, names = looks.patterns[0]
    pattern = pattern_part(sample, guess.detector, guess.pulses, names)
    short = len(set(names)) == 1 and pattern.lasts <= 2 * CLICK_S * sample.rate
    pulses = detect_part(pattern, sample.audio) if exact or short else guess.pulses
    anywhere = _thinned(pattern, looks.sounding)
    choices: list[tuple[float, Part, Presence]] = [(math.inf, _with_examples(anywhere, looks), presence)]
    if exact:
        if (misfit := _misfit(exact, pattern, pulses, sample.audio)) < EXACT:
            return exact, by_waveform
        choices.append((misfit, exact, by_waveform))
    if short and len(pulses) >= 6 and (own := _waveform_of(pattern, pulses, looks)):
        choices.append((_misfit(own, pattern, pulses, sample.audio), own, presence))
    return min(choices, key=lambda choice: choice[0])[1:]
