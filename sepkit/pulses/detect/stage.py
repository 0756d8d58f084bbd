"""Find a learned source's pulses in a block, or fit the ones that a user lists."""

from dataclasses import replace

import torch
from torch import Tensor

from sepkit.dsp.events import Events
from sepkit.pulses.clipping import clipped
from sepkit.pulses.fits import Fits
from sepkit.pulses.remove.stage import sound_of
from sepkit.pulses.source import CoherentPart, Source


def detect_pulses(source: Source, audio: Tensor) -> Fits:
    """The pulses in (n_channels, length) audio, with kinds that index `source.templates`."""
    found, first = [Fits.none(audio)], 0
    for part in source.parts:
        if isinstance(part, CoherentPart):
            own = part.detector.find(part.turned(audio), clipped(audio))
        else:
            heard = audio[part.channel]
            own = part.detector.find((heard - heard.mean()) / part.levels[part.channel])
        found.append(replace(own, kind=own.kind + first, rival=own.rival + first))
        first += len(part.templates.names)
        audio = audio if part is source.parts[-1] else audio - sound_of(part, audio, own)
    return Fits.joined(found).in_order()


def fit_listed(source: Source, audio: Tensor, listed: Events) -> Fits:
    """The listed pulses that lie in the audio, with their gains and exact times. Only times and kinds are read."""
    rows = listed.rows[(listed.rows["time_s"] >= 0) & (listed.rows["time_s"] < audio.shape[-1] / source.rate)]
    time, kind = (
        torch.tensor(rows[name].tolist(), dtype=torch.float64, device=audio.device) for name in ("time_s", "kind")
    )
    found = [Fits.none(audio)]
    for part, own, first in source.shares(Fits.at(time * source.rate, kind.long(), audio.new_ones(len(time)))):
        if isinstance(part, CoherentPart) and len(own):
            own = part.detector.fitted_at(part.turned(audio), clipped(audio), own)
        found.append(replace(own, kind=own.kind + first, rival=own.rival + first))
    return Fits.joined(found).in_order()
