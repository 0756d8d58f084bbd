"""The full-rank model (Duong et al. 2010): a cell is Gaussian, with covariance Σ variance × R over the sources."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sepkit.dsp.framing import blur
from sepkit.dsp.tensors import chunk_rows, gaussian, generator, power, tiny
from sepkit.mixtures.room import hermitian
from sepkit.mixtures.room.cells import FAINTEST, Cells, Memory, normalised, planes

VARIANCE_RANGE = 1e-5
DOUBT = 1.0
"""In frames: what a bold step adds to the evidence for leaving a covariance as it is."""
PATTERNS_PER_S, FEWEST_PATTERNS = 0.8, 4
"""Spectral patterns for each source. Few enough that they cannot follow what leaks in from another."""


@dataclass(frozen=True)
class FullRank:
    """Sources in some cells.

    Attributes:
        variances: (n_bins, n_sources, n_frames).
        covariances: (n_bins, n_sources, n_channels²) packed R, of mean eigenvalue 1.
    """

    cells: Cells
    variances: Tensor
    covariances: Tensor

    @classmethod
    def of(cls, cells: Cells, images: Tensor, memory: Memory, key: str) -> FullRank:
        """From (n_sources, n_channels, length) estimates. A covariance comes from the cells where its source leads."""
        spectra = cells.analysed(images)
        weighted = spectra * (power(spectra).mean(2, keepdim=True) + 0.1 * cells.power[:, None]).rsqrt_()
        sums = memory.pooled((key, cells.frames, "covariances"), hermitian.packed(weighted @ weighted.mH))
        covariances = normalised(sums, 1e-3)
        pulled = hermitian.unpacked(hermitian.inverse(covariances)[0]) @ spectra
        variances = torch.addcmul(pulled.real * spectra.real, pulled.imag, spectra.imag).mean(2)
        return cls(cells, variances.clamp_(min=0), covariances)

    def _runs(self) -> list[tuple[Tensor, ...]]:
        """For each run of bins that suits the device: its variances, covariances and observed vectors."""
        variances = self.variances + (VARIANCE_RANGE * self.variances.sum(1, keepdim=True) + FAINTEST)
        rows = chunk_rows(8 * variances.shape[-1], variances)
        return list(zip(*(x.split(rows) for x in (variances, self.covariances, self.cells.spectra)), strict=True))

    def updated(self, *, bold: bool) -> FullRank:
        """One multiplicative step in the variances, and one in the covariances.

        The latter is EM's. If `bold`, it is the first-order form of the far longer step of Sawada et al. (2013).
        """
        variances, heard, expected = [], [], []
        for own, covariances, spectra in self._runs():
            hermitian.invert_(precision := covariances.mT @ own)
            products, probes = (
                hermitian.outer(hermitian.times(precision, planes(spectra))),
                hermitian.probes(covariances),
            )
            variances.append(((probes @ products).clamp_(min=0) / (probes @ precision).clamp_(min=1e-20)).sqrt_() * own)
            heard.append(own @ products.mT)
            expected.append(own @ precision.mT)
        covariances, found, due = hermitian.unpacked(self.covariances), torch.cat(heard), torch.cat(expected)
        identity = hermitian.identity(due.shape[-1], due)
        if bold:
            # A source with few cells of its own at a frequency has little say there, and its step is shortened.
            due_inverse = hermitian.inverse(due + (1e-5 * (due @ identity)[..., None] + DOUBT) * identity)[0]
            step = hermitian.unpacked(due_inverse) @ hermitian.unpacked(found - due) / 4 + hermitian.unpacked(identity)
            covariances = step @ covariances @ step.mH
        else:
            change = hermitian.unpacked(found - due) / self.variances.shape[-1]
            covariances = covariances + covariances @ change @ covariances
        return FullRank(self.cells, torch.cat(variances), normalised(hermitian.packed(covariances)))

    def smoothly(self, rounds: int) -> FullRank:
        """Update, with variances that are averaged over neighbouring frames."""
        model = self
        for _ in range(rounds):
            model = model.updated(bold=False)
            model = FullRank(self.cells, model.variances.lerp(blur(model.variances), 0.5), model.covariances)
        return model

    def patterned(self, rounds: int, seconds: float, seed: int) -> FullRank:
        """Update, with variances drawn halfway to a non-negative factorisation, which ties the frequencies together."""
        n_bins, n_sources, n_frames = self.variances.shape
        count, stream, model = max(FEWEST_PATTERNS, round(PATTERNS_PER_S * seconds)), generator(seed), self
        patterns = (0.5 * gaussian((n_sources, n_bins, count), stream, self.variances)).exp()
        gains = (0.5 * gaussian((n_sources, count, n_frames), stream, self.variances)).exp()
        for index in range(rounds):
            model = model.updated(bold=True)
            sizes = model.variances.transpose(0, 1).contiguous().add_(FAINTEST).sqrt_()
            for _ in range(1 if index else 15):
                gains *= patterns.mT @ (sizes / (patterns @ gains)) / patterns.sum(1)[..., None]
                gains.clamp_(min=tiny(gains))
                patterns *= sizes / (patterns @ gains) @ gains.mT / gains.sum(2)[:, None]
                patterns.clamp_(min=tiny(gains))
            model = FullRank(self.cells, (sizes * (patterns @ gains)).transpose(0, 1).contiguous(), model.covariances)
        return model

    def spectra(self) -> Tensor:
        """(n_bins, n_sources, n_channels, n_frames) posterior means, no longer whitened. They sum to the mixture."""
        variances, pulled = [], []
        for own, covariances, spectra in self._runs():
            hermitian.invert_(precision := covariances.mT @ own)
            pulled.append(torch.complex(*hermitian.times(precision, planes(spectra)).unbind(1)))
            variances.append(own)
        filters = (self.cells.colouring[:, None] @ hermitian.unpacked(self.covariances)).flatten(1, 2)
        return (filters @ torch.cat(pulled)).unflatten(1, (-1, self.cells.n_channels)) * torch.cat(variances)[
            :, :, None
        ]

    def images(self) -> Tensor:
        """The same as (n_sources, n_channels, length) audio."""
        return self.cells.audio(self.spectra())
