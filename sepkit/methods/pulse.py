"""The default method for a repeating source: fit each pulse against a locally whitened background."""

from dataclasses import dataclass

from torch import Tensor

from sepkit.denoising import Noise
from sepkit.errors import require_settings
from sepkit.methods.protocol import Blocks, Given, Notes, Parts
from sepkit.methods.two_parts import denoised, noise_in, notes_on
from sepkit.pulses.source import Sources, learn_sources
from sepkit.recording import Recording


@dataclass(frozen=True)
class Pulse:
    """Find, label and remove pulses, wherever they fall.

    Attributes:
        sensitivity: Factor on the prior odds of a pulse. Above 1, fewer are missed and more are false.
        variation: Also model the part of the sound that differs from pulse to pulse, if there is one.
        block_s: Seconds separated at a time.
    """

    sensitivity: float = 1.0
    variation: bool = True
    block_s: float = 120.0

    def __post_init__(self) -> None:
        require_settings(self, "method.")

    def fit(self, recording: Recording, given: Given) -> "FittedPulse":
        sources = learn_sources(recording, given.examples, sensitivity=self.sensitivity, variation=self.variation)
        noise = noise_in(recording, given, sources)
        # The margin holds the neighbours that vouch for a pulse at the block's edge.
        blocks = Blocks.lasting(self.block_s, min(15.0, max(1.0, 3 * sources.period)), recording.rate, abreast=True)
        return FittedPulse(sources, noise, blocks, notes_on(sources, noise))


@dataclass(frozen=True)
class FittedPulse:
    sources: Sources
    noise: Noise | None
    blocks: Blocks
    notes: Notes

    def apply(self, audio: Tensor) -> Parts:
        pulses, known = self.sources.find(audio)
        background = audio - known
        curves = {"evidence of each pulse": pulses.evidence[:1000].tolist()}
        parts = Parts(
            {"known": known, "background": background}, background, self.sources.events(pulses), curves=curves
        )
        return denoised(parts, self.noise, self.sources.rate)
