"""Give listed pulses their exact times and their gains. None is added, dropped or given another kind."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from sepkit.dsp.events import Events
from sepkit.dsp.lockstep import batched
from sepkit.pulses.clipping import clipped
from sepkit.pulses.detect.matched import Detector, Matching, fit_key
from sepkit.pulses.detect.patterns import onset_frames
from sepkit.pulses.detect.stage import SAME_PULSE_S, detect_part
from sepkit.pulses.fits import Fits
from sepkit.pulses.learn.waveforms import FAINT
from sepkit.pulses.source import PatternPart, Source, WaveformPart
from sepkit.pulses.spectrogram import Spectrogram

BY_HAND_S = 0.008
"""How far from its click a mark that was placed by hand may lie."""
OWN_SHARE = 0.45
"""Of the way to the next mark, which is as far as a mark may move."""


def fit_listed(source: Source, audio: Tensor, listed: Events) -> Fits:
    """The listed pulses that lie in the audio, with their gains and exact times. Only times and kinds are read."""
    rows = _inside(listed, audio.shape[-1] / source.rate)
    time, kind = (
        torch.tensor(rows[name].tolist(), dtype=torch.float64, device=audio.device) for name in ("time_s", "kind")
    )
    found = [Fits.none(audio)]
    for part, own, first in source.shares(Fits.at(time * source.rate, kind.long(), audio.new_ones(len(time)))):
        if len(own) and isinstance(part, WaveformPart):
            own = by_waveform(part.detector, part.turned(audio), clipped(audio), own)
        elif len(own) and isinstance(part, PatternPart):
            own = _by_pattern(part, audio, own)
        found.append(replace(own, kind=own.kind + first, rival=own.rival + first))
    return Fits.joined(found).in_order()


def as_given(fitted: Events, listed: Events, seconds: float) -> Events:
    """Mark the events that `fit_listed` led to in so many seconds of audio, and note how far each has moved."""
    rows, marks = fitted.rows.copy(), _inside(listed, seconds)
    own, theirs = (x["kind"].argsort(kind="stable") for x in (rows, marks))
    rows["time_s"] = rows["time_s"].clip(max=seconds)
    rows["moved_s"][own] = rows["time_s"][own] - marks["time_s"][theirs]
    rows["given"], rows["confidence"] = True, 1
    return replace(fitted, rows=rows)


def _inside(listed: Events, seconds: float) -> np.ndarray:
    return listed.rows[(listed.rows["time_s"] >= 0) & (listed.rows["time_s"] < seconds)]


def _room(marks: Fits, most: float) -> Tensor:
    """Samples by which each mark may move."""
    gaps = marks.rows.steps(marks.time, torch.inf)
    return (OWN_SHARE * gaps.minimum(gaps.roll(-1))).clamp(max=most)


@batched(fit_key)
def by_waveform(
    detectors: list[Detector], audio: list[Tensor], missing: list[Tensor | None], listed: list[Fits]
) -> list[Fits]:
    """A time is trusted to a millisecond, unless the pulse is clearly a little further off."""
    matching, marks = Matching.of(detectors, audio, missing), Fits.packed(listed)
    near, reach = matching.fitted_at(marks), round(BY_HAND_S * matching.rate)

    def prior(rows: Tensor, kind: Tensor, fit: dict[str, Tensor]) -> Tensor:
        own = (kind == marks.kind[rows, None]) & ((fit["time"] - marks.time[rows, None]).abs() < room[rows, None])
        return torch.where(own, 0, -torch.inf)

    room, start, radii = _room(marks, reach), replace(marks, gain=near.gain), [reach] * len(detectors)
    far = matching.fitter.refit(matching.audio, matching.missing, start, removed=False, prior=prior, radii=radii)
    better = ((far.time - near.time).abs() > 1) & (far.evidence > near.evidence.clamp(min=0) + FAINT)
    if better.any():
        near = matching.fitted_at(replace(marks, time=far.time.where(better, marks.time)))
    return near.apart()


def nearest(times: Tensor, others: Tensor) -> Tensor:
    """For each time, the index of the nearest of the sorted others, of which there must be one."""
    return torch.bucketize(times, (others[1:] + others[:-1]) / 2)


def _by_pattern(part: PatternPart, audio: Tensor, marks: Fits) -> Fits:
    """Marks go to where the pattern matches. Those with no match move as the others do, and removal aligns all."""
    rate, time = part.templates.rate, marks.time
    if len(found := detect_part(part, audio)):
        moves = found.time[nearest(time, found.time)] - time
        matched = moves.abs() < _room(marks, SAME_PULSE_S * rate)
        usual = moves.where(matched, torch.nan).nanmedian().nan_to_num(0)
        time = (time + moves.where(matched, usual)).clamp(0, audio.shape[-1] - 1)
    heard = Spectrogram.of((audio - audio.mean(-1, keepdim=True)) / part.level, rate, part.detector.whitener)
    place = onset_frames(heard, replace(marks, time=time)) - part.detector.late
    return Fits.at(time, marks.kind, part.detector.gains(heard, place, marks.kind)).in_order()
