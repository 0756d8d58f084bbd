"""Revise a list of pulses while their room is fitted: their kinds, the beats that were missed, and the false ones.

Each doubt is put into the fit as a starting gain, and the gain that comes out settles it.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from sepkit.dsp.framing import Frames, blur
from sepkit.dsp.lockstep import batched
from sepkit.dsp.ragged import Signals, each
from sepkit.dsp.tensors import indices, power, ramp, tiny
from sepkit.pulses.detect.matched import Detector, strongest
from sepkit.pulses.detect.neighbours import FEWEST, neighbour_lags
from sepkit.pulses.fits import Fits
from sepkit.pulses.remove.lists import same_device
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
    """The median gain of each pulse's kind."""
    own = pulses.kind == indices(int(pulses.kind.max()) + 1, pulses.kind)[:, None]
    return pulses.rows.median(pulses.gain.abs().where(own, torch.nan))[pulses.kind, pulses.owner]


def by_direct_sound(dry: Templates, audio: Tensor, pulses: Fits) -> Fits:
    """Kinds to start from. Templates that have adapted to a room tell places in it apart, more than kinds."""
    return _as_found(pulses, Detector(dry).refit(audio[None], None, pulses))


@batched(same_device)
def _as_found(lists: list[Fits], refitted: list[Fits]) -> list[Fits]:
    found = Fits.packed(refitted)
    return _restarted(Fits.packed(lists), found.kind, _usual_gains(found))


@batched(lambda dry, _, pulses: (dry.rate, dry.waves.shape, *same_device(pulses)))
def by_colour(dries: list[Templates], audios: list[Tensor], lists: list[Fits]) -> list[Fits]:
    """Kinds to start from where the direct sound is lost in the echo, which still has its colour."""
    pulses, rate, waves = Fits.packed(lists), dries[0].rate, torch.stack([x.waves for x in dries])[:, :, 0]
    frames, owner = Frames.lasting(COLOUR_S / 3, rate, 2), pulses.owner
    heard = Signals.of(audios).cut(owner, pulses.time.long() - dries[0].lead, round(COLOUR_S * rate))
    kinds, own = (blur(power(frames.stft(x)).sum(-2), 1) for x in (waves, heard))
    weights = (kinds / kinds.amax(-1, keepdim=True)).amax(1).sqrt()[owner]
    kinds, own = ((x + 1e-4 * x.amax(-1, keepdim=True) + tiny(x)).log() for x in (kinds, own))
    # What all pulses have in common is the room's, and a pulse's level is its own.
    kinds, own = (kinds - kinds.mean(1, keepdim=True))[owner], own - pulses.rows.mean(own.T).T[owner]
    own = own - (own * weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True)
    return _restarted(pulses, ((own * weights)[:, None] * kinds).sum(2).argmax(1), torch.ones_like(pulses.gain))


def _restarted(pulses: Fits, kind: Tensor, usual: Tensor) -> list[Fits]:
    real = (pulses.confidence / pulses.margin.sigmoid()).clamp(max=1)
    gain = usual * (2 * pulses.gain / _usual_gains(pulses)).clamp(0.05, 1) + tiny(usual)
    return replace(pulses, kind=kind, gain=gain, confidence=real, margin=torch.full_like(gain, torch.inf)).apart()


@batched(same_device)
def on_every_beat(lists: list[Fits], audios: list[Tensor], periods: list[float], *, rate: int) -> list[Fits]:
    """A train of about this period, in samples, with a pulse on each beat, and any off the beat made faint."""
    rows = (pulses := Fits.packed(lists)).rows
    intervals, period = rows.steps(pulses.time, math.nan), each(periods, pulses.time)[rows.owner]
    intervals = intervals.where(near := (intervals - period).abs() < 0.1 * period, torch.nan)
    period = rows.median(intervals)[rows.owner]
    slack = (6 * rows.median((intervals / period - 1).abs())).clamp(min=ON_BEAT)
    beats = neighbour_lags(pulses).abs() / period[:, None]
    kept = (((beats - beats.round()).abs() < slack[rows.owner, None]) & (beats > 0.5) & (beats < MOST_SKIPPED)).sum(
        1
    ) > 1
    steady = (rows.sum(near) >= 2 * FEWEST) & (slack <= 4 * ON_BEAT) & (rows.mean(kept.float()) >= STEADY)
    kept, period = kept | ~steady[rows.owner], period.where(steady[rows.owner], torch.nan)
    own, strays = pulses[kept], pulses[~kept]
    strays = replace(strays, gain=0.3 * strays.gain, confidence=strays.confidence.clamp(max=STRAY))
    if len(missed := _missed(own, period[kept, None], slack[own.owner, None])):
        missed = replace(missed, gain=missed.gain * _room_for(missed, own, Signals.of(audios), rate))
    return Fits.joined([own, missed, strays]).in_order().apart()


def _room_for(missed: Fits, found: Fits, audio: Signals, rate: int) -> Tensor:
    """The share of a pulse that each missed beat could hide. In a quiet pause, a whole one would outweigh all else."""
    frames = Frames.lasting(COLOUR_S / 3, rate, 2)
    there, usual = (
        blur(power(frames.stft(audio.cut(x.owner, x.time.long(), round(COLOUR_S * rate)))).sum(1), 2)
        for x in (missed, found)
    )
    usual = found.rows.median(usual.T).T[missed.owner]
    return (2 * (there / (usual + tiny(usual))).median(1).values.sqrt()).clamp(1e-3, 1)


def _missed(pulses: Fits, period: Tensor, slack: Tensor) -> Fits:
    """A faint copy of the nearer pulse on each beat that is empty."""
    gaps = pulses.rows.steps(pulses.time, 0).roll(-1)[:, None]
    count, steps = (gaps / period).round(), ramp(MOST_SKIPPED, gaps) + 1
    empty = (steps < count) & (count <= MOST_SKIPPED) & ((gaps / period - count).abs() < 2 * slack)
    rows, columns = empty.nonzero().T
    times = (pulses.time[:, None] + gaps * steps / count)[rows, columns]
    missed = replace(pulses[rows + (2 * steps > count)[rows, columns]], time=times, rival_time=times)
    return replace(missed, gain=0.6 * missed.gain, confidence=missed.confidence.clamp(STRAY + 0.1, MISSED))


@batched(same_device)
def borne_out(lists: list[Fits], firsts: list[Fits], *, radius: float, by_waveform: bool) -> list[Fits]:
    """The refitted pulses that are not an echo or some sound of the background's, with gains on the first ones' scale.

    One that was found `by_waveform` has shown its direct sound, and stands even where its response fits poorly.
    """
    pulses, first = Fits.packed(lists), Fits.packed(firsts)
    least = torch.where(pulses.confidence > STRAY, LEAST_GAIN, LEAST_STRAY_GAIN)
    pulses = pulses[
        (pulses.gain > least * _usual_gains(pulses)) | ((pulses.confidence > MISSED) & by_waveform)
    ].in_order()
    # A stray that was moved and the beat that was put in for it may have met.
    pulses = pulses[strongest(pulses, pulses.gain, radius)]
    gain = pulses.gain * (first.rows.median(first.gain) / pulses.rows.median(pulses.gain))[pulses.owner]
    return replace(pulses, gain=gain, confidence=pulses.confidence * pulses.margin.sigmoid()).apart()
