"""A source whose pulses repeat exactly, up to gain and time, learned from a sample."""

from dataclasses import replace

import torch
from torch import Tensor

from sepkit.pulses.clipping import clipped
from sepkit.pulses.detect.matched import CLEAR
from sepkit.pulses.learn import adaptation, discovery, waveforms
from sepkit.pulses.learn.waveforms import Detection
from sepkit.pulses.source import CoherentPart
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
    """First looks that show a source in (n_channels, length) audio, best first, each with its channel."""
    missing, (audio, _), looks = clipped(audio), normalised(audio), []
    for channel in live_channels(audio)[0]:
        one = audio[channel, None]
        for templates in [given] if given else discovery.seeds(one[0], rate):
            look = waveforms.recognise(templates, one, missing, sensitivity)
            if given and look.detector.usual_evidence < 2 * CLEAR:
                dull = waveforms.recognise(waveforms.muffled(templates), one, missing, sensitivity)
                look = dull if dull.worth > 1.5 * look.worth else look
            # A guessed template comes from the recording, so it always fits something.
            if look.present() and (given or look.keeps_a_rhythm() or look.detector.usual_evidence > CLEAR):
                looks.append((look, channel))
    return sorted(looks, key=lambda pair: -pair[0].worth)


def learn_coherent(
    audio: Tensor, rate: int, given: Templates | None, *, cluster: bool, sensitivity: float
) -> CoherentPart | None:
    """Learn the source from (n_channels, length) audio; None if it is not there.

    Args:
        audio: The sample.
        rate: Its sample rate.
        given: One-channel templates of peak about 1, or None to discover the source.
        cluster: Whether the recording may hold kinds that `given` lacks.
        sensitivity: Factor on the prior odds of a pulse.
    """
    looks = initial_detections(audio, rate, given, sensitivity)
    missing, (audio, level) = clipped(audio), normalised(audio)
    rotation = live_channels(audio)[1] if looks else audio
    for look, channel in looks[: 1 if given else 2]:
        templates = look.detector.templates
        if len(audio) > 1:
            templates = adaptation.spread(templates, audio, look.pulses, channel)
        look = look.with_templates(replace(templates, waves=rotation @ templates.waves))
        detection = waveforms.learn(look, rotation @ audio, missing, cluster=cluster)
        if given or detection.keeps_a_rhythm() or detection.recurs_exactly():
            return CoherentPart(detection.detector, rotation / level, rotation.T * level)
    return None
