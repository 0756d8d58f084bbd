"""Who is in an instantaneous mixture: each source's name, any dictionaries, and its column of the mixing matrix."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sepkit.dictionaries.source_model import SourceModel
from sepkit.dsp.recording import Recording
from sepkit.dsp.wiener import Noise
from sepkit.errors import require
from sepkit.methods.naming import matched, source_names, wanted_sources
from sepkit.methods.protocol import Given, Notes, Parts
from sepkit.mixtures.choice import MOST_MISFIT, Choice
from sepkit.mixtures.filtering import Mixing
from sepkit.mixtures.sample import Sample, at_unit_level
from sepkit.mixtures.variances import Unmixer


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
    def of(cls, recording: Recording, excerpts: Sample, given: Given, choice: Choice) -> MixtureSources:
        wanted, rate, warnings = wanted_sources(given), recording.rate, []
        noise = Noise.of(excerpts.audio, rate) if given.denoise else None
        excerpts = excerpts.completed(recording) if given.mixing is None else excerpts
        sample, models = at_unit_level(excerpts.audio)[0], list(given.models.values())
        one_channel, directions, clear = excerpts.one_channel, excerpts.directions, excerpts.clear
        if given.mixing is not None:
            matrix, count = given.mixing, wanted or len(models) * (len(models) > 1)
            needed = f"{len(sample)} × {count or max(len(models), matrix.shape[1])} (channels × sources)"
            fits = len(matrix) == len(sample) and (
                matrix.shape[1] == wanted if wanted else matrix.shape[1] >= len(models)
            )
            require(fits, f"mixing is {len(matrix)} × {matrix.shape[1]}, but the input and its sources need {needed}")
            require(matrix.any(0).all(), "mixing has a column of zeros, so one source cannot be heard")
        elif directions is None:
            matrix = excerpts.columns.expand(-1, wanted or max(len(models), 2))
        else:
            matrix = _estimated(excerpts, models, wanted, counted=given.n_sources == "auto")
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
                "spaced microphones, echo or more sources are the usual causes, and the separation will be poor. "
                "For a room, leave out method and mixing"
            )
        names = source_names(given, count)
        details = choice.details | {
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
            sources=() if given.images else tuple(names),
            images=tuple(names) if given.images else (),
        )
        return cls(names, [*models, *[None] * (count - len(models))], mixing, noise, sample, rate, notes)

    def prepared(self, audio: Tensor) -> tuple[Tensor, Tensor]:
        """A block without its noise and at unit level, and that level."""
        return at_unit_level(self.noise.removed_from(audio, self.rate) if self.noise else audio)

    def parts(
        self, audio: Tensor, stages: dict[str, Tensor], curves: dict[str, list[float]], *, inexact: bool = False
    ) -> Parts:
        """From successive (n_sources, length) estimates, of which the last is the result."""
        gains = self.mixing.matrix.T[..., None]
        named = {
            stage: dict(zip(self.names, gains * x[:, None] if self.notes.images else x[:, None], strict=True))
            for stage, x in stages.items()
        }
        last = list(stages)[-1]
        stems, left = named.pop(last), audio - self.mixing.matrix @ stages[last]
        if inexact or self.noise or self.mixing.rank < len(audio):
            stems["residual"] = left
        return Parts(stems, left, stages=named, curves=curves)


def _estimated(sample: Sample, models: list[SourceModel], wanted: int, *, counted: bool) -> Tensor:
    """The mixing matrix, with the dictionaries' columns first."""
    columns, clear = sample.columns, sample.clear
    count = wanted or max(len(models), clear if counted or len(models) < 2 else 0)
    # Sources with dictionaries can share a direction, which is better than inventing one.
    columns = columns[:, : max(2, clear) if clear < count == len(models) else count]
    columns = columns[:, torch.atan2(columns[1:].sum(0), columns[0]).argsort()]
    if not models:
        return columns
    unmixer = Unmixer(Mixing.of(columns), [None] * columns.shape[1], sample.rate)
    *_, sources = unmixer.stages(at_unit_level(sample.audio)[0], passes=1, steps=0)
    order = matched(sources, sample.rate, models)
    return columns[:, order + [k for k in range(columns.shape[1]) if k not in order]]
