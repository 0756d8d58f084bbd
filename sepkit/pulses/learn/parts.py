"""From the best guesses at a sound to the model that detection and removal use."""

from dataclasses import replace

from torch import Tensor

from sepkit.dsp.framing import cut_at, fade
from sepkit.dsp.tensors import indices
from sepkit.pulses.detect.stage import detect_part
from sepkit.pulses.examples.patterns import seeds_in
from sepkit.pulses.fits import Fits
from sepkit.pulses.learn import coherent
from sepkit.pulses.learn.presence import PRESENT, Presence
from sepkit.pulses.learn.search import CLICK_S, SURE, Looks, PatternLook, Sample, Search, is_click
from sepkit.pulses.remove.steady import Lines
from sepkit.pulses.remove.variances import EXAMPLE_LEAD_S
from sepkit.pulses.source import Part, PatternPart, WaveformPart
from sepkit.pulses.spectrogram import Spectrogram
from sepkit.pulses.templates import LONGEST_S, Templates

DIRECT_S = 0.012
"""Of an example, what is taken for the direct sound."""
EXACT = 0.04
"""A waveform repeats if it leaves less than this share of its clearest pulses."""


def _pattern_part(search: Search, sample: Sample, look: PatternLook) -> PatternPart:
    audio, level = coherent.normalised(sample.audio)
    guess, names = look.guess, look.names
    part = PatternPart(guess.detector, level, Templates(audio[None, :, :1], names, sample.rate))
    pulses = guess.detector.at_onsets(guess.pulses, Spectrogram(audio, audio, audio, sample.rate))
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
    gap = int(marks.diff().median()) if len(marks) > 1 else len(example.audio)
    lead = round(EXAMPLE_LEAD_S * sample.rate)
    return cut_at(
        example.audio / example.audio.abs().max(), marks + heard.hop - lead, max(2 * lead, lead + gap - lead // 2)
    )


def _dry(search: Search, names: tuple[str, ...]) -> Templates | None:
    """The start of each kind's own example, where a room is then the same for all kinds."""
    given = search.templates
    if not given or len(set(names)) < max(2, len(names)) or not is_click(given):
        return None
    waves = given.waves[[given.names.index(name) for name in names]]
    size = min(given.length, given.lead + round(DIRECT_S * given.rate))
    return Templates(
        waves[..., :size] * fade(2 * size, size // 3, waves)[size:] / waves.norm(dim=-1).max(), names, given.rate
    )


def _same_pulses(waveform: Fits, pattern: Fits, part: PatternPart, own_period: float) -> bool:
    """Whether the waveform finds nearly all that the pattern does, and does not break its pulses into several."""
    slack = 0.02 * part.templates.rate
    lags = waveform.time[:, None] - pattern.time
    inside = ((lags > -slack) & (lags < part.lasts + slack)).sum(0)
    covered = (pattern.confidence * (inside > 0)).sum() > 0.85 * pattern.confidence.sum()
    steady_train = (
        own_period
        and len(waveform) * own_period > 0.8 * float(pattern.time[-1] - pattern.time[0]) / part.templates.rate * 0.6
    )
    return bool(covered and (steady_train or (inside > 1).float().mean() < 0.15))


def _repeats_exactly(exact: WaveformPart, pattern: PatternPart, audio: Tensor) -> bool:
    pulses = detect_part(exact, audio)
    if not len(pulses) or not _same_pulses(pulses, detect_part(pattern, audio), pattern, exact.period):
        return False
    templates, turned = exact.detector.templates, exact.turned(audio)
    sound = templates.render(pulses, audio.shape[-1])
    size = (
        min(
            max(templates.reach(0.9), pattern.lasts),
            int(pulses.time.diff().median()) if len(pulses) > 1 else audio.shape[-1],
        )
        + templates.lead
    )
    starts = pulses.time[:200].long() - templates.lead
    whole, left, before = (
        cut_at(x[0].diff(), starts - back, size).var(-1)
        for x, back in ((sound, 0), (turned - sound, 0), (turned - sound, 3 * size))
    )
    missed = (left - 2 * before.minimum(before.median())) / whole
    lacks_a_kind = len(pattern.templates.names) > len(templates.names) and missed.quantile(0.85) > 0.25
    return exact.dry is not None or bool(missed.quantile(0.25) < EXACT and not lacks_a_kind)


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


def learned_part(search: Search, looks: Looks) -> tuple[Part | None, Presence]:
    sample, exact, pattern = looks.sample, None, None
    if looks.patterns and _vouched(looks) > PRESENT and not _is_beating(sample, looks.patterns[0][0]):
        pattern = _pattern_part(search, sample, looks.patterns[0])
    if looks.waveforms and looks.waveforms[0][0].log_odds > PRESENT:
        _, look, channel = looks.waveforms[0]
        cluster = not search.readings or any(len(x.pulses) > 1 for x in search.readings)
        exact = coherent.learn_waveforms(sample.audio, look, channel, cluster=cluster)
        exact = replace(
            exact,
            dry=_dry(search, exact.templates.names),
            examples=_shown(search, sample, exact.lasts),
            variation=search.by_pattern,
        )
    surer = exact and exact.dry and pattern and looks.best is looks.waveforms[0][0]
    if exact and (not pattern or surer or _repeats_exactly(exact, pattern, sample.audio)):
        return exact, looks.waveforms[0][0]
    return pattern, looks.patterns[0][0] if pattern else looks.best
