"""Find a learned source's pulses in a block."""

from dataclasses import replace

import torch
from torch import Tensor

from sepkit.dsp.tensors import indices
from sepkit.pulses.clipping import clipped
from sepkit.pulses.detect.neighbours import around, neighbour_lags
from sepkit.pulses.fits import Fits
from sepkit.pulses.source import Part, PatternPart, Source, WaveformPart
from sepkit.pulses.spectrogram import Spectrogram

SAME_PULSE_S = 0.02


def detect_pulses(source: Source, audio: Tensor) -> Fits:
    """The pulses in (n_channels, length) audio, with kinds that index `source.templates`."""
    if len(source.parts) == 1:
        return detect_part(source.parts[0], audio)
    found, owners, first = [Fits.none(audio)], [indices(0, audio)], 0
    for number, part in enumerate(source.parts):
        own = detect_part(part, audio)
        found.append(replace(own, kind=own.kind + first, rival=own.rival + first))
        owners.append(torch.full_like(own.kind, number if isinstance(part, PatternPart) else -1))
        first += len(part.templates.names)
    pulses = Fits.joined(found)
    order = pulses.time.argsort(stable=True)
    pulses, owner = pulses[order], torch.cat(owners)[order]
    if not len(pulses):
        return pulses
    # Two sounds that are looked for apart may both claim one pulse. Their patterns' scores decide.
    others = around(owner, -1)
    rivals = (neighbour_lags(pulses).abs() < SAME_PULSE_S * source.rate) & (others != owner[:, None]) & (others >= 0)
    return pulses[(owner < 0) | (pulses.evidence >= (around(pulses.evidence, 0.0) * rivals).amax(1))]


def detect_part(part: Part, audio: Tensor) -> Fits:
    if isinstance(part, WaveformPart):
        return part.detector.find(part.turned(audio), clipped(audio))
    audio = (audio - audio.mean(-1, keepdim=True)) / part.level
    return part.detector.find(Spectrogram.of(audio, part.templates.rate, part.detector.whitener))
