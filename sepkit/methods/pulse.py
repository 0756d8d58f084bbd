"""The default method for a repeating source: fit each pulse against a locally whitened background."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from sepkit.dsp.events import Events
from sepkit.dsp.recording import Recording
from sepkit.dsp.wiener import Noise
from sepkit.errors import require_settings
from sepkit.methods.protocol import REPEATING_SOUND, Blocks, Given, Notes, Parts
from sepkit.methods.two_parts import denoised, noise_in, notes_on
from sepkit.pulses.detect.stage import detect_pulses
from sepkit.pulses.learn.stage import learn_source
from sepkit.pulses.listed.fitting import as_given, fit_listed
from sepkit.pulses.listed.stage import Listed, learn_listed
from sepkit.pulses.remove.stage import REPEATING, VARYING, remove_pulses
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
    takes_events: ClassVar[bool] = True
    sensitivity: float = 1.0
    variation: bool = True
    block_s: float = 120.0

    def __post_init__(self) -> None:
        require_settings(self, "method.")

    def fit(self, recording: Recording, given: Given) -> FittedPulse:
        source = learn_source(recording, given.examples, sensitivity=self.sensitivity, variation=self.variation)
        noise = noise_in(recording, given, source)
        events, notes = None, notes_on(source, noise)
        if given.events is not None:
            listed = learn_listed(source, recording, given.examples, given.events, variation=self.variation)
            source, events, notes = listed.source, listed.events, _notes_on_listed(listed, noise)
        # The margin holds the neighbours that vouch for a pulse at the block's edge.
        margin_s = min(15.0, max(1.0, 3 * source.period))
        blocks = Blocks.lasting(self.block_s, margin_s, recording.rate, abreast=True, placed=True)
        return FittedPulse(source, events, noise, blocks, notes, given.staged)


def _notes_on_listed(listed: Listed, noise: Noise | None) -> Notes:
    """The search's doubts no longer matter, but a steady sound that is removed as well does."""
    decisions = listed.source.decisions
    steady = [x for x in decisions if x["steady"] and not x["present"]]
    notes = notes_on(replace(listed.source, decisions=steady), noise, searched=False)
    return replace(notes, details=notes.details | {"decisions": decisions}, warnings=notes.warnings + listed.warnings)


def _stages(audio: Tensor, shares: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """The stems as more and more is taken out. The result lacks any steady sound as well."""
    removed = {
        "nothing removed": torch.zeros_like(audio),
        "what the pulses share": shares[REPEATING],
        "and what varies": shares[REPEATING] + shares[VARYING],
    }
    return {stage: {"known": known, "background": audio - known} for stage, known in removed.items()}


@dataclass(frozen=True)
class FittedPulse:
    source: Source
    listed: Events | None
    noise: Noise | None
    blocks: Blocks
    notes: Notes
    staged: bool = False

    def apply(self, audio: Tensor, start: int) -> Parts:
        source = self.source
        listed = None if self.listed is None else self.listed.moved(-start / source.rate)
        pulses = detect_pulses(source, audio) if listed is None else fit_listed(source, audio, listed)
        shares = {name: torch.zeros_like(audio) for name in (REPEATING, VARYING)} if self.staged else None
        known, pulses = remove_pulses(source, audio, pulses, relabel=listed is None, shares=shares)
        events = source.events(pulses)
        events = events if listed is None else as_given(events, listed, audio.shape[-1] / source.rate)
        stems = {"known": known, "background": audio - known}
        stages = _stages(audio, shares) if shares else {}
        curves = {"evidence of each pulse": pulses.evidence[:1000].tolist()}
        return denoised(Parts(stems, stems["background"], events, stages, curves), self.noise, source.rate)
