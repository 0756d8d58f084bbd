"""A source whose pulses differ from one to the next: found by their envelopes, removed by `Exemplars`."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import cut_at, fade, place_at
from sepkit.dsp.tensors import indices, tiny
from sepkit.pulses.detect.envelopes import LONGEST_CYCLE_S, EnvelopeDetector, steady_beats
from sepkit.pulses.examples.reading import ExamplePulses
from sepkit.pulses.fits import Fits
from sepkit.pulses.learn.coherent import live_channels, normalised
from sepkit.pulses.remove.exemplars import Exemplars
from sepkit.pulses.rhythm import Rhythm
from sepkit.pulses.source import IncoherentPart
from sepkit.pulses.templates import Templates

EXAMPLE_S = 6.0
"""How much of the examples is kept to compare with."""
HEADROOM = 1.25
"""A spiky source's level errs high: one of its pulses left in costs more than a little background taken out."""
VARIES = 0.04
"""Pulses vary when their template leaves more than this share of their energy."""


def cycle_of(pulses: Fits, rate: int) -> int:
    gap = float(pulses.time.diff().median()) if len(pulses) > 1 else torch.inf
    return max(8, round(min(gap, 1.25 * LONGEST_CYCLE_S * rate)))


def varies(audio: Tensor, residual: Tensor, pulses: Fits, templates: Templates, *, alone: bool) -> bool:
    """Whether subtracting the templates from 1-D audio left much of the pulses behind.

    Unless the source sounds `alone`, what is left must also stand out from the sound just before each pulse.
    """
    if len(pulses) < 3:
        return False
    size = min(
        templates.reach(0.99 if alone else 0.9) + templates.lead,
        cycle_of(pulses, templates.rate) // (1 if alone else 3),
    )
    starts = pulses.time.long() - templates.lead // 2
    whole, left = (cut_at(x, starts, size).var(-1) for x in (audio, residual))
    if alone:
        return bool((left / whole).nanmedian() > VARIES)
    before = cut_at(residual, starts - 2 * size, size).var(-1)
    quiet = before <= before.median()
    return bool(((left - 3 * before) / whole)[quiet].nanmedian() > VARIES)


def extent(audio: Tensor, pulses: Fits, rate: int, *, alone: bool) -> tuple[int, int]:
    """Samples before and after an onset that belong to the pulse; a whole cycle if the source never rests."""
    cycle = cycle_of(pulses, rate)
    cycles = cut_at(audio, pulses.time.long() - cycle // 4, cycle).square()
    width = 2 * (cycle // 64) + 1
    profile = functional.avg_pool1d(cycles[:, None], width, 1, width // 2)[:, 0].quantile(0.5 if alone else 0.25, 0)
    if not alone and profile.max() > 8 * profile.quantile(0.2):
        profile = (profile - 2 * profile.quantile(0.2)).clamp(min=0)
    so_far = profile.cumsum(0) / (profile.sum() + tiny(profile))
    return max(0, cycle // 4 - int((so_far < 0.002).sum())), max(1, int((so_far < 0.997).sum()) - cycle // 4)


def own_example(audio: Tensor, pulses: Fits, templates: Templates) -> ExamplePulses:
    """Make an example from the pulses of 1-D audio that have the least else around them."""
    rate = templates.rate
    (before, after), cycle = extent(audio, pulses, rate, alone=False), cycle_of(pulses, rate)
    starts = pulses.time.long() - before
    count = min(len(pulses), max(3, min(len(pulses) // 3, round(EXAMPLE_S * rate / cycle))))
    chosen = (
        cut_at(audio, starts - cycle // 4, cycle + cycle // 4).var(-1).topk(count, largest=False).indices.sort().values
    )
    pieces = cut_at(audio, starts[chosen], before + after) * fade(before + after, templates.lead // 2, audio)
    places = indices(count, audio) * cycle + cycle // 4
    kinds = pulses.kind[chosen]
    example = place_at(pieces, places - before, count * cycle)
    return ExamplePulses(templates, example, Fits.at(places, kinds, torch.ones_like(pieces[:, 0])))


def recognise_incoherent(
    audio: Tensor, example: ExamplePulses, sensitivity: float
) -> tuple[EnvelopeDetector, Fits, int] | None:
    """The detector, the pulses and the best channel, if (n_channels, length) audio holds the example's source."""
    audio, _ = normalised(audio)
    detector = EnvelopeDetector.of(example, sensitivity)
    found = [(detector.find(audio[channel]), channel) for channel in live_channels(audio)[0]]
    found = [(pulses, channel) for pulses, channel in found if detector.convincing(pulses)]
    return (detector, *max(found, key=lambda pair: float(pair[0].evidence.sum()))) if found else None


def learn_incoherent(
    audio: Tensor, example: ExamplePulses, sensitivity: float, rhythm: Rhythm | None = None
) -> IncoherentPart | None:
    """Learn the source from (n_channels, length) audio and a stretch of it alone; None if it is not there."""
    rate, peak = example.templates.rate, example.audio.abs().max()
    example = replace(example, audio=example.audio / peak, rhythm=rhythm)
    if not (recognised := recognise_incoherent(audio, example, sensitivity)):
        return None
    (detector, pulses, channel), (audio, level) = recognised, normalised(audio)
    usual = detector.band_ratios(example.audio, example.pulses).nanmedian(0).values
    # The background can only add, so the lower bands' ratios are the source's own.
    ratios = torch.stack([detector.band_ratios(one, pulses).nanmedian(0).values / usual for one in audio])
    levels = ratios.nanquantile(0.4, -1).sqrt().nan_to_num(0) * level * (HEADROOM if example.audio.std() < 1 / 7 else 1)
    # On a channel that does not hear the source, the ratios only measure the background.
    scores = torch.stack([detector.scores_at(one, pulses).median() for one in audio])
    levels *= scores > 0.4 * scores[channel]
    if not detector.rhythm.period:
        detector = replace(detector, rhythm=Rhythm.of(pulses.time / rate, audio.shape[-1] / rate))
    templates = replace(example.templates, waves=example.templates.waves / peak * levels[:, None])
    variation = Exemplars.of(example.audio[: round(EXAMPLE_S * rate)], rate)
    return IncoherentPart(
        detector, variation, templates, channel, levels, extent(example.audio, example.pulses, rate, alone=True)
    )


def learn_from_pulses(audio: Tensor, pulses: Fits, templates: Templates, sensitivity: float) -> IncoherentPart | None:
    """Learn with no stretch of the source alone, from where its pulses are in (n_channels, length) audio."""
    one, rate = audio[live_channels(audio)[0][0]], templates.rate
    example = own_example(one - one.mean(), pulses, templates)
    return learn_incoherent(audio, example, sensitivity, Rhythm.of(pulses.time / rate, len(one) / rate))


def discover_incoherent(audio: Tensor, rate: int) -> tuple[Fits, Templates] | None:
    """With no example: pulses whose envelopes are alike and keep a strict beat, and their mean shape."""
    audio, level = normalised(audio)
    for channel in live_channels(audio)[0][:1]:
        beats, blank = steady_beats(audio[channel], rate), Templates(audio[None, :1, :1], ("pulse",), rate)
        if len(beats) >= 6:
            pulses = EnvelopeDetector.of(ExamplePulses(blank, audio[channel], beats)).find(audio[channel])
            gaps = pulses.time.diff()
            if (
                len(gaps) >= 5
                and ((gaps / gaps.median() - 1).abs() < 0.06).float().mean() > 0.7
                and pulses.evidence.median() > 0.9
            ):
                best = pulses.time[pulses.evidence.argmax(), None].long() - blank.lead
                return pulses, replace(
                    blank, waves=level * cut_at(audio[channel, None], best, cycle_of(pulses, rate) // 2)
                )
    return None
