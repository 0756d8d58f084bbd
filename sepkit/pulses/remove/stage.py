"""The sound of given pulses."""

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.events import burst_numbers
from sepkit.pulses.clipping import bridged, clipped
from sepkit.pulses.fits import Fits
from sepkit.pulses.source import CoherentPart, IncoherentPart, Source


def remove_pulses(source: Source, audio: Tensor, pulses: Fits) -> Tensor:
    """What to subtract from (n_channels, length) audio to be rid of these pulses, and of no others."""
    sound = torch.zeros_like(audio)
    for part, own, first in source.shares(pulses):
        sound += sound_of(part, audio - sound if first else audio, own)
    return sound


def sound_of(part: CoherentPart | IncoherentPart, audio: Tensor, pulses: Fits) -> Tensor:
    if not len(pulses):
        return torch.zeros_like(audio)
    return _rendered(part, audio, pulses) if isinstance(part, CoherentPart) else _filtered(part, audio, pulses)


def _rendered(part: CoherentPart, audio: Tensor, pulses: Fits) -> Tensor:
    sound = part.detector.templates.render(pulses.hedged(), audio.shape[-1])
    if (missing := clipped(audio)) is not None:
        # The tops that were clipped off the pulses must not appear, inverted, in the background.
        turned = part.turned(audio)
        rest = bridged(turned - sound, missing, part.templates.rate)
        sound = torch.where(missing & (sound.abs() > 0.05 * turned.abs()), turned - rest, sound)
    return part.restoration @ sound


def _filtered(part: IncoherentPart, audio: Tensor, pulses: Fits) -> Tensor:
    audio, sound = audio - audio.mean(-1, keepdim=True), torch.zeros_like(audio)
    for channel in part.levels.nonzero()[:, 0].tolist():
        sound[channel] = part.variation.heard_in(audio[channel] / part.levels[channel]) * part.levels[channel]
    return sound * _gate(part, pulses, audio.shape[-1])


def _gate(part: IncoherentPart, pulses: Fits, length: int) -> Tensor:
    """(length,) weight that is 1 where the source sounds."""
    (before, after), rate = part.extent, part.templates.rate
    starts, stops = pulses.time - before, pulses.time + after
    if before + after > 0.7 * part.period * rate > 0:
        # A source that never rests also sounds through missed beats, and just outside a burst.
        joined = burst_numbers(pulses.time / rate, part.period).diff(append=pulses.kind[:1] - len(pulses)) == 0
        starts, stops = (
            starts - 2 * part.period * rate,
            torch.where(joined, stops.roll(-1), stops + 2 * part.period * rate),
        )
    edge = part.templates.lead
    steps = torch.cat([starts - edge, stops + edge]).long().clamp(0, length)
    counts = steps[: len(pulses)].bincount(minlength=length + 1) - steps[len(pulses) :].bincount(minlength=length + 1)
    inside = (counts.cumsum(0)[:length] > 0).to(pulses.gain)
    return functional.avg_pool1d(inside[None], 2 * edge + 1, 1, edge, count_include_pad=False)[0]
