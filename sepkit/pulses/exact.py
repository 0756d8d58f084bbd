"""A source whose pulses repeat exactly, up to gain and time: learned from a sample, then found in any block."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sepkit.pulses import adaptation, discovery, learning
from sepkit.pulses.clipping import bridged, clipped
from sepkit.pulses.detection import CLEAR, Detector
from sepkit.pulses.learning import Finding
from sepkit.pulses.templates import Pulses, Templates

MOST_CHANNELS_TRIED = 4


@dataclass(frozen=True)
class ExactSource:
    """A detector, and the change of channels that it works behind.

    Attributes:
        rotation: (n_components, n_channels). It decorrelates the channels, so that copies of one channel
            do not count twice, leaves out dead ones, and scales the sample's peak to 1.
        restoration: Its pseudo-inverse.
        searched: Some audio, and what `find` gave for it. A short recording is searched whole while it is learned.
    """

    detector: Detector
    rotation: Tensor
    restoration: Tensor
    searched: tuple[Tensor, tuple[Pulses, Tensor]] | None = None

    @property
    def templates(self) -> Templates:
        """The templates on the recording's own channels."""
        return replace(self.detector.templates, waves=self.restoration @ self.detector.templates.waves)

    @property
    def period(self) -> float:
        return self.detector.rhythm.period

    def find(self, audio: Tensor) -> tuple[Pulses, Tensor]:
        """The pulses in (n_channels, length) audio, and their sound."""
        if self.searched and torch.equal(audio, self.searched[0]):
            return self.searched[1]
        missing, turned = clipped(audio), self.rotation @ (audio - audio.mean(-1, keepdim=True))
        templates, pulses = self.detector.templates, self.detector.find(turned, missing)
        sound = templates.render(pulses.hedged(), audio.shape[-1])
        if missing is not None and len(pulses):
            # The tops that were clipped off the pulses must not appear, inverted, in the background.
            rest = bridged(turned - sound, missing, templates.rate)
            sound = torch.where(missing & (sound.abs() > 0.05 * turned.abs()), turned - rest, sound)
        return pulses, self.restoration @ sound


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


def sightings(audio: Tensor, rate: int, given: Templates | None, sensitivity: float) -> list[tuple[Finding, int]]:
    """First looks that show a source in (n_channels, length) audio, best first, each with its channel."""
    missing, (audio, _), looks = clipped(audio), normalised(audio), []
    for channel in live_channels(audio)[0]:
        one = audio[channel, None]
        for templates in [given] if given else discovery.seeds(one[0], rate):
            look = learning.recognise(templates, one, missing, sensitivity)
            if given and look.detector.usual_evidence < 2 * CLEAR:
                dull = learning.recognise(learning.muffled(templates), one, missing, sensitivity)
                look = dull if dull.worth > 1.5 * look.worth else look
            # A guessed template comes from the recording, so it always fits something.
            if look.present() and (given or look.keeps_a_rhythm() or look.detector.usual_evidence > CLEAR):
                looks.append((look, channel))
    return sorted(looks, key=lambda pair: -pair[0].worth)


def learn_exact(
    audio: Tensor, rate: int, given: Templates | None, *, cluster: bool, sensitivity: float
) -> ExactSource | None:
    """Learn the source from (n_channels, length) audio; None if it is not there.

    Args:
        audio: The sample.
        rate: Its sample rate.
        given: One-channel templates of peak about 1, or None to discover the source.
        cluster: Whether the recording may hold kinds that `given` lacks.
        sensitivity: Factor on the prior odds of a pulse.
    """
    looks = sightings(audio, rate, given, sensitivity)
    missing, (audio, level) = clipped(audio), normalised(audio)
    rotation = live_channels(audio)[1] if looks else audio
    for look, channel in looks[: 1 if given else 2]:
        templates = look.detector.templates
        if len(audio) > 1:
            templates = adaptation.spread(templates, audio, look.pulses, channel)
        look = look.with_templates(replace(templates, waves=rotation @ templates.waves))
        finding = learning.learn(look, rotation @ audio, missing, cluster=cluster)
        if given or finding.keeps_a_rhythm() or finding.recurs_exactly():
            return ExactSource(finding.detector, rotation / level, rotation.T * level)
    return None
