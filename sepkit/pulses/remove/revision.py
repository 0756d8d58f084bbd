"""Revise a list of pulses while their room is fitted: their kinds, the beats that were missed, and the false ones.

Each doubt is put into the fit as a starting gain, and the gain that comes out settles it.
"""

from dataclasses import replace

import torch
from torch import Tensor

from sepkit.dsp.framing import Frames, blur, cut_at
from sepkit.dsp.tensors import power, ramp, tiny
from sepkit.pulses.detect.matched import Detector
from sepkit.pulses.detect.neighbours import FEWEST, neighbour_lags
from sepkit.pulses.fits import Fits
from sepkit.pulses.templates import Templates

COLOUR_S = 0.045
ON_BEAT = 0.03
"""Of the period, by which a pulse may miss its beat."""
STEADY = 0.7
"""The share of pulses that keep the beat in a train whose other beats are looked at again."""
MOST_SKIPPED = 8
MISSED, STRAY = 0.8, 0.5
"""The most confidence of a pulse that only the rhythm called for, and of one that is off the beat."""
LEAST_GAIN, LEAST_STRAY_GAIN = 0.15, 0.5
"""Of its kind's usual gain, that a refitted pulse must have."""


def _usual_gains(pulses: Fits) -> Tensor:
    return pulses.gain.abs().where(pulses.kind[:, None] == pulses.kind, torch.nan).nanmedian(1).values


def by_direct_sound(dry: Templates, audio: Tensor, pulses: Fits) -> Fits:
    """Kinds to start from. Templates that have adapted to a room tell places in it apart, more than kinds."""
    found = Detector(dry).refit(audio[None], None, pulses)
    return _restarted(pulses, found.kind, _usual_gains(found))


def by_colour(dry: Templates, audio: Tensor, pulses: Fits) -> Fits:
    """Kinds to start from where the direct sound is lost in the echo, which still has its colour."""
    frames = Frames.lasting(COLOUR_S / 3, dry.rate, 2)
    heard = cut_at(audio, pulses.time.long() - dry.lead, round(COLOUR_S * dry.rate))
    kinds, own = (blur(power(frames.stft(x)).sum(1), 1) for x in (dry.waves[:, 0], heard))
    weights = (kinds / kinds.amax(1, keepdim=True)).amax(0).sqrt()
    kinds, own = ((x + 1e-4 * x.amax(1, keepdim=True) + tiny(x)).log() for x in (kinds, own))
    # What all pulses have in common is the room's, and a pulse's level is its own.
    kinds, own = (x - (x @ weights / weights.sum())[:, None] for x in (kinds - kinds.mean(0), own - own.mean(0)))
    kind = ((own * weights) @ kinds.T).argmax(1)
    return _restarted(pulses, kind, torch.ones_like(pulses.gain))


def _restarted(pulses: Fits, kind: Tensor, usual: Tensor) -> Fits:
    real = (pulses.confidence / pulses.margin.sigmoid()).clamp(max=1)
    gain = usual * (2 * pulses.gain / _usual_gains(pulses)).clamp(0.05, 1) + tiny(usual)
    return replace(pulses, kind=kind, gain=gain, confidence=real, margin=torch.full_like(gain, torch.inf))


def on_every_beat(pulses: Fits, period: float) -> Fits:
    """A train of about this period, in samples, with a pulse on each beat, and any off the beat made faint."""
    intervals = pulses.time.diff()
    if len(intervals := intervals[(intervals - period).abs() < 0.1 * period]) < 2 * FEWEST:
        return pulses
    period = float(intervals.median())
    slack, beats = (
        max(ON_BEAT, 6 * float((intervals / period - 1).abs().median())),
        neighbour_lags(pulses).abs() / period,
    )
    kept = (((beats - beats.round()).abs() < slack) & (beats > 0.5) & (beats < MOST_SKIPPED)).sum(1) > 1
    if slack > 4 * ON_BEAT or kept.float().mean() < STEADY:
        return pulses
    own, strays = pulses[kept], pulses[~kept]
    gaps = own.time.diff(append=own.time[-1:])[:, None]
    count, steps = (gaps / period).round(), ramp(MOST_SKIPPED, gaps) + 1
    rows, columns = (
        ((steps < count) & (count <= MOST_SKIPPED) & ((gaps / period - count).abs() < 2 * slack)).nonzero().T
    )
    times = (own.time[:, None] + gaps * steps / count)[rows, columns]
    missed = replace(own[rows + (2 * steps > count)[rows, columns]], time=times, rival_time=times)
    missed = replace(missed, gain=0.6 * missed.gain, confidence=missed.confidence.clamp(STRAY + 0.1, MISSED))
    strays = replace(strays, gain=0.3 * strays.gain, confidence=strays.confidence.clamp(max=STRAY))
    return Fits.joined([own, missed, strays]).in_order()


def borne_out(pulses: Fits, *, by_waveform: bool) -> Tensor:
    """Which of the refitted pulses are not an echo, or some sound of the background's.

    One that was found `by_waveform` has shown its direct sound, and stands even where its response fits poorly.
    """
    least = torch.where(pulses.confidence > STRAY, LEAST_GAIN, LEAST_STRAY_GAIN)
    return (pulses.gain > least * _usual_gains(pulses)) | ((pulses.confidence > MISSED) & by_waveform)
