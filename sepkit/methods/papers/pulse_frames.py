"""The matrix of frames that the semi-blind MCA paper's methods work on, and its dictionary of shifted pulses."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dictionaries import fixed
from sepkit.dsp.events import Events
from sepkit.dsp.framing import Frames, cut_between, place_between
from sepkit.dsp.recording import Recording
from sepkit.dsp.tensors import indices, tiny
from sepkit.dsp.wiener import Noise
from sepkit.errors import require, require_settings
from sepkit.methods.protocol import REPEATING_SOUND, Blocks, Given, Notes
from sepkit.methods.two_parts import noise_in, notes_on
from sepkit.pulses.detect.stage import detect_pulses
from sepkit.pulses.examples.reading import read
from sepkit.pulses.fits import Fits
from sepkit.pulses.learn.stage import learn_source
from sepkit.pulses.remove.stage import remove_pulses
from sepkit.pulses.source import Source
from sepkit.pulses.templates import Templates, together

LARGEST_FRAME = 8192


@dataclass(frozen=True)
class FrameSettings:
    """Settings that these methods share.

    Attributes:
        frame_s: A frame's length. Frames cut at the pulses are shortened to fit between them.
        grid: Cut on a fixed grid from the first sample, as the paper does, and use the examples as given.
        n_shifts: Shifts of each pulse in the known dictionary, one sample apart.
        first_shift: On the grid, the earliest sample of a frame at which a pulse may become audible.
        sensitivity: Of the pulse detector; see `Pulse`.
        block_s: Seconds separated at a time.
    """

    job: ClassVar[str] = REPEATING_SOUND
    frame_s: float = 400 / 14_700
    grid: bool = False
    n_shifts: int = 20
    first_shift: int = 0
    sensitivity: float = 1.0
    block_s: float = 10.0

    def __post_init__(self) -> None:
        may_be_zero = ("first_shift", "penalty", "start_penalty", "learning_penalty")
        limits = {"frame_s": 10, "n_shifts": 1024, "first_shift": LARGEST_FRAME, "n_atoms": 8192}
        require_settings(self, "method.", may_be_zero=may_be_zero, **limits)

    def cutter(self, recording: Recording, given: Given) -> FrameCutter:
        rate, size = recording.rate, max(8, round(self.frame_s * recording.rate))
        limit = f"method.frame_s gives over {LARGEST_FRAME} samples in all channels together, which is the limit"
        require(size * recording.n_channels <= LARGEST_FRAME, limit)
        if self.grid:
            shapes = [read(x).at(rate, x.audio.device).templates for x in given.examples]
            source = Source((), together(shapes) if shapes else None, rate)
            templates = source.given
        else:
            source = learn_source(recording, given.examples, sensitivity=self.sensitivity, variation=False)
            templates, size = (
                source.templates,
                min(size, max(2 * self.n_shifts, round(source.period * rate)) if source.period else size),
            )
        noise = noise_in(recording, given, source)
        blocks = Blocks.lasting(self.block_s, min(15.0, max(0.5, 3 * source.period)), rate, size, abreast=True)
        return FrameCutter(
            self,
            source,
            templates,
            size,
            recording.n_channels,
            noise,
            blocks,
            notes_on(source, noise, searched=not self.grid),
        )


@dataclass(frozen=True)
class Cut:
    """A block's frames.

    Attributes:
        frames: (n_frames, n_channels · size). Each holds one pulse, for the others are already subtracted.
        starts: Where each begins, in samples.
        pulses, sound: What the detector found; nothing, on the grid.
        codes: Its fit, as codes in the known dictionary.
    """

    frames: Tensor
    starts: Tensor
    pulses: Fits
    sound: Tensor
    codes: Tensor


@dataclass(frozen=True)
class FrameCutter:
    settings: FrameSettings
    source: Source
    templates: Templates | None
    size: int
    n_channels: int
    noise: Noise | None
    blocks: Blocks
    notes: Notes

    @property
    def earliest(self) -> int:
        """The onset of a kind's first shift within a frame."""
        return self.settings.first_shift if self.settings.grid else min(self.size // 16, self.source.rate // 1000)

    @cached_property
    def shapes(self) -> Tensor:
        """(n_kinds, n_shifts, n_channels · size) the templates at each shift."""
        if not self.templates:
            return torch.zeros(
                0, self.settings.n_shifts, self.n_channels * self.size, dtype=torch.float32, device="cpu"
            )
        starts = indices(self.settings.n_shifts, self.templates.waves) + self.earliest - self.templates.lead
        return fixed.shifts(self.templates.waves.expand(-1, self.n_channels, -1), starts, self.size)

    @cached_property
    def atoms(self) -> Tensor:
        """The known dictionary."""
        return functional.normalize(self.shapes.flatten(0, 1), eps=tiny(self.shapes))

    def cut(self, audio: Tensor) -> Cut:
        pulses, middle = detect_pulses(self.source, audio), self.settings.n_shifts // 2
        sound, pulses = remove_pulses(self.source, audio, pulses)
        if self.settings.grid:
            frames = Frames(self.size, 1).cut(audio).transpose(0, 1).flatten(1)
            starts = indices(len(frames), audio).double() * self.size
            return Cut(frames, starts, pulses, sound, frames.new_zeros(len(frames), len(self.atoms)))
        starts, codes = pulses.time - self.earliest - middle, audio.new_zeros(len(pulses), len(self.atoms))
        if len(pulses):
            lengths = self.shapes[:, middle].norm(dim=-1)
            codes[indices(len(pulses), codes), pulses.kind * self.settings.n_shifts + middle] = (
                pulses.gain * lengths[pulses.kind]
            )
        frames = cut_between(audio - sound, starts, self.size).flatten(1) + codes @ self.atoms.to(audio)
        return Cut(frames, starts, pulses, sound, codes)

    def paste(self, cut: Cut, frames: Tensor) -> Tensor:
        """Frames as a signal of the block's length."""
        return place_between(frames.unflatten(1, (self.n_channels, self.size)), cut.starts, cut.sound.shape[-1])

    def known(self, cut: Cut, frames: Tensor) -> Tensor:
        """The source's sound, given its part of each frame. Tails beyond the frames stay as detected."""
        return cut.sound + self.paste(cut, frames - cut.codes @ self.atoms.to(frames))

    def events(self, cut: Cut, codes: Tensor) -> Events:
        """Label each frame by the kind whose shifts explain most of it."""
        if not (self.templates and len(codes)):
            return self.source.events(cut.pulses)
        by_kind = codes.unflatten(1, (-1, self.settings.n_shifts))
        sizes = torch.einsum("nks,ksd->nkd", by_kind, self.atoms.unflatten(0, by_kind.shape[1:])).norm(dim=-1)
        size, kind = sizes.max(1)
        gain, share = size / self.shapes.norm(dim=-1).amax(1)[kind], size / (sizes.sum(1) + tiny(sizes))
        if not self.settings.grid:
            confidence = cut.pulses.confidence.where(kind == cut.pulses.kind, share * cut.pulses.confidence)
            return self.source.events(replace(cut.pulses, kind=kind, gain=gain, confidence=confidence))
        time_s = (
            cut.starts + self.earliest + by_kind[indices(len(kind), kind), kind].abs().argmax(1)
        ) / self.source.rate
        heard = gain > 0.2 * gain.quantile(0.9)
        return Events.of(
            time_s[heard], kind[heard], gain[heard], share[heard], self.templates.names, self.size / self.source.rate
        )
