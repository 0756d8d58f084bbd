"""The sound of pulses that their templates do not explain: what neighbours share, and what is new each time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sepkit.dsp.lockstep import batched
from sepkit.dsp.ragged import each
from sepkit.dsp.stretches import Stretches, abreast, audio_key, joined
from sepkit.dsp.tensors import add_at
from sepkit.pulses.detect.neighbours import burst_numbers, without_reflections
from sepkit.pulses.fits import Fits
from sepkit.pulses.remove.alignment import aligned
from sepkit.pulses.remove.lists import Piece, Times, excerpt, merged, same_device, usual_gap
from sepkit.pulses.remove.responses import LONGEST_ECHO_S, Room, Shared, shared_sounds
from sepkit.pulses.remove.revision import borne_out, by_colour, by_direct_sound, on_every_beat
from sepkit.pulses.remove.variances import unshared_sound
from sepkit.pulses.series import columns
from sepkit.pulses.source import Part, PatternPart

MOST_TOGETHER = 192
"""Pulses that are fitted together."""
APART_S = 8.0
"""Pulses further apart than this, and than a burst's, are fitted apart, so that pauses cost no time."""
BEFORE_S = 0.012
"""How much earlier than its onset in the spectrogram a sound may start."""
FASTEST_S = 0.012
"""Pulses closer than this run together in a spectrogram, so only their templates can remove them."""
TEMPLATE_ERROR = 1e-4
"""The share of a pulse that an exact template is taken to miss, besides the errors of its gain and time."""


class _Group(NamedTuple):
    """Pulses, followed by those that sound in their echo; its samples; and the time at which its own pulses end."""

    rows: range
    samples: range
    until: float

    @property
    def cost(self) -> int:
        """With a response of a usual length, a CPU takes about one full group at a time."""
        return max(8192 * len(self.rows), 4 * len(self.samples))


@dataclass(frozen=True)
class RoomFit:
    """Fits a part's pulses in (n_channels, length) audio, and adds their sound to `sound`.

    Attributes:
        channels: The first settles the pulses' times and kinds.
        varying: If given, the part of the sound that is new each time is added to it too.
        revise: Whether the list may change.
        varies: Whether to look for such a part even where the pulses share a sound.
    """

    part: Part
    rate: int
    audio: Tensor
    channels: list[int]
    sound: Tensor
    varying: Tensor | None
    revise: bool
    varies: bool

    @cached_property
    def _lasts(self) -> int:
        return self.part.lasts

    @property
    def _rough(self) -> bool:
        return isinstance(self.part, PatternPart)

    def refitted(self, pulses: Fits) -> Fits:
        pulses = _first_arrivals(pulses, rate=self.rate) if self.revise else pulses
        runs = list(self._runs(columns(pulses, names=("time",))[0]))
        found = abreast(
            lambda run: [self._fit_group(pulses, x) for x in run], runs, [x[0].cost for x in runs], self.audio
        )
        return merged([piece for run in found for piece in run])

    def _runs(self, times: Times) -> Iterator[list[_Group]]:
        """The groups that must be fitted in turn, since each lies in the echo of the last."""
        breaks = np.flatnonzero(np.diff(times) > max(APART_S, 5 * self.part.period) * self.rate) + 1
        # A few lone pulses have only each other to be compared with.
        for run in np.split(np.arange(len(times)), breaks if len(times) > 8 * len(breaks) else breaks[:0]):
            yield [
                self._group(times, int(x[0]), int(x[-1]) + 1)
                for x in np.array_split(run, -(-len(run) // MOST_TOGETHER))
            ]

    def _group(self, times: Times, first: int, stop: int) -> _Group:
        later = int((times[stop : stop + MOST_TOGETHER // 4] < times[stop - 1] + self.rate).sum())
        end = int(times[stop + later - 1]) + self._lasts + round(LONGEST_ECHO_S * self.rate)
        samples = range(max(0, int(times[first]) - self.rate), min(self.audio.shape[-1], end))
        return _Group(
            range(first, stop + later), samples, float(times[stop - 1 : stop + 1].mean()) if later else math.inf
        )

    def _fit_group(self, pulses: Fits, group: _Group) -> Piece:
        leading, *others = self.channels
        pulses = self._fit_channel(excerpt(pulses, group.rows, group.samples.start), group, leading)
        abreast(partial(self._fit_channel, pulses, group), others, [group.cost] * len(others), self.audio)
        return Piece(pulses, 0, group.samples.start, group.until)

    def _fit_channel(self, pulses: Fits, group: _Group, channel: int) -> Fits:
        place, until = (channel, slice(group.samples.start, group.samples.stop)), group.until - group.samples.start
        rest, level = _at_unit_level(self.audio[place], total := self.sound[place])
        if not level > 0:
            return pulses
        leading, errors = channel == self.channels[0], []
        pulses, shared = self._shared(rest, pulses, until, leading=leading) if len(pulses) > 2 else (pulses, None)
        if shared:
            sound, rest, errors = shared.sound, shared.rest, [(shared.error, shared.hop)]
        else:
            sound = torch.zeros_like(rest)
        if self.varies or not shared:
            own = pulses if until == math.inf else merged([Piece(pulses, until=until)])
            fresh, error, hop = unshared_sound(
                rest, self.rate, own, self._lasts, self.part.examples, sound, sharp=not self._rough
            )
            sound, rest, errors = sound + fresh, rest - fresh, [*errors, (error, hop)]
            if self.varying is not None:
                self.varying[place].add_(fresh, alpha=level)
        total.add_(sound, alpha=level)
        return _accounted(pulses, sound, rest, errors, level) if leading else pulses

    def _shared(self, audio: Tensor, pulses: Fits, until: float, *, leading: bool) -> tuple[Fits, Shared | None]:
        """The pulses as refitted, and the sound that they share."""
        dry, rate, lead, revise = self.part.dry, self.rate, self.part.templates.lead, self.revise and leading
        if self._rough and leading:  # kinds that share one room must share one onset too
            alike = replace(pulses, kind=pulses.kind * (dry is None))
            pulses = replace(pulses, time=aligned(audio, rate, alike, self._lasts))
        start = pulses
        if dry and revise:
            start = (by_colour if self._rough else by_direct_sound)(dry, audio, pulses)
            start = on_every_beat(start, audio, self.part.period * rate, rate=rate)
        start, burst, gap = _prepared(start, self.part.period, rate=rate)
        before, astray = round(BEFORE_S * rate) if self._rough else 3 * lead, self._rough and leading and bool(dry)
        room = Room(
            burst, gap, dry.waves if dry else None, before, self._lasts, lead if astray else None, astray and revise
        )
        if not (shared := shared_sounds(audio, rate, start, room, until, relabel=revise)):
            return pulses, None
        if dry and revise:
            return borne_out(
                shared.pulses, pulses, radius=FASTEST_S * rate * self._rough + 1, by_waveform=not self._rough
            ), shared
        return replace(pulses, time=shared.pulses.time), shared


@batched(same_device)
def _first_arrivals(lists: list[Fits], *, rate: int) -> list[Fits]:
    return without_reflections(Fits.packed(lists), rate).apart()


@batched(audio_key)
def _at_unit_level(audios: list[Tensor], sounds: list[Tensor]) -> list[tuple[Tensor, float]]:
    """What the sound leaves of the audio, with mean 0 and level 1; and the level that it had."""
    stretches, audio = Stretches.of(audios)
    rest, level = stretches.centred(audio - joined(sounds))
    return list(zip(stretches.apart(rest.div_(stretches.held(level))), level.tolist(), strict=True))


@batched(same_device)
def _prepared(lists: list[Fits], periods: list[float], *, rate: int) -> list[tuple[Fits, Tensor, float]]:
    """The pulses with gains near 1, their bursts' numbers, and their usual gap."""
    rows = (pulses := Fits.packed(lists)).rows
    burst, gains = burst_numbers(pulses, rate, periods), rows.apart(pulses.gain / rows.median(pulses.gain)[rows.owner])
    lists = [replace(own, gain=gain) for own, gain in zip(lists, gains, strict=True)]
    return list(zip(lists, rows.apart(burst - burst[rows.bounds[rows.owner]]), usual_gap(pulses), strict=True))


@batched(same_device)
def _accounted(
    lists: list[Fits],
    sounds: list[Tensor],
    rests: list[Tensor],
    errors: list[list[tuple[Tensor, int]]],
    levels: list[float],
) -> list[Fits]:
    """With the energy of each pulse's sound, and of its error: the sum of some series, each with its hop."""
    pulses, (stretches, sound) = Fits.packed(lists), Stretches.of(sounds)
    energy, left = (_by_pulse(pulses, stretches, x.square(), [1] * len(lists)) for x in (sound, joined(rests)))
    error, nothing = torch.zeros_like(energy), (sound[:0], 1)
    for number in range(max(map(len, errors))):
        series, hops = zip(*(own[number] if number < len(own) else nothing for own in errors), strict=True)
        error += _by_pulse(pulses, *Stretches.of(series), hops)
    scale = each(levels, energy).square()[pulses.owner]
    error = error.minimum(2 * left) + 2 * TEMPLATE_ERROR * energy
    return replace(pulses, energy=scale * energy, error=scale * error).apart()


def _by_pulse(pulses: Fits, stretches: Stretches, energies: Tensor, hops: Sequence[int]) -> Tensor:
    """Energies at every `hop` samples, summed from just before each pulse to just before the next."""
    owner, sizes = pulses.owner, stretches.sizes
    middles = (pulses.time - 0.1 * pulses.rows.steps(pulses.time, math.inf)) / each(hops, pulses.time)[owner]
    starts = (middles.floor() + 1).clamp(min=0).long().minimum(sizes[owner]) + (sizes.cumsum(0) - sizes)[owner]
    number = add_at(starts.new_zeros(len(energies) + 1), starts, torch.ones_like(starts)).cumsum(0)[:-1] - 1
    return add_at(torch.zeros_like(pulses.gain), number, energies)
