"""The methods that the semi-blind MCA paper compares itself with: spectral NNSC, and three low-rank splits."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sepkit.dictionaries import fixed
from sepkit.dictionaries.nonnegative import nnsc
from sepkit.dsp.recording import Recording
from sepkit.methods.papers import mca
from sepkit.methods.papers.pulse_frames import FrameCutter, FrameSettings
from sepkit.methods.protocol import Blocks, Given, Notes, Parts
from sepkit.methods.two_parts import denoised
from sepkit.solvers.lowrank import low_rank_plus_sparse, truncated_svd

type Split = Callable[[Tensor], tuple[Tensor, Tensor, list[float], bool]]
"""From frames: the source's part, the model's background, the objective against iteration, and whether it converged."""


def _nothing(frames: Tensor) -> tuple[Tensor, Tensor, list[float], bool]:
    return 0 * frames, frames, [], True


@dataclass(frozen=True)
class FittedSplit:
    cutter: FrameCutter
    split: Split
    blocks: Blocks
    notes: Notes

    @classmethod
    def of(cls, cutter: FrameCutter, split: Split, **atoms: Tensor) -> FittedSplit:
        return cls(cutter, split, cutter.blocks, replace(cutter.notes, atoms=atoms))

    def apply(self, audio: Tensor) -> Parts:
        cutter, cut = self.cutter, self.cutter.cut(audio)
        known, other, curve, converged = (self.split if cut.frames.any() else _nothing)(cut.frames)
        misfit = cutter.paste(cut, cut.frames - known - other)
        stems, unconverged = mca.two_stems(cutter, audio, cut, known), 0 if converged else len(known)
        parts = Parts(stems, misfit, curves={"objective": curve}, unconverged=unconverged)
        return denoised(parts, cutter.noise, cutter.source.rate)


@dataclass(frozen=True)
class Nnsc(FrameSettings):
    """Factorise the frames' amplitude spectra, and rebuild each part with the mixture's phase (footnote 4).

    Attributes:
        n_atoms: Spectra to learn.
        n_known: How many of them, those with the largest total code, make up the source.
        penalty: Of the ℓ1 norm, in units of amplitude; 0 gives plain NMF.
        steps: Multiplicative updates.
    """

    n_atoms: int = 12
    n_known: int = 2
    penalty: float = 0.0
    steps: int = 200

    def fit(self, recording: Recording, given: Given) -> FittedSplit:
        cutter = self.cutter(recording, given)

        def spectra(frames: Tensor) -> Tensor:
            return torch.fft.rfft(frames.unflatten(1, (cutter.n_channels, -1)), norm="ortho")

        def factorise(frames: Tensor, atoms: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
            return nnsc(
                spectra(frames).abs().flatten(1),
                self.n_atoms,
                penalty=self.penalty,
                atoms=atoms,
                steps=self.steps,
                seed=given.seed,
            )

        sample = cutter.cut(recording.sample(3 * self.block_s, lambda audio: cutter.cut(audio).frames.any())).frames
        if not sample.any():
            return FittedSplit.of(cutter, _nothing)
        codes, atoms, _ = factorise(sample)
        atoms = atoms[codes.sum(0).argsort(descending=True)]

        def split(frames: Tensor) -> tuple[Tensor, Tensor, list[float], bool]:
            (codes, _, curve), phase = factorise(frames, atoms), spectra(frames).sgn()
            sizes = (codes[:, own] @ atoms[own] for own in (slice(self.n_known), slice(self.n_known, None)))
            known, other = (
                torch.fft.irfft(x.view(phase.shape) * phase, cutter.size, norm="ortho").flatten(1) for x in sizes
            )
            return known, other, curve.tolist(), True

        return FittedSplit.of(cutter, split, spectra=atoms)


@dataclass(frozen=True)
class Svd(FrameSettings):
    """Eq. 2: the source is the frames' best approximation of low rank.

    Attributes:
        rank: By default, one for each kind of pulse; on the grid, where pulses jitter, two for each.
    """

    rank: int | None = None

    def fit(self, recording: Recording, given: Given) -> FittedSplit:
        cutter = self.cutter(recording, given)
        rank = self.rank or max(1, len(cutter.shapes)) * (2 if self.grid else 1)

        def split(frames: Tensor) -> tuple[Tensor, Tensor, list[float], bool]:
            known = truncated_svd(frames, rank)
            return known, 0 * frames, [float(x.double().square().sum()) for x in (frames, frames - known)], True

        return FittedSplit.of(cutter, split)


@dataclass(frozen=True)
class Rpca(FrameSettings):
    """Eq. 3: the source is of low rank, and the background's samples are sparse.

    Attributes:
        penalty: Of the sparse part against the nuclear norm; by default 1 / √(the matrix's longer side).
        max_iter: Most steps.
    """

    penalty: float | None = None
    max_iter: int = 200

    def basis(self, cutter: FrameCutter, like: Tensor) -> Tensor | None:
        return None

    def fit(self, recording: Recording, given: Given) -> FittedSplit:
        cutter = self.cutter(recording, given)
        basis = self.basis(cutter, recording.read(0, 1))

        def split(frames: Tensor) -> tuple[Tensor, Tensor, list[float], bool]:
            found = low_rank_plus_sparse(frames, basis, penalty=self.penalty, tol=1e-3, max_iter=self.max_iter)
            return found.low_rank, found.codes if basis is None else found.codes @ basis, found.misfits, found.converged

        return FittedSplit.of(cutter, split)


@dataclass(frozen=True)
class LowrankSparse(Rpca):
    """Eq. 4: the source is of low rank, and the background is sparse in the DCT basis."""

    def basis(self, cutter: FrameCutter, like: Tensor) -> Tensor | None:
        return mca.per_channel(fixed.dct(cutter.size, like), cutter)
