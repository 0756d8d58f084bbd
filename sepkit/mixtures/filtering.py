"""The multichannel Wiener filter for a noiseless instantaneous mixture."""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import torch
from torch import Tensor

from sepkit.dsp.tensors import power, tiny

VARIANCE_RANGE = 1e-6
SHARPNESS = 2.0


@dataclass(frozen=True)
class Mixing:
    """A (n_channels, n_sources) matrix, with what the channels reveal of the sources and what they hide.

    Attributes:
        inverse: Its pseudo-inverse.
        hidden: (n_hidden, n_sources) basis of the combinations of sources that cancel in every channel.
    """

    matrix: Tensor
    inverse: Tensor
    hidden: Tensor

    @classmethod
    def of(cls, matrix: Tensor) -> Mixing:
        _, values, directions = torch.linalg.svd(matrix.double())
        rank = int((values > 1e-5 * values[0]).sum())
        return cls(matrix, torch.linalg.pinv(matrix.double(), rtol=1e-5).to(matrix), directions[rank:].to(matrix))

    @property
    def rank(self) -> int:
        return self.matrix.shape[1] - len(self.hidden)

    @cached_property
    def _subsets(self) -> list[tuple[Tensor, Tensor, float]]:
        """Each set of `rank` independent sources, the map from all sources to those alone, and its log determinant."""
        matrix, found = self.matrix.double(), []
        for members in combinations(range(matrix.shape[1]), self.rank):
            subset = torch.tensor(members, device=matrix.device)
            values = torch.linalg.svdvals(matrix[:, subset])
            if values[-1] > 1e-4 * values[0]:
                found.append((subset, torch.linalg.pinv(matrix[:, subset]) @ matrix, float(values.log().sum())))
        return found

    def sparse_guess(self, spectra: Tensor) -> Tensor:
        """Average, bin by bin, the solutions in which only `rank` sources sound, each by its likelihood.

        Unlike the ℓ1 solution, this does not favour a source for lying between two others.

        Args:
            spectra: (n_sources, n_frames, n_bins) any sources that remix to the channels.
        """
        floor = 1e-4 * power(spectra).sum(0) + tiny(spectra.real)
        total, evidence = torch.zeros_like(spectra), torch.full_like(floor, -torch.inf)
        for subset, projection, log_determinant in self._subsets:
            sounding = torch.tensordot(projection.to(spectra), spectra, 1)
            own = -SHARPNESS * (power(sounding).add_(floor).log_().sum(0) + 2 * log_determinant)
            evidence = torch.logaddexp(evidence, own)
            share = (own - evidence).exp_()
            total *= 1 - share
            total[subset] += sounding * share
        return total

    def filter(self, spectra: Tensor, variances: Tensor) -> Tensor:
        """The posterior mean of independent Gaussian sources, given their mixture.

        The mean minimises Σ |source|² / variance among all sources that give the same channels, so it
        remixes exactly. Gram-Schmidt on the hidden directions finds it, with no matrix per bin.

        Args:
            spectra: (n_sources, n_frames, n_bins) any sources that remix to the channels.
            variances: Of the same shape.
        """
        share = variances / (variances.sum(0) + tiny(variances))
        precision = share.add_(VARIANCE_RANGE).reciprocal_()
        directions, real, imaginary = list(self.hidden[..., None, None]), spectra.real, spectra.imag
        while directions:
            direction = directions.pop()
            probe = direction * precision
            scaled = direction / (probe * direction).sum(0)
            real, imaginary, *directions = (
                torch.addcmul(x, scaled, (probe * x).sum(0), value=-1) for x in (real, imaginary, *directions)
            )
        return torch.complex(real, imaginary)
