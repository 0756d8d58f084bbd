"""Name the sources of a mixture, and tell which estimate belongs to which dictionary."""

import torch
from torch import Tensor

from sepkit.dictionaries import spectral
from sepkit.dictionaries.source_model import SourceModel
from sepkit.dsp.metrics import best_pairs
from sepkit.errors import require
from sepkit.methods.protocol import Given
from sepkit.mixtures.variances import fitted


def wanted_sources(given: Given) -> int:
    """What `n_sources` asks for, or 0 if it gives no number."""
    wanted, known = 0 if given.n_sources == "auto" else int(given.n_sources or 0), len(given.models)
    require(not wanted or wanted >= known, f"n_sources is {wanted}, but there are {known} dictionaries")
    return wanted


def source_names(given: Given, count: int) -> list[str]:
    """The dictionaries' names, and then numbers."""
    numbered = (f"source{k + 1}" for k in range(len(given.models), 2 * count + 1))
    return [*given.models, *(name for name in numbered if name not in given.models)][:count]


def matched(sources: Tensor, rate: int, models: list[SourceModel]) -> list[int]:
    """For each model, which of (n, length) estimates is its source. Models share one only if there are too few."""
    bands = spectral.Bands(spectral.FRAME_S[0], rate, sources.device)
    heard = bands.frames.stft(_loudest(sources, rate // 2, 12))
    if len(models) == 1:
        merit = -torch.stack([_unlikeness(spectra, bands, models[0]) for spectra in heard])[None]
    else:
        sizes = (fitted(spectra, bands, [model.exemplars[0][::4] for model in models], 3)[0] for spectra in heard)
        merit = torch.stack([x.sum((1, 2)) / x.sum() for x in sizes], 1).nan_to_num(0)
    paired = dict(best_pairs(merit))
    return [paired.get(k, int(merit[k].argmax())) for k in range(len(models))]


def _loudest(sources: Tensor, size: int, count: int) -> Tensor:
    """Of each source, its own loudest stretches of `size` samples, joined."""
    if sources.shape[1] <= size * count:
        return sources
    stretches = sources.unfold(1, size, size)
    chosen = stretches.norm(dim=-1).topk(count).indices.sort().values
    return stretches.take_along_dim(chosen[..., None], 1).flatten(1)


def _unlikeness(spectra: Tensor, bands: spectral.Bands, model: SourceModel) -> Tensor:
    """The share of a spectrogram's magnitude that one dictionary fails to explain."""
    sizes, _ = fitted(spectra, bands, [model.exemplars[0][::4]], 4)
    return ((sizes[0] - spectra.abs()).abs().sum() / spectra.abs().sum()).nan_to_num(0)
