"""Spectral exemplars: moments of a source's own spectrogram, used as non-negative atoms."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import Frames
from sepkit.dsp.tensors import chunk_rows, gaussian, generator, indices, inner, power, ramp, shuffled, tiny

FRAME_S = (0.048, 0.096)
CORNER_HZ = 800.0
"""Bands are one bin wide below this frequency, where harmonics tell voices apart, and widen above it."""
CONTEXT = (-2, 0, 2)
"""An exemplar holds the frames at these offsets."""
PITCHES = (0.96, 0.98, 1.0, 1.02, 1.04)
"""A voice never repeats a pitch exactly, so each moment is also kept a little higher and lower."""
SPARSE_STEPS, SHORTLIST = 8, 32
EAGERNESS, SHARPENING, PEAK_COST = 1.8, 1.08, 0.25


@dataclass(frozen=True)
class Bands:
    """Band magnitudes on a grid in hertz that is the same at every sample rate."""

    seconds: float
    rate: int
    device: torch.device

    @cached_property
    def frames(self) -> Frames:
        wanted = self.seconds * self.rate
        sizes = [8 * 2**a * 3**b * 5**c * 7**d for a in range(14) for b in range(3) for c in range(3) for d in range(2)]
        return Frames(min(sizes, key=lambda size: abs(size - wanted)))

    def _place(self, hertz: Tensor) -> Tensor:
        return self.seconds * CORNER_HZ * torch.asinh(hertz / CORNER_HZ)

    @property
    def count(self) -> int:
        return math.floor(self.seconds * CORNER_HZ * math.asinh(self.rate / 2 / CORNER_HZ)) + 1

    def weights(self, size: int, pitch: float = 1.0) -> Tensor:
        """(n_bins, n_bands) triangles over the bins of a transform of this size; each row sums to 1."""
        hertz = torch.arange(size // 2 + 1, dtype=torch.float32, device=self.device) * (pitch * self.rate / size)
        place = self._place(hertz).clamp(max=self.count - 1)
        return (1 - (place[:, None] - ramp(self.count, place)).abs()).clamp(min=0)

    def gather(self, spectra: Tensor, pitch: float = 1.0) -> Tensor:
        return inner(power(spectra).sqrt_(), self.weights(self.frames.size, pitch).T)

    def spread(self, bands: Tensor) -> Tensor:
        """Magnitudes per bin again."""
        weights = self.weights(self.frames.size)
        return inner(bands / weights.sum(0).clamp(min=0.1), weights)


def in_context(bands: Tensor) -> Tensor:
    """(n_frames, len(CONTEXT), n_bands) from (n_frames, n_bands)."""
    reach = max(CONTEXT)
    padded = functional.pad(bands, (0, 0, reach, reach))
    return torch.stack([padded[reach + offset :][: len(bands)] for offset in CONTEXT], 1)


def out_of_context(stacked: Tensor) -> Tensor:
    """Average the estimates that (..., n_frames, len(CONTEXT), n_bands) holds of each frame."""
    reach, count = max(CONTEXT), stacked.shape[-3]
    padded = functional.pad(stacked, (0, 0, 0, 0, reach, reach))
    return torch.stack([padded[..., reach - offset :, k, :][..., :count, :] for k, offset in enumerate(CONTEXT)]).mean(
        0
    )


def moments(audio: Tensor, bands: Bands) -> Tensor:
    """(n, len(CONTEXT), n_bands): every audible moment of 1-D audio, at each of `PITCHES`."""
    spectra = bands.frames.stft(audio)
    found = torch.cat([in_context(bands.gather(spectra, pitch)) for pitch in PITCHES])
    size = found.sum((1, 2))
    return found[size > 0.1 * size.mean()]


def explain(targets: Tensor, dictionaries: list[Tensor], steps: int = 12) -> Tensor:
    """Split non-negative rows among dictionaries, by sparse coding under the Kullback-Leibler divergence.

    Multiplicative updates (Lee and Seung 2001) run over all atoms at first, then over each row's shortlist.
    Peaky atoms cost more, as they would under an ℓ1 penalty on atoms of norm 1.

    Args:
        targets: (n, size).
        dictionaries: Each (n_atoms, size).
        steps: Updates over all atoms.

    Returns:
        (n, n_dictionaries, size) each one's part.
    """
    atoms = torch.cat(dictionaries)
    atoms = atoms / (atoms.sum(1, keepdim=True) + tiny(atoms)) + 1e-4 / atoms.shape[1]
    cost = 1 + PEAK_COST * atoms.norm(dim=1) / atoms.norm(dim=1).mean()
    owner = torch.cat([torch.full_like(x[:, 0], k, dtype=torch.long) for k, x in enumerate(dictionaries)])
    crowd = owner.bincount()[owner].log()  # each dictionary starts with the same share, whatever its size
    columns, probes, parts = atoms.T.contiguous(), atoms / cost[:, None], []
    for rows in targets.split(max(256, chunk_rows(len(atoms), atoms))):
        level = rows.sum(1, keepdim=True)
        rows = rows / (level + tiny(rows)) + 1e-6 / rows.shape[1]
        # Shares are kept as logarithms, which turns the updates' powers into products.
        logs = inner(rows / atoms.mean(0), probes).log_().mul_(EAGERNESS).sub_(crowd)
        for _ in range(steps):
            shares = logs.softmax(-1).clamp_(min=1e-20)
            logs.mul_(SHARPENING).add_(inner(rows / inner(shares, columns), probes).log_(), alpha=EAGERNESS)
        logs, chosen = logs.topk(min(SHORTLIST * (2 * len(dictionaries) - 1), len(atoms)), sorted=False)
        own, own_cost = functional.embedding(chosen, atoms), cost[chosen]
        for _ in range(SPARSE_STEPS):
            ratio = rows[:, None] / (logs.softmax(-1)[:, None] @ own)
            logs.mul_(SHARPENING).add_(((ratio @ own.mT)[:, 0] / own_cost).log_(), alpha=EAGERNESS)
        shares = functional.one_hot(owner[chosen], len(dictionaries)).mT * (logs.softmax(-1) * level)[:, None]
        parts.append(shares @ own)
    return torch.cat(parts)


def learn_missing(targets: Tensor, dictionaries: list[Tensor], n_atoms: int) -> Tensor:
    """Atoms for whatever the dictionaries leave unexplained in (n, size) rows, by semi-supervised NMF."""
    stream = generator(0)
    targets = targets[shuffled(len(targets), stream, targets)[:1000]]
    targets = targets / (targets.mean() + tiny(targets)) + 1e-6
    known = torch.cat([x[shuffled(len(x), stream, x)[:1000]] for x in dictionaries])
    free = targets.mean(0) * gaussian((n_atoms, targets.shape[1]), stream, targets).exp()
    atoms = functional.normalize(torch.cat([free, known]) + tiny(known), 1)
    gains = torch.ones_like(atoms[:, 0]).div(len(known)).index_fill(0, indices(n_atoms, atoms), 1 / n_atoms)
    gains = gains * targets.sum(1, keepdim=True) / 2
    for _ in range(40):
        gains.mul_(inner(targets / inner(gains, atoms.T), atoms)).clamp_(min=1e-12)
        free = atoms[:n_atoms] * (gains[:, :n_atoms].T @ (targets / inner(gains, atoms.T)))
        atoms[:n_atoms] = functional.normalize(free + 1e-12, 1)
    return atoms[:n_atoms]
