"""A source whose pulses repeat exactly, up to gain and time, learned from a sample."""

from dataclasses import replace

import torch
from torch import Tensor

from sepkit.pulses.clipping import clipped
from sepkit.pulses.detect.matched import CLEAR
from sepkit.pulses.learn import adaptation, discovery, waveforms
from sepkit.pulses.learn.waveforms import Detection
from sepkit.pulses.source import WaveformPart
from sepkit.pulses.templates import Templates

MOST_CHANNELS_TRIED = 4


def normalised(audio: Tensor) -> tuple[Tensor, float]:
    """Audio without its offset and with a peak of 1, and the peak that it had."""
    audio = audio - audio.mean(-1, keepdim=True)
    level = max(float(audio.abs().max()), 1e-30)
    return audio / level, level


def live_channels(audio: Tensor) -> tuple[list[int], Tensor]:
    """The few loudest channels, no more than are independent; and the rotation that decorrelates them all."""
    values, vectors = torch.linalg.eigh(audio.double() @ audio.double().T)
    rotation = vectors.T[values > 1e-7 * values[-1]].flip(0)
    rotation = (rotation * rotation.gather(1, rotation.abs().argmax(1, keepdim=True)).sign()).to(audio)
    return audio.norm(dim=-1).topk(min(len(rotation), MOST_CHANNELS_TRIED)).indices.tolist(), rotation


def initial_detections(
    audio: Tensor, rate: int, given: Templates | None, sensitivity: float
) -> list[tuple[Detection, int]]:
    """First looks for the templates, or any click that recurs, in (n_channels, length) audio; with their channels."""
    missing, (audio, _), looks = clipped(audio), normalised(audio), []
    for channel in live_channels(audio)[0]:
        one = audio[channel, None]
        for templates in [given] if given else discovery.seeds(one[0], rate):
            look = waveforms.recognise(templates, one, missing, sensitivity)
            if given and look.detector.usual_evidence < 2 * CLEAR:
                dull = waveforms.recognise(waveforms.muffled(templates), one, missing, sensitivity)
                look = dull if dull.worth > 1.5 * look.worth else look
            looks.append((look, channel))
    return looks


def learn_waveforms(audio: Tensor, look: Detection, channel: int, *, cluster: bool) -> WaveformPart:
    """From a first look at one channel, learn the templates on all. With `cluster`, there may be more kinds."""
    missing, (audio, level) = clipped(audio), normalised(audio)
    rotation, templates = live_channels(audio)[1], look.detector.templates
    if len(audio) > 1:
        templates = adaptation.spread(templates, audio, look.pulses, channel)
    look = look.with_templates(replace(templates, waves=rotation @ templates.waves))
    detection = waveforms.learn(look, rotation @ audio, missing, cluster=cluster)
    return WaveformPart(detection.detector, rotation / level, rotation.T * level)
