"""Who is in a mixture: each source's name, its dictionaries if it has any, and its column of the mixing matrix."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sepkit.dictionaries import spectral
from sepkit.dictionaries.source_model import SourceModel
from sepkit.dsp.metrics import best_pairs
from sepkit.dsp.recording import Recording
from sepkit.dsp.wiener import Noise
from sepkit.errors import require
from sepkit.methods.protocol import Given, Notes, Parts
from sepkit.mixtures.directions import Directions
from sepkit.mixtures.filtering import Mixing
from sepkit.mixtures.variances import Unmixer, fitted

SAMPLE_S = 24.0
MOST_MISFIT = 0.02
"""Instantaneous mixtures of speech measure under a tenth of this."""


def at_unit_level(audio: Tensor) -> tuple[Tensor, Tensor]:
    level = audio.abs().max().clamp(min=1e-30)
    return audio / level, level


@dataclass(frozen=True)
class MixtureSources:
    """The sources, in the order of the mixing matrix's columns; those with dictionaries come first."""

    names: list[str]
    models: list[SourceModel | None]
    mixing: Mixing
    noise: Noise | None
    sample: Tensor
    rate: int
    notes: Notes

    @classmethod
    def of(cls, recording: Recording, given: Given) -> "MixtureSources":
        whole, rate, warnings = recording.sample(SAMPLE_S, pieces=8), recording.rate, []
        sample, models = at_unit_level(whole)[0], list(given.models.values())
        wanted = 0 if given.n_sources == "auto" else int(given.n_sources or 0)
        require(not wanted or wanted >= len(models), f"n_sources is {wanted}, but there are {len(models)} dictionaries")
        values, vectors = torch.linalg.eigh(sample.double() @ sample.double().T)
        one_channel = len(sample) == 1 or values[-2] <= 1e-5 * values[-1]
        directions = Directions.of(sample, rate) if not one_channel and recording.seconds > 0.2 else None
        if given.mixing is not None:
            matrix, count = given.mixing, wanted or len(models) * (len(models) > 1)
            needed = f"{len(sample)} × {count or max(len(models), matrix.shape[1])} (channels × sources)"
            fits = len(matrix) == len(sample) and (
                matrix.shape[1] == wanted if wanted else matrix.shape[1] >= len(models)
            )
            require(fits, f"mixing is {len(matrix)} × {matrix.shape[1]}, but the input and its sources need {needed}")
            require(matrix.any(0).all(), "mixing has a column of zeros, so one source cannot be heard")
        elif directions is None:
            column = vectors[:, -1] * vectors[vectors[:, -1].abs().argmax(), -1].sign()
            matrix = column[:, None].expand(-1, wanted or max(len(models), 2)).to(sample)
        else:
            matrix, clear = _estimated(directions, sample, rate, models, wanted, counted=given.n_sources == "auto")
            if clear < matrix.shape[1]:
                warnings.append(
                    f"only {clear} of the {matrix.shape[1]} sources show a direction of their own in the channels"
                )
        count, mixing = matrix.shape[1], Mixing.of(matrix)
        cause = (
            "the input has one channel"
            if len(sample) == 1
            else "the input's channels are identical but for their level"
        )
        needs = f"{cause}, so its sources need dictionaries: train one for each, or for all but one"
        require(mixing.rank > 1 or len(models) >= count - 1 or not sample.any(), needs)
        misfit = directions.misfit(matrix) if directions else 0.0
        if one_channel and len(sample) > 1:
            warnings.append(f"{cause}, so they count as one")
        if misfit > MOST_MISFIT:
            warnings.append(
                f"the recording does not fit an instantaneous mixture with this matrix (misfit {misfit:.0%}): "
                "spaced microphones, echo or more sources are the usual causes, and the separation will be poor"
            )
        spare = [name for k in range(len(models), 2 * count + 1) if (name := f"source{k + 1}") not in given.models]
        names = [*given.models, *spare][:count]
        details = {
            "sources": names,
            "mixing": matrix.tolist(),
            "mixing_estimated": given.mixing is None,
            "mixing_misfit": misfit,
        }
        notes = Notes(
            details,
            warnings,
            {name: x.atoms for name, x in given.models.items()},
            unordered=len(models) < count,
            sources=tuple(names),
        )
        noise = Noise.of(whole, rate) if given.denoise else None
        return cls(names, [*models, *[None] * (count - len(models))], mixing, noise, sample, rate, notes)

    def prepared(self, audio: Tensor) -> tuple[Tensor, Tensor]:
        """A block without its noise and at unit level, and that level."""
        return at_unit_level(self.noise.removed_from(audio, self.rate) if self.noise else audio)

    def parts(
        self, audio: Tensor, stages: dict[str, Tensor], curves: dict[str, list[float]], *, inexact: bool = False
    ) -> Parts:
        """From successive (n_sources, length) estimates, of which the last is the result."""
        named = {stage: dict(zip(self.names, sources[:, None], strict=True)) for stage, sources in stages.items()}
        last = list(stages)[-1]
        stems, left = named.pop(last), audio - self.mixing.matrix @ stages[last]
        if inexact or self.noise or self.mixing.rank < len(audio):
            stems["residual"] = left
        return Parts(stems, left, stages=named, curves=curves)


def _estimated(
    directions: Directions, sample: Tensor, rate: int, models: list[SourceModel], wanted: int, *, counted: bool
) -> tuple[Tensor, int]:
    """The mixing matrix, with the dictionaries' columns first; and how many directions stand clear."""
    columns, clear = directions.peaks()
    count = wanted or max(len(models), clear if counted or len(models) < 2 else 0)
    # Sources with dictionaries can share a direction, which is better than inventing one.
    columns = columns[:, : max(2, clear) if clear < count == len(models) else count]
    columns = columns[:, torch.atan2(columns[1:].sum(0), columns[0]).argsort()]
    if not models:
        return columns, clear
    *_, sources = Unmixer(Mixing.of(columns), [None] * columns.shape[1], rate).stages(sample, passes=1, steps=0)
    sources = _loudest(sources, rate // 2, 12)
    bands, shares = spectral.Bands(spectral.FRAME_S[0], rate, sample.device), []
    for spectra in bands.frames.stft(sources):
        sizes, _ = fitted(spectra, bands, [model.exemplars[0][::4] for model in models], 3)
        shares.append(sizes.sum((1, 2)) / sizes.sum())
    merit = torch.stack(shares, 1).nan_to_num(0)
    if len(models) == 1:
        merit = -torch.stack([_unlikeness(spectra, bands, models[0]) for spectra in bands.frames.stft(sources)])[None]
    paired = dict(best_pairs(merit))
    order = [paired.get(k, int(merit[k].argmax())) for k in range(len(models))]
    return columns[:, order + [k for k in range(columns.shape[1]) if k not in order]], clear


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
