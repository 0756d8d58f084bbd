"""The default method for a repeating source: fit each pulse against a locally whitened background."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from sepkit.dsp.events import Events
from sepkit.dsp.recording import Recording
from sepkit.dsp.wiener import Noise
from sepkit.errors import require_settings
from sepkit.methods.protocol import REPEATING_SOUND, Blocks, Given, Notes, Parts
from sepkit.methods.two_parts import denoised, noise_in, notes_on
from sepkit.pulses.detect.stage import detect_pulses, fit_listed
from sepkit.pulses.learn.stage import learn_source
from sepkit.pulses.remove.stage import remove_pulses
from sepkit.pulses.source import Source


@dataclass(frozen=True)
class Pulse:
    """Find, label and remove pulses, wherever they fall.

    Attributes:
        sensitivity: Factor on the prior odds of a pulse. Above 1, fewer are missed and more are false.
        variation: Also model the part of the sound that differs from pulse to pulse, if there is one.
        block_s: Seconds separated at a time.
    """

    job: ClassVar[str] = REPEATING_SOUND
    sensitivity: float = 1.0
    variation: bool = True
    block_s: float = 120.0

    def __post_init__(self) -> None:
        require_settings(self, "method.")

    def fit(self, recording: Recording, given: Given) -> "FittedPulse":
        source = learn_source(recording, given.examples, sensitivity=self.sensitivity, variation=self.variation)
        noise = noise_in(recording, given, source)
        # The margin holds the neighbours that vouch for a pulse at the block's edge.
        margin_s = min(15.0, max(1.0, 3 * source.period))
        blocks = Blocks.lasting(self.block_s, margin_s, recording.rate, abreast=True, placed=True)
        return FittedPulse(source, given.events, noise, blocks, notes_on(source, noise))


@dataclass(frozen=True)
class FittedPulse:
    source: Source
    listed: Events | None
    noise: Noise | None
    blocks: Blocks
    notes: Notes

    def apply(self, audio: Tensor, start: int) -> Parts:
        source = self.source
        if self.listed is None:
            pulses = detect_pulses(source, audio)
        else:
            pulses = fit_listed(source, audio, self.listed.moved(-start / source.rate))
        known, pulses = remove_pulses(source, audio, pulses, relabel=self.listed is None)
        stems = {"known": known, "background": audio - known}
        curves = {"evidence of each pulse": pulses.evidence[:1000].tolist()}
        return denoised(
            Parts(stems, stems["background"], source.events(pulses), curves=curves), self.noise, source.rate
        )
