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
APART = 3.5 * WIDTH
"""The least angle between two sources."""
NEWCOMER = 0.1
"""The share of an excerpt's weight that a direction needs to count as a source that the sample missed."""
APART_FRAMES, N_COMPARED = 8, 24
"""A region is predicted from up to so many others at its frequency, which lie at least so many frames away."""
FEW_REGIONS = 20
"""With no more regions than this to predict, half of what they show is put down to chance."""


@dataclass(frozen=True)
class Directions:
    """The (n, n_channels) complex directions of the regions of a spectrogram that are nearest to one source.

    `frames` and `bins` say where each lies.
    """

    vectors: Tensor
    weights: Tensor
    frames: Tensor
    bins: Tensor

    @classmethod
    def of(cls, audio: Tensor, rate: int) -> Directions:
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
        vectors, places = vectors[best, :, 0] / (main[best, None] + tiny(main)), loud[best]
        return cls(vectors, purity.sqrt(), places // n_bins, places % n_bins)

    def misfit(self, mixing: Tensor) -> float:
        """The typical share of a region's energy that the nearest column leaves: near 0 if the matrix fits."""
        nearest = power(self.vectors @ unit(mixing.T).T.to(self.vectors)).amax(1)
        return float((1 - nearest).clamp(min=0).median()) if self.weights.any() else 0.0

    @property
    def scatter(self) -> float:
        """The typical share of a region's energy that its own direction leaves."""
        return float(1 / (1 + self.weights.median().square()))

    def gain_from_phases(self) -> float:
        """How many times better other moments at its frequency predict a region than they do with opposite phases.

        In a room a source keeps its phases. In an instantaneous mixture phases are chance, and this is 1.
        """
        order = self.bins.argsort(stable=True)
        vectors, frames, bins = self.vectors[order], self.frames[order], self.bins[order]
        nearest = self.weights.new_zeros(2, len(order))
        for shift in (sign * k for k in range(1, N_COMPARED // 2 + 1) for sign in (1, -1)):
            comparable = (bins.roll(shift) == bins) & ((frames.roll(shift) - frames).abs() >= APART_FRAMES)
            others = vectors.roll(shift, 0)
            nearest = torch.maximum(
                nearest, power((torch.stack([others.conj(), others]) * vectors).sum(-1)) * comparable
            )
        own, opposite = (1 - nearest).clamp(min=1e-6).log().sum(1)
        return float(((opposite - own) / ((nearest[0] > 0).sum() + FEW_REGIONS)).exp())

    def beyond(self, known: Tensor) -> Tensor:
        """(n_channels, n) directions that hold a good share of these regions, and are none of the `known` columns."""

        def shares(columns: Tensor, angle: float) -> Tensor:
            near = 1 - power(self.vectors @ columns.to(self.vectors)) < angle**2
            return self.weights @ near.to(known.dtype) / (self.weights.sum() + tiny(known))

        if shares(known, 2 * WIDTH).sum() > 1 - NEWCOMER:
            return known[:, :0]
        columns, clear = self.peaks()
        columns = columns[:, :clear]
        return columns[:, (shares(columns, WIDTH) > NEWCOMER) & (1 - (known.T @ columns).square().amax(0) > APART**2)]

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
            merit = merit.masked_fill(1 - (candidates @ column).square() < APART**2, -torch.inf)
            columns.append(column * column[column.abs().argmax()].sign())
            heights.append(height)
        clear = torch.stack(heights) > max(0.01 * float(heights[0]), 3 * float(self.weights.median()))
        return torch.stack(columns, 1), max(1, int(clear.sum()))
