"""Estimate a mixing matrix from the moments at which one source sounds alone (after Arberet et al. 2010)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sepkit.dsp.framing import Frames, blur
from sepkit.dsp.tensors import power, tiny, unit

MOST_REGIONS, MOST_CANDIDATES = 6000, 1000
WIDTH = 0.025
"""Radians within which directions count as one; sources 10° (0.17) apart are well resolved."""
MOST_SOURCES = 8


@dataclass(frozen=True)
class Directions:
    """The (n, n_channels) complex directions of the regions of a spectrogram that are nearest to one source."""

    vectors: Tensor
    weights: Tensor

    @classmethod
    def of(cls, audio: Tensor, rate: int) -> "Directions":
        spectra = Frames.lasting(0.064, rate, 2).stft(audio / audio.abs().max().clamp(min=1e-30))
        energy = blur(blur(power(spectra).sum(0)), 1, -2)[1:-1, 1:-1].flatten()
        loud = energy.topk(min(max(1, len(energy) // 5), 10 * MOST_REGIONS, 2**24 // len(audio) ** 2)).indices
        n_bins = spectra.shape[-1] - 2
        regions = spectra.unfold(1, 3, 1).unfold(2, 3, 1)[:, loud // n_bins, loud % n_bins].flatten(-2).transpose(0, 1)
        covariance = regions @ regions.mH / (energy[loud, None, None] + tiny(energy))
        vectors = regions.take_along_dim(power(regions).sum(1, keepdim=True).argmax(-1, keepdim=True), -1)
        for _ in range(3):
            vectors = covariance @ (vectors / (vectors.norm(dim=1, keepdim=True) + tiny(energy)))
        main = vectors.norm(dim=(1, 2))
        purity = main / (covariance.diagonal(dim1=1, dim2=2).real.sum(1) - main).clamp(min=1e-4 * main + tiny(main))
        purity, best = purity.topk(min(MOST_REGIONS, max(1, len(purity) // 3)))
        return cls(vectors[best, :, 0] / (main[best, None] + tiny(main)), purity.sqrt())

    def misfit(self, mixing: Tensor) -> float:
        """The typical share of a region's energy that the nearest column leaves: near 0 if the matrix fits."""
        nearest = power(self.vectors @ unit(mixing.T).T.to(self.vectors)).amax(1)
        return float((1 - nearest).clamp(min=0).median()) if self.weights.any() else 0.0

    def peaks(self) -> tuple[Tensor, int]:
        """(n_channels, MOST_SOURCES) real directions, most distinct first, and how many stand clear."""
        largest = self.vectors.take_along_dim(self.vectors.abs().argmax(1, keepdim=True), 1)
        points = unit((self.vectors * largest.conj()).real)
        candidates = points[:: 1 + len(points) // MOST_CANDIDATES]
        apart = (candidates @ points.T).square_().neg_().add_(1).clamp_(0, 0.1)
        density = torch.exp(apart / (-2 * WIDTH**2)) @ self.weights
        surroundings = torch.exp(apart.div_(-2 * (3 * WIDTH) ** 2)) @ self.weights
        # Between two sources the regions lie along a line, where a kernel three times as wide holds thrice as much.
        merit, columns, heights = density - surroundings / 2.2, [], []
        for _ in range(MOST_SOURCES):
            height, place = merit.max(0)
            column = candidates[place]
            for _ in range(5):
                along = points @ column
                column = unit((self.weights.square() * torch.exp((along.square() - 1) / WIDTH**2) * along) @ points)
            merit = merit.masked_fill(1 - (candidates @ column).square() < (3.5 * WIDTH) ** 2, -torch.inf)
            columns.append(column * column[column.abs().argmax()].sign())
            heights.append(height)
        clear = torch.stack(heights) > max(0.01 * float(heights[0]), 3 * float(self.weights.median()))
        return torch.stack(columns, 1), max(1, int(clear.sum()))
