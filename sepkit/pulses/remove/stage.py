"""The sound of given pulses: their templates if those suffice, or else what neighbours share and what is new."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from sepkit.dsp.framing import place_at
from sepkit.dsp.tensors import add_at, indices
from sepkit.pulses.clipping import bridged, clipped
from sepkit.pulses.detect.matched import strongest
from sepkit.pulses.detect.neighbours import burst_numbers, without_reflections
from sepkit.pulses.fits import Fits
from sepkit.pulses.remove.alignment import aligned
from sepkit.pulses.remove.responses import LONGEST_ECHO_S, SLIGHT, Shared, left_over, shared_sounds
from sepkit.pulses.remove.revision import borne_out, by_colour, by_direct_sound, on_every_beat
from sepkit.pulses.remove.steady import Drone
from sepkit.pulses.remove.variances import unshared_sound
from sepkit.pulses.source import Part, PatternPart, Source, WaveformPart

MOST_TOGETHER = 192
"""Pulses that are fitted together."""
APART_S = 8.0
"""Pulses further apart than this, and than a burst's, are fitted apart, so that pauses cost no time."""
PROBED = 40
NEGLIGIBLE = 0.004
"""Of `left_over`. Exact templates leave under half of this, and a room over four times as much."""
BEFORE_S = 0.012
"""How much earlier than its onset in the spectrogram a sound may start."""
FASTEST_S = 0.012
"""Pulses closer than this run together in a spectrogram, so only their templates can remove them."""
TEMPLATE_ERROR = 1e-4
"""The share of a pulse that an exact template is taken to miss, besides the errors of its gain and time."""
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
    sound, refitted = torch.zeros_like(audio), [pulses[:0]]
    for part, own, first in source.shares(pulses):
        if len(own) and not any(isinstance(x, Drone) and x.whole for x in source.steady):
            more, own = _sound_of(
                part, audio - sound if first else audio, own, relabel, shares[VARYING] if shares else None
            )
            sound += more
        refitted.append(replace(own, kind=own.kind + first, rival=own.rival + first))
    if shares:
        shares[REPEATING] += sound - shares[VARYING]
    for steady in source.steady:
        sound += steady.heard_in(audio - sound)
    return sound, Fits.joined(refitted).in_order()


def _sound_of(part: Part, audio: Tensor, pulses: Fits, revise: bool, varying: Tensor | None) -> tuple[Tensor, Fits]:
    rate, channels = part.templates.rate, part.templates.waves.norm(dim=(0, 2)).argsort(descending=True).tolist()
    left = math.inf
    if isinstance(part, WaveformPart):
        sound = rendered(part, audio, pulses)
        final = not part.variation or 0 < part.period < FASTEST_S
        if final or (left := _left_by(sound[channels[0]], audio[channels[0]], rate, pulses)) <= NEGLIGIBLE:
            return sound, _with_errors(part, pulses)
    sound, refitted = torch.zeros_like(audio), []
    for own, until in _groups(without_reflections(pulses, rate) if revise else pulses, part):
        start = max(0, int(own.time[0]) - rate)
        stop = min(audio.shape[-1], int(own.time[-1]) + part.lasts + round(LONGEST_ECHO_S * rate))
        own = replace(own, time=own.time - start)
        for channel in channels:
            heard, leading = audio[channel, start:stop] - sound[channel, start:stop], channel == channels[0]
            if (level := heard.std()) > 0:
                heard = (heard - heard.mean()) / level
                found, fresh, fitted = _fitted(
                    part, heard, own, until - start, leading=leading, revise=revise and leading, varies=left > SLIGHT
                )
                sound[channel, start:stop] += level * found
                if varying is not None:
                    varying[channel, start:stop] += level * fresh
                if leading:
                    own = replace(fitted, energy=fitted.energy * level**2, error=fitted.error * level**2)
        refitted.append(replace(own, time=own.time + start)[own.time < until - start])
    return sound, Fits.joined(refitted)


def _groups(pulses: Fits, part: Part) -> Iterator[tuple[Fits, float]]:
    """Runs of pulses, each followed by those that sound in its echo; and the time at which the run's own end."""
    rate = part.templates.rate
    breaks = (pulses.time.diff() > max(APART_S, 5 * part.period) * rate).nonzero()[:, 0] + 1
    # A few lone pulses have only each other to be compared with.
    runs = indices(len(pulses), breaks).tensor_split(breaks.tolist() if len(pulses) > 8 * len(breaks) else [])
    for rows in (x for run in runs for x in run.tensor_split(-(-len(run) // MOST_TOGETHER))):
        first, stop = int(rows[0]), int(rows[-1]) + 1
        later = int((pulses.time[stop : stop + MOST_TOGETHER // 4] < pulses.time[stop - 1] + rate).sum())
        yield pulses[first : stop + later], float(pulses.time[stop - 1 : stop + 1].mean()) if later else math.inf


def _fitted(
    part: Part, audio: Tensor, pulses: Fits, until: float, *, leading: bool, revise: bool, varies: bool
) -> tuple[Tensor, Tensor, Fits]:
    """One channel's sound of the pulses before `until`, and its unshared part. The `leading` one settles times."""
    rate, errors = part.templates.rate, []
    sound = others = torch.zeros_like(audio)
    if len(pulses) > 2:
        if isinstance(part, PatternPart) and leading:  # kinds that share one room must share one onset too
            alike = replace(pulses, kind=pulses.kind * (part.dry is None))
            pulses = replace(pulses, time=aligned(audio, rate, alike, part.lasts).time)
        if shared := _shared(part, audio, pulses, leading=leading, revise=revise):
            fitted, errors = shared.pulses, [(shared.error, shared.hop)]
            own = fitted.time < until
            sound, others = (place_at(shared.sounds[rows], shared.starts[rows], len(audio)) for rows in (own, ~own))
            pulses = _revised(part, pulses, fitted) if part.dry and revise else replace(pulses, time=fitted.time)
    fresh, sharp = torch.zeros_like(audio), isinstance(part, WaveformPart)
    if varies or not errors:
        rest, own_pulses = audio - sound - others, pulses[pulses.time < until]
        fresh, filtered, hop = unshared_sound(rest, rate, own_pulses, part.lasts, part.examples, sound, sharp=sharp)
        sound, errors = sound + fresh, [*errors, (filtered, hop)]
    error = torch.stack([_by_pulse(pulses, *x) for x in errors]).sum(0)
    energy, left = (_by_pulse(pulses, x.square(), 1) for x in (sound, audio - sound - others))
    return sound, fresh, replace(pulses, energy=energy, error=error.minimum(2 * left) + 2 * TEMPLATE_ERROR * energy)


def _shared(part: Part, audio: Tensor, pulses: Fits, *, leading: bool, revise: bool) -> Shared | None:
    rate, dry, rough = part.templates.rate, part.dry.waves[:, 0] if part.dry else None, isinstance(part, PatternPart)
    before = round(BEFORE_S * rate) if rough else 3 * part.templates.lead
    if part.dry and revise:
        pulses = on_every_beat((by_colour if rough else by_direct_sound)(part.dry, audio, pulses), part.period * rate)
    pulses, burst = (
        replace(pulses, gain=pulses.gain / pulses.gain.median()),
        burst_numbers(pulses, rate, [part.period]),
    )
    astray = rough and leading and dry is not None
    shared = shared_sounds(
        audio, rate, pulses, burst, dry, before, part.lasts, relabel=revise, astray=astray and revise
    )
    if shared and astray:  # the dry sound shows the onset better than the spectrogram did
        time = shared.pulses.time + shared.arrival + part.templates.lead
        return replace(shared, pulses=replace(shared.pulses, time=time))
    return shared


def _revised(part: Part, pulses: Fits, fitted: Fits) -> Fits:
    """The refitted pulses that stand, with gains on the scale of the first ones'."""
    fitted = fitted[borne_out(fitted, by_waveform=isinstance(part, WaveformPart))].in_order()
    # A stray that was moved and the beat that was put in for it may have met.
    fitted = fitted[strongest(fitted, fitted.gain, FASTEST_S * part.templates.rate * isinstance(part, PatternPart) + 1)]
    gain = fitted.gain * (pulses.gain.median() / fitted.gain.median())
    return replace(fitted, gain=gain, confidence=fitted.confidence * fitted.margin.sigmoid())


def _by_pulse(pulses: Fits, energies: Tensor, hop: int) -> Tensor:
    """Energies at every `hop` samples, summed from just before each pulse to just before the next."""
    middles = pulses.time[1:] - 0.1 * pulses.time.diff()
    return add_at(
        torch.zeros_like(pulses.gain), torch.bucketize(indices(len(energies), energies) * hop, middles), energies
    )


def _left_by(sound: Tensor, audio: Tensor, rate: int, pulses: Fits) -> float:
    """How much of the pulses is left when this sound is subtracted, judged on a few runs of them."""
    runs, shares = indices(len(pulses), audio).tensor_split(1 + min(2, len(pulses) // MOST_TOGETHER)), []
    for run in runs if len(pulses) > 2 else ():
        own = pulses[run[len(run) // 2 - min(len(run), PROBED) // 2 :][:PROBED]]
        span = slice(start := max(0, int(own.time[0]) - rate // 4), int(own.time[-1]) + rate // 2)
        left, level = audio[span] - sound[span], sound[span].std()
        own = replace(own, time=own.time - start, gain=own.gain / own.gain.median())
        if level > 0:
            shares.append(left_over((left - left.mean()) / level, sound[span] / level, rate, own))
    return statistics.median_high(shares or [0.0])


def _with_errors(part: WaveformPart, pulses: Fits) -> Fits:
    waves = part.templates.waves
    size, steep = (x.square().sum((1, 2))[pulses.kind] for x in (waves, waves.diff()))
    energy = pulses.gain.square() * size
    error = pulses.gain_variance * size + pulses.time_variance * steep * pulses.gain.square()
    return replace(pulses, energy=energy, error=error + TEMPLATE_ERROR * energy)


def rendered(part: WaveformPart, audio: Tensor, pulses: Fits) -> Tensor:
    sound = part.detector.templates.render(pulses.hedged(), audio.shape[-1])
    if (missing := clipped(audio)) is not None:
        # The tops that were clipped off the pulses must not appear, inverted, in the background.
        turned = part.turned(audio)
        rest = bridged(turned - sound, missing, part.templates.rate)
        sound = torch.where(missing & (sound.abs() > 0.05 * turned.abs()), turned - rest, sound)
    return part.restoration @ sound
