"""The sound of given pulses: their templates if those suffice, or else what neighbours share and what is new."""

import math
import statistics
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sepkit.dsp.lockstep import batched, in_lockstep
from sepkit.dsp.ragged import stacked
from sepkit.pulses.clipping import bridged, clipped
from sepkit.pulses.fits import Fits
from sepkit.pulses.remove.leftover import NEGLIGIBLE, SLIGHT, left_over
from sepkit.pulses.remove.lists import Piece, excerpt, merged, same_device
from sepkit.pulses.remove.rooms import BEFORE_S as BEFORE_S
from sepkit.pulses.remove.rooms import FASTEST_S, MOST_TOGETHER, TEMPLATE_ERROR, RoomFit
from sepkit.pulses.remove.steady import Drone
from sepkit.pulses.series import columns
from sepkit.pulses.source import Part, Source, WaveformPart

PROBED = 40
"""Pulses in each of the runs on which the templates are judged."""
REPEATING, VARYING = "repeating", "varying"


def remove_pulses(
    source: Source, audio: Tensor, pulses: Fits, *, relabel: bool = True, shares: dict[str, Tensor] | None = None
) -> tuple[Tensor, Fits]:
    """What to subtract from (n_channels, length) audio to be rid of these pulses and of any steady sound.

    To `shares`, if given, are added the pulses' `REPEATING` and `VARYING` parts of it.

    Returns:
        That sound, and the pulses with refitted times, their energy and its error; with `relabel`, their kinds too, and
        with the beats that were missed, less the pulses that prove false.
    """
    sound, refitted, varying = torch.zeros_like(audio), [], shares[VARYING] if shares else None
    for part, own, first in source.shares(pulses):
        if len(own) and not any(isinstance(x, Drone) and x.whole for x in source.steady):
            more, own = _sound_of(part, audio - sound if first else audio, own, relabel, varying)
            sound += more
        refitted.append(Piece(own, first))
    if shares:
        shares[REPEATING] += sound - shares[VARYING]
    for steady in source.steady:
        sound += steady.heard_in(audio - sound)
    return sound, merged(refitted or [Piece(pulses, until=-math.inf)])


def _sound_of(part: Part, audio: Tensor, pulses: Fits, revise: bool, varying: Tensor | None) -> tuple[Tensor, Fits]:
    templates, left = part.templates, math.inf
    rate, channels = templates.rate, _loudest_first(templates.waves)
    if isinstance(part, WaveformPart):
        sound = rendered(part, audio, pulses)
        final = not part.variation or 0 < part.period < FASTEST_S
        # Templates that fill a steady period hold the echoes of earlier pulses, whatever kind those were.
        folded = part.dry is not None and 0 < part.period * rate < templates.length
        if final or ((left := _left_by(sound, audio, channels[0], rate, pulses)) <= NEGLIGIBLE and not folded):
            return sound, _with_errors(pulses, templates.waves)
    sound = torch.zeros_like(audio)
    return sound, RoomFit(part, rate, audio, channels, sound, varying, revise, left > SLIGHT).refitted(pulses)


@batched(lambda waves: (waves.device, waves.dtype, waves.shape[:2]))
def _loudest_first(waves: list[Tensor]) -> list[list[int]]:
    """The channels of (n_kinds, n_channels, length) templates."""
    return stacked(waves).square().sum((1, 3)).argsort(descending=True, stable=True).tolist()


def _left_by(sound: Tensor, audio: Tensor, channel: int, rate: int, pulses: Fits) -> float:
    """How much of the pulses is left when this sound is subtracted, judged on a few runs of them."""
    if len(pulses) < 3:
        return 0.0
    times = columns(pulses, names=("time",))[0]

    def probe(run: Any) -> float | None:
        first = int(run[len(run) // 2 - min(len(run), PROBED) // 2])
        rows = range(first, first + min(len(run), PROBED))
        span = slice(start := max(0, int(times[first]) - rate // 4), int(times[rows[-1]]) + rate // 2)
        return left_over(audio[channel, span], sound[channel, span], excerpt(pulses, rows, start), rate=rate)

    shares = in_lockstep(probe, np.array_split(np.arange(len(pulses)), 1 + min(2, len(pulses) // MOST_TOGETHER)))
    return statistics.median_high([x for x in shares if x is not None] or [0.0])


@batched(lambda pulses, waves: (*same_device(pulses), waves.shape[:2]))
def _with_errors(lists: list[Fits], templates: list[Tensor]) -> list[Fits]:
    pulses, waves = Fits.packed(lists), stacked(templates, max(x.shape[-1] for x in templates) + 1)
    size, steep = (x.square().sum((2, 3))[pulses.owner, pulses.kind] for x in (waves, waves.diff()))
    energy = pulses.gain.square() * size
    error = pulses.gain_variance * size + pulses.time_variance * steep * pulses.gain.square()
    return replace(pulses, energy=energy, error=error + TEMPLATE_ERROR * energy).apart()


def rendered(part: WaveformPart, audio: Tensor, pulses: Fits) -> Tensor:
    sound = part.detector.templates.render(pulses.hedged(), audio.shape[-1])
    if (missing := clipped(audio)) is not None:
        turned = part.turned(audio)
        sound = _declipped(sound, turned, bridged(turned - sound, missing, part.detector.templates.rate), missing)
    return part.restoration @ sound


def _declipped(sound: Tensor, audio: Tensor, rest: Tensor, missing: Tensor) -> Tensor:
    """The tops that were clipped off the pulses must not appear, inverted, in the background."""
    return torch.where(missing & (sound.abs() > 0.05 * audio.abs()), audio - rest, sound)
