"""Morphological component analysis: shifted pulses beside a fixed dictionary for the background."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sepkit.dictionaries import fixed
from sepkit.dsp.framing import Frames, frame, sine_window
from sepkit.dsp.products import inner
from sepkit.dsp.recording import Recording
from sepkit.dsp.tensors import tiny
from sepkit.errors import require
from sepkit.methods.papers.pulse_frames import Cut, FrameCutter, FrameSettings
from sepkit.methods.protocol import Blocks, Given, Notes, Parts
from sepkit.methods.two_parts import denoised
from sepkit.solvers import Coder, Prepared, SparseCode

SHARE_OF_LEVEL = 0.1
"""An automatic penalty for coding with a fixed dictionary, over the frames' RMS."""
NOISE_PENALTY = 1.5
"""The penalty that keeps noise out of the codes, over the noise's RMS."""


def rms(frames: Tensor) -> float:
    return float(frames.double().square().mean().nan_to_num(0).sqrt()) + tiny(frames)


def per_channel(basis: Tensor, cutter: FrameCutter) -> Tensor:
    return torch.block_diag(*[basis] * cutter.n_channels)


def joined(known: Tensor, other: Tensor) -> Prepared:
    return Prepared(torch.cat([known.to(other), other]))


def code_both(
    frames: Tensor, both: Prepared, penalty: float, solver: Coder, initial: Tensor | None = None
) -> tuple[SparseCode, Tensor, float]:
    """Eq. 9: the codes in the joined dictionaries, what they leave, and the objective."""
    found = solver(frames, both, penalty=penalty, initial=initial)
    left = frames - inner(found.codes, both.atoms.T)
    return found, left, float(left.double().square().sum() / 2 + penalty * found.codes.abs().sum(dtype=torch.float64))


def overlapped(audio: Tensor, cutter: FrameCutter) -> tuple[Tensor, Frames]:
    """Unwindowed frames of the cutter's size that overlap about four times, and the grid that joins them."""
    grid = Frames(cutter.size // 4 * 4)
    frames = frame(torch.nn.functional.pad(audio, (0, cutter.size - grid.size)), grid.size, grid.hop)
    return torch.nn.functional.pad(frames, (0, cutter.size - grid.size)).transpose(0, 1).flatten(1), grid


def finish(cutter: FrameCutter, audio: Tensor, parts: Parts, other: Prepared, solver: Coder, *, wiener: bool) -> Parts:
    """Under `denoise`, take the background from its dictionary `other`, on overlapped frames."""
    if cutter.noise is None or not len(other.atoms):
        return denoised(parts, cutter.noise, cutter.source.rate)
    frames, grid = overlapped(parts.stems["background"], cutter)
    penalty = NOISE_PENALTY * cutter.noise.rms + 1e-3 * rms(frames)
    found = solver(frames, other, penalty=penalty, tol=0.01)
    parts = replace(parts, unconverged=parts.unconverged + int((~found.converged).sum()))
    rebuilt = inner(found.codes, other.atoms.T).unflatten(1, (cutter.n_channels, -1)).transpose(0, 1)[..., : grid.size]
    guess = grid.join(rebuilt * sine_window(grid.size, audio), audio.shape[-1])
    return denoised(parts, cutter.noise, cutter.source.rate, guess, filtered=wiener)


def two_stems(cutter: FrameCutter, audio: Tensor, cut: Cut, known_frames: Tensor) -> dict[str, Tensor]:
    known = cutter.known(cut, known_frames)
    return {"known": known, "background": audio - known}


def cutter_with_atoms(framing: FrameSettings, recording: Recording, given: Given) -> FrameCutter:
    require(given.examples or not framing.grid, "method.grid needs examples of the pulses in known")
    return framing.cutter(recording, given)


@dataclass(frozen=True)
class McaDct(FrameSettings):
    """MCA with the DCT basis for the background.

    Attributes:
        penalty: Of the ℓ1 norm, against ½‖misfit‖² (the paper's λ is twice this). By default, set from the level.
        wiener: Under `denoise`, refine the background with a Wiener filter.
    """

    penalty: float | None = None
    wiener: bool = True

    def basis(self, size: int, like: Tensor) -> Tensor:
        return fixed.dct(size, like)

    def fit(self, recording: Recording, given: Given) -> FittedMca:
        cutter = cutter_with_atoms(self, recording, given)
        basis = per_channel(self.basis(cutter.size, recording.read(0, 1)), cutter)
        notes = replace(cutter.notes, atoms={"known": cutter.atoms})
        return FittedMca(self, cutter, Prepared(basis), joined(cutter.atoms, basis), given.solver, cutter.blocks, notes)


@dataclass(frozen=True)
class McaIdentity(McaDct):
    """MCA with the identity basis for the background."""

    def basis(self, size: int, like: Tensor) -> Tensor:
        return fixed.identity(size, like)


@dataclass(frozen=True)
class FittedMca:
    method: McaDct
    cutter: FrameCutter
    basis: Prepared
    both: Prepared
    solver: Coder
    blocks: Blocks
    notes: Notes

    def apply(self, audio: Tensor) -> Parts:
        cutter, cut = self.cutter, self.cutter.cut(audio)
        known = cutter.atoms.to(audio)
        penalty = SHARE_OF_LEVEL * rms(cut.frames) if self.method.penalty is None else self.method.penalty
        found, left, objective = code_both(cut.frames, self.both, penalty, self.solver)
        codes, unconverged = found.codes[:, : len(known)], int((~found.converged).sum())
        stems = two_stems(cutter, audio, cut, codes @ known)
        curves = {"objective": [float(cut.frames.double().square().sum() / 2), objective]}
        parts = Parts(stems, cutter.paste(cut, left), cutter.events(cut, codes), curves=curves, unconverged=unconverged)
        return finish(cutter, audio, parts, self.basis, self.solver, wiener=self.method.wiener)
