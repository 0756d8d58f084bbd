"""Find and count the talkers in a room, and say when each speaks.

Only the onsets of sounds count, since they arrive before their echoes. Frames are first put into more clusters than
there can be talkers. A cluster is then dropped if, band by band, its directions are a mix of the other clusters'.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import Frames, blur
from sepkit.dsp.tensors import generator, power, ramp, tiny, unit
from sepkit.mixtures.directions import MOST_SOURCES
from sepkit.mixtures.room import hermitian
from sepkit.mixtures.room.cells import FAINTEST, Cells, Memory, planes
from sepkit.mixtures.room.clusters import Clusters, Prior, by_frequency
from sepkit.mixtures.room.seats import moved_pair

FRAME_S, BAND_HZ = 0.045, (250.0, 5600.0)
"""Short frames hold little echo. Below the band all directions look alike, and above it speech is faint."""
RISE = 1.5
"""A cell is an onset as far as its power exceeds this many times what came before."""
FAINT = 0.01
"""Cells below this share of their frequency's mean power count less, so that background noise is not a talker."""
CORNER_HZ = 500.0
"""Above this, each octave has the same say. Some voices are far below the others in all but the lowest."""
SPARE_CLUSTERS, N_STARTS, N_BANDS = 4, 16, 8
APART_FRAMES = 10
"""Frames nearer than this resemble each other whoever speaks, and are not compared."""
FEW_ONSETS = 1.5
"""In whole frames: a cluster with no more onsets than this has its distinctness halved, when talkers are counted."""
COUNTED, TOLD_APART = 0.2, 0.08
"""The distinctness at which a cluster counts as a talker, and below which it is none even if the user expects one.

Talkers in separate seats mostly measure 0.3 to 0.7, a spare cluster 0.1 to 0.2, and two in one seat about 0.05.
"""


def band_of(frames: Frames, rate: int) -> slice:
    low, high = (round(hertz * frames.size / rate) for hertz in BAND_HZ)
    return slice(min(low, frames.size // 8), min(high, frames.size // 2))


def onsets(spectra: Tensor) -> Tensor:
    """(n_bins, 1, n_frames) weights from 0 to 1 for (n_bins, n_channels, n_frames) half-overlapped spectra."""
    heard = power(spectra).sum(1, keepdim=True) + FAINTEST
    before = functional.pad(blur(heard, 1, 0), (4, 0))
    before = torch.maximum(before[..., 2:-2], 0.7 * before[..., :-4])
    return (heard - RISE * before).clamp_(min=0) / (heard + FAINT * heard.mean(-1, keepdim=True))


def centred(spectra: Tensor) -> Tensor:
    """(n_bins, n_channels², n_frames) directions as points: 0 on average for diffuse sound, and of norm 1."""
    size = spectra.shape[1]
    products = hermitian.outer(planes(spectra * (power(spectra).sum(1, keepdim=True) + FAINTEST).rsqrt()))
    identity = hermitian.identity(size**2, products)[:, None]
    return products.sub_(identity / size).mul_(((2 - identity) / (1 - 1 / size)).sqrt())


@dataclass(frozen=True)
class Onsets:
    """A recording's cells, with the (n_bins, 1, n_frames) weight of each, of which `tilt` is the part by frequency."""

    cells: Cells
    weights: Tensor
    tilt: Tensor
    bin_hz: float

    @classmethod
    def of(cls, audio: Tensor, rate: int, memory: Memory) -> Onsets:
        frames = Frames.lasting(FRAME_S, rate, 2)
        cells = Cells.of(audio, frames, memory, "onsets", band_of(frames, rate))
        hertz = (ramp(len(cells.spectra), audio)[:, None, None] + cells.band.start) * (rate / frames.size)
        tilt = 1 / (hertz + CORNER_HZ)
        tilt = tilt / tilt.mean()
        return cls(cells, onsets(cells.colouring @ cells.spectra) * tilt, tilt, rate / frames.size)

    def amounts(self, shares: Tensor) -> Tensor:
        """(n_sources, n_frames) how many onsets each source has."""
        return (shares * self.weights).sum(0)

    @property
    def prior(self) -> Prior:
        def activity(shares: Tensor) -> Tensor:
            amounts = self.amounts(shares) + 1e-3 * len(shares) / shares.shape[1]
            return amounts / amounts.sum(0)

        return activity

    def refined(self, clusters: Clusters, rounds: int, memory: Memory) -> Clusters:
        return clusters.refined(self.cells, self.prior, rounds, memory, "onsets", self.weights)

    def recognised(self, count: int, memory: Memory) -> Tensor:
        """The `amounts` of the sample's talkers in a later block."""
        start = Clusters.starting(self.cells, torch.full_like(self.weights[0], 1 / count).expand(count, -1))
        # With no weight on the block, the first rounds have only the sample's covariances to go by.
        start = start.refined(self.cells, self.prior, 3, memory, "onsets", torch.zeros_like(self.weights))
        return self.amounts(self.refined(start, 3, memory).shares)

    def counted(self, wanted: int | None, fewest: int, seed: int, memory: Memory) -> tuple[Tensor, float]:
        """The `amounts` of the talkers in a sample, and the distinctness of the least distinct.

        Args:
            wanted: How many there should be, if that is known. Fewer are returned if they cannot be told apart.
            fewest: With `wanted` unknown, how many are known to be there.
        """
        cells, weights, spectra = self.cells, self.weights, self.cells.colouring @ self.cells.spectra
        places = ramp(weights.shape[-1], weights)
        apart = (places[:, None] - places).abs() >= APART_FRAMES
        # Blurring over frequency keeps the direct path. The echo's detail differs with the pitch, even in one seat.
        likeness = _products(blur(centred(spectra).mul_(weights), 2, 0)).mul_(apart)
        overlap = _products(blur(weights, 2, 0)).mul_(apart)
        count = min(2 * wanted, MOST_SOURCES) + SPARE_CLUSTERS if wanted else MOST_SOURCES + SPARE_CLUSTERS
        points = centred(cells.spectra).mul_(weights * self.tilt.rsqrt()).flatten(0, 1)
        activity = _grouped((points.T @ points).mul_(apart), count, seed)
        clusters = self.refined(Clusters.starting(cells, activity), 4, memory)
        directions = hermitian.outer(planes(spectra * (power(spectra).sum(1, keepdim=True) + FAINTEST).rsqrt()))
        while count > 1:
            members = self.prior(clusters.shares) ** 3  # mostly the frames that a cluster has to itself
            amounts = members * weights.mean((0, 1))
            sums = (clusters.shares * weights * members) @ directions.mT
            if count > (wanted or fewest) and (pair := moved_pair(sums, amounts, cells.band.start, self.bin_hz)):
                clusters = clusters.without(*pair)
            else:
                distinct, sizes = _distinctness(members, likeness, overlap), amounts.sum(1)
                # The more talkers there are, the less each says, and the nearer each is to some mix of the others.
                sure = distinct * sizes / (sizes + (sizes.mean() / 5).clamp(max=FEW_ONSETS)) * (0.92 + 0.04 * count)
                enough = distinct.min() > TOLD_APART if wanted or count <= fewest else sure.min() > COUNTED
                if count <= (wanted or MOST_SOURCES) and enough:
                    return self.amounts(clusters.shares), float(distinct.min())
                # Of two that explain each other, the smaller goes.
                clusters = clusters.without(int((distinct * sizes.sqrt()).argmin()))
                if count <= MOST_SOURCES + 1:  # a cluster may be one talker in the low bands, and another in the high
                    clusters = clusters.refined(cells, by_frequency, 1, memory, "onsets", weights).aligned(
                        cells, weights
                    )
            clusters, count = self.refined(clusters, 2, memory), count - 1
        return self.amounts(clusters.shares), 0.0


def _products(values: Tensor) -> Tensor:
    """(n_bands, n_frames, n_frames) dot products between the frames of (n_bins, size, n_frames) values."""
    return torch.stack([x.flatten(0, 1).T @ x.flatten(0, 1) for x in values.tensor_split(N_BANDS)])


def _grouped(likeness: Tensor, count: int, seed: int) -> Tensor:
    """(count, n_frames) soft labels, by spherical k-means on the leading eigenvectors, from several starts."""
    values, vectors = torch.linalg.eigh(likeness)
    points = vectors[:, -count:] * values[-count:].clamp(min=0).sqrt()
    draws = torch.rand(count, N_STARTS, len(points), generator=generator(seed), device="cpu", dtype=torch.float32)
    sizes, centres = points.norm(dim=1) + tiny(points), []
    left = sizes.expand(N_STARTS, -1)
    for draw in draws.to(points):  # k-means++: each start is drawn from what the earlier ones leave
        centres.append(unit(points[(draw.log() / left.square()).argmax(1)]))
        left = torch.minimum(left, (sizes - centres[-1] @ points.T).clamp(min=1e-3 * sizes))
    scores = torch.stack(centres, 1) @ points.T
    for _ in range(15):
        scores = unit((scores == scores.amax(1, keepdim=True)).to(points.dtype) @ points) @ points.T
    best = scores[int(scores.amax(1).sum(1).argmax())]
    return (4 * best / (best.amax(0).mean() + tiny(best))).softmax(0)


def _distinctness(members: Tensor, likeness: Tensor, overlap: Tensor) -> Tensor:
    """For each cluster, from 0 to 1: its mean direction's distance from any mix of the others', beside its scatter.

    No frame is compared with itself, so chance adds nothing to a distance.
    """
    pairs = members @ overlap @ members.T
    gram = members @ likeness @ members.T / (pairs + 3e-3 * pairs.mean((1, 2), keepdim=True) + tiny(pairs))
    values, vectors = torch.linalg.eigh(gram)
    gram = vectors * values.clamp(min=0)[:, None] @ vectors.mT
    identity = torch.diag_embed(torch.ones_like(values))
    step, mix = 1 / (values[:, -1, None, None] + tiny(values)).abs(), torch.zeros_like(gram)
    for _ in range(60):  # non-negative least squares, for all clusters and bands at once
        mix = (mix + step * ((identity - mix) @ gram)).clamp_(min=0) * (1 - identity)
    weights = pairs.diagonal(dim1=1, dim2=2).sqrt()
    distance = (((identity - mix) @ gram * (identity - mix)).sum(-1) * weights).sum(0)
    scatter = ((1 - gram.diagonal(dim1=1, dim2=2)).clamp(min=0.02) * weights).sum(0)
    return distance / (distance + scatter + tiny(scatter))
