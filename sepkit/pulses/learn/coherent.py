"""A source whose pulses repeat exactly, up to gain and time, learned from a sample."""

from dataclasses import replace

import torch
from torch import Tensor

from sepkit.dsp.lockstep import batched, in_lockstep
from sepkit.dsp.ragged import Signals, signal_key
from sepkit.pulses.clipping import clipped
from sepkit.pulses.detect.matched import CLEAR
from sepkit.pulses.learn import adaptation, discovery, waveforms
from sepkit.pulses.learn.decoys import lead_over_plain_clicks
from sepkit.pulses.learn.waveforms import Detection
from sepkit.pulses.source import WaveformPart
from sepkit.pulses.templates import Templates

MOST_CHANNELS_TRIED = 4


@batched(signal_key)
def normalised(audio: list[Tensor]) -> list[tuple[Tensor, float]]:
    """Audio without its offset and with a peak of 1, and the peak that it had."""
    signals = Signals.of(audio).centred()
    levels = signals.samples.abs().amax((1, 2), keepdim=True).clamp(min=1e-30)
    return list(zip(signals.like(signals.samples.div_(levels)).apart(), levels.flatten().tolist(), strict=True))


@batched(signal_key)
def live_channels(audio: list[Tensor]) -> list[tuple[list[int], Tensor]]:
    """The few loudest channels, no more than are independent; and the rotation that decorrelates them all."""
    samples = Signals.of(audio).samples.double()
    values, vectors = torch.linalg.eigh(gram := samples @ samples.mT)
    rotations, live = vectors.mT.flip(1), (values > 1e-7 * values[:, -1:]).flip(1)
    rotations = (rotations * rotations.gather(2, rotations.abs().argmax(2, keepdim=True)).sign()).to(audio[0])
    ranks, loudest = live.sum(1).tolist(), gram.diagonal(0, 1, 2).argsort(descending=True, stable=True).tolist()
    return [
        (channels[: min(len(rotation), MOST_CHANNELS_TRIED)], rotation)
        for channels, rotation in zip(loudest, rotations[live].split(ranks), strict=True)
    ]


def initial_detections(
    audio: Tensor, rate: int, given: Templates | None, sensitivity: float
) -> list[tuple[Detection, int]]:
    """First looks for the templates, or any click that recurs, in (n_channels, length) audio; with their channels."""
    missing, (audio, _) = clipped(audio), normalised(audio)

    def recognised(templates: Templates, one: Tensor) -> Detection:
        look = waveforms.recognise(templates, one, missing, sensitivity)
        if given and look.detector.usual_evidence < 2 * CLEAR:
            dull = waveforms.recognise(waveforms.muffled(templates), one, missing, sensitivity)
            look = dull if dull.worth > 1.5 * look.worth else look
        return replace(look, lead=lead_over_plain_clicks(look.detector, one, missing, look.pulses)) if given else look

    def looks_at(channel: int) -> list[tuple[Detection, int]]:
        one = audio[channel : channel + 1]
        return in_lockstep(
            lambda x: (recognised(x, one), channel), [given] if given else discovery.seeds(one, rate=rate)
        )

    return [look for looks in in_lockstep(looks_at, live_channels(audio)[0]) for look in looks]


def learn_waveforms(audio: Tensor, look: Detection, channel: int, *, cluster: bool) -> WaveformPart:
    """From a first look at one channel, learn the templates on all. With `cluster`, there may be more kinds."""
    missing, (audio, level) = clipped(audio), normalised(audio)
    rotation, templates = live_channels(audio)[1], look.detector.templates
    if len(audio) > 1:
        templates = adaptation.spread(templates, audio, look.pulses, channel)
    look = look.with_templates(replace(templates, waves=rotation @ templates.waves))
    detection = waveforms.learn(look, rotation @ audio, missing, cluster=cluster)
    return WaveformPart(detection.detector, rotation / level, rotation.T * level)
