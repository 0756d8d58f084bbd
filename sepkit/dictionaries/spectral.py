"""Spectral exemplars: moments of a source's own spectrogram, used as non-negative atoms."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import Frames
from sepkit.dsp.products import inner
from sepkit.dsp.tensors import chunk_rows, gaussian, generator, indices, power, ramp, shuffled, tiny

FRAME_S = (0.048, 0.096)
CORNER_HZ = 800.0
"""Bands are one bin wide below this frequency, where harmonics tell voices apart, and widen above it."""
CONTEXT = (-2, 0, 2)
"""An exemplar holds the frames at these offsets."""
PITCHES = (0.96, 0.98, 1.0, 1.02, 1.04)
"""A voice never repeats a pitch exactly, so each moment is also kept a little higher and lower."""
SPARSE_STEPS, SHORTLIST = 8, 32
EAGERNESS, SHARPENING, PEAK_COST = 1.8, 1.08, 0.25
OPEN_STEPS, RUN, POOL = 3, 32, 800
"""After the first updates, each run of so many rows keeps a pool of so many atoms for each dictionary."""
FORESIGHT = 4
"""An atom enters a pool on the share that it would have after so many more updates like its last."""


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
    In between, on the CPU, they run over the pool of atoms that a run of neighbouring rows has use for.
    Peaky atoms cost more, as they would under an ℓ1 penalty on atoms of norm 1.

    Args:
        targets: (n, size).
        dictionaries: Each (n_atoms, size).
        steps: Updates before the shortlists are drawn.

    Returns:
        (n, n_dictionaries, size) each one's part.
    """
    atoms = torch.cat(dictionaries)
    atoms = atoms / (atoms.sum(1, keepdim=True) + tiny(atoms)) + 1e-4 / atoms.shape[1]
    cost = 1 + PEAK_COST * atoms.norm(dim=1) / atoms.norm(dim=1).mean()
    owner = torch.cat([torch.full_like(x[:, 0], k, dtype=torch.long) for k, x in enumerate(dictionaries)])
    crowd = owner.bincount()[owner].log()  # each dictionary starts with the same share, whatever its size
    everything, parts = _Atoms(atoms, cost, owner), []
    # A GPU is faster at one large product than at the pools' many small ones.
    pooled = atoms.is_cpu and steps > OPEN_STEPS and len(atoms) > 2 * POOL * len(dictionaries)
    for rows in targets.split(max(256, chunk_rows(len(atoms), atoms))):
        level = rows.sum(1, keepdim=True)
        rows = rows / (level + tiny(rows)) + 1e-6 / rows.shape[1]
        # Shares are kept as logarithms, which turns the updates' powers into products.
        logs = everything.gains(rows / atoms.mean(0)).sub_(crowd)
        for _ in range(OPEN_STEPS if pooled else steps):
            gains = everything.update_(logs, rows)
        if not pooled:
            parts.append(everything.parts(logs, rows, len(dictionaries)) * level[..., None])
            continue
        promise = gains.mul_(FORESIGHT).add_(logs).log_softmax(-1)
        for run, own, own_promise, own_level in zip(*(x.split(RUN) for x in (rows, logs, promise, level)), strict=True):
            kept = own_promise.amax(0).topk(POOL * len(dictionaries), sorted=False).indices
            pool, own = everything.only(kept), own.index_select(1, kept)
            for _ in range(steps - OPEN_STEPS):
                pool.update_(own, run)
            parts.append(pool.parts(own, run, len(dictionaries)) * own_level[..., None])
    return torch.cat(parts)


@dataclass(frozen=True)
class _Atoms:
    """(n_atoms, size) atoms that sum to 1, with each one's cost and dictionary. `logs` are rows' shares of them."""

    atoms: Tensor
    cost: Tensor
    owner: Tensor

    @cached_property
    def columns(self) -> Tensor:
        return self.atoms.T.contiguous()

    def only(self, kept: Tensor) -> _Atoms:
        return _Atoms(self.atoms.index_select(0, kept), self.cost[kept], self.owner[kept])

    def gains(self, ratios: Tensor) -> Tensor:
        """What an update adds to the logs, given the rows over their present fit."""
        return inner(ratios, self.atoms).div_(self.cost).log_().mul_(EAGERNESS)

    def update_(self, logs: Tensor, rows: Tensor) -> Tensor:
        """Update the logs in place, and return their gains."""
        gains = self.gains(rows / inner(logs.softmax(-1).clamp_(min=1e-20), self.columns))
        torch.add(gains, logs, alpha=SHARPENING, out=logs)
        return gains

    def parts(self, logs: Tensor, rows: Tensor, n_dictionaries: int) -> Tensor:
        """(n, n_dictionaries, size) each one's part, after the updates over each row's shortlist."""
        shortlists = logs.topk(min(SHORTLIST * (2 * n_dictionaries - 1), len(self.atoms)), sorted=False)
        count, parts = RUN if rows.is_cpu else len(rows), []  # a run's atoms stay in the cache
        for run, logs, chosen in zip(*(x.split(count) for x in (rows, *shortlists)), strict=True):
            own, cost = functional.embedding(chosen, self.atoms), self.cost[chosen]
            for _ in range(SPARSE_STEPS):
                ratio = run[:, None] / (logs.softmax(-1)[:, None] @ own)
                logs.mul_(SHARPENING).add_(((ratio @ own.mT)[:, 0] / cost).log_(), alpha=EAGERNESS)
            parts.append((functional.one_hot(self.owner[chosen], n_dictionaries).mT * logs.softmax(-1)[:, None]) @ own)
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
