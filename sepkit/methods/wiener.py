"""The default method for many sources: spectral source models and the multichannel Wiener filter."""

from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

from torch import Tensor

from sepkit.dictionaries import spectral
from sepkit.dsp.recording import Recording
from sepkit.errors import require, require_settings
from sepkit.methods.mixture_sources import MixtureSources
from sepkit.methods.protocol import MANY_SOURCES, Blocks, Given, Notes, Parts
from sepkit.methods.room_sources import RoomSources
from sepkit.mixtures.choice import INSTANTANEOUS, ROOM, Choice
from sepkit.mixtures.sample import Sample
from sepkit.mixtures.variances import Exemplars, Unmixer

FREE_ATOMS = (16, 4)
"""For a source with no dictionary, at each resolution. Many suit a voice; few suit music, and steal less."""


@dataclass(frozen=True)
class Wiener:
    """Estimate each source's variance in time and frequency, filter, and repeat.

    Attributes:
        passes: With two or more channels, refinements of the first estimate.
        coding_steps: With one channel, updates before each frame's shortlist is drawn.
        block_s: Seconds separated at a time.
        spatial: "instantaneous", "room", or "auto" for the one that explains the recording better.
    """

    job: ClassVar[str] = MANY_SOURCES
    passes: int = 2
    coding_steps: int = 12
    block_s: float = 20.0
    spatial: str = "auto"

    def __post_init__(self) -> None:
        require_settings(self, "method.", may_be_zero=("passes", "coding_steps"))
        require(
            self.spatial in ("auto", INSTANTANEOUS, ROOM),
            f"method.spatial is {self.spatial}, but must be auto, {INSTANTANEOUS} or {ROOM}",
        )

    def _chosen(self, sample: Sample, given: Given) -> Choice:
        if self.spatial == ROOM:
            require(given.mixing is None, "mixing describes an instantaneous mixture, but method.spatial is room")
            require(not sample.one_channel, "method.spatial=room needs two or more channels that differ")
        if self.spatial != "auto":
            return Choice(self.spatial, "method.spatial says so")
        return Choice.of(sample) if given.mixing is None else Choice(INSTANTANEOUS, "mixing was given")

    def fit(self, recording: Recording, given: Given) -> FittedWiener | RoomSources:
        choice = self._chosen(sample := Sample.of(recording), given)
        if choice.model == ROOM:
            return RoomSources.of(recording, sample, given, choice, passes=self.passes, block_s=self.block_s)
        mixture = MixtureSources.of(recording, sample, given, choice)
        exemplars: list[Exemplars] = [model.exemplars if model else None for model in mixture.models]
        if mixture.mixing.rank == 1 and exemplars[0] and exemplars[-1] is None:
            exemplars[-1] = [_learned_from_mixture(mixture, k) for k in range(len(spectral.FRAME_S))]
        unmixer = Unmixer(mixture.mixing, exemplars, recording.rate)
        return FittedWiener(self, mixture, unmixer, Blocks.lasting(self.block_s, 0.75, recording.rate), mixture.notes)


def _learned_from_mixture(mixture: MixtureSources, resolution: int) -> Tensor:
    """Exemplars for the one source that has no dictionary, from what the others' leave of the sample."""
    bands = spectral.Bands(spectral.FRAME_S[resolution], mixture.rate, mixture.sample.device)
    known = [model.exemplars[resolution] for model in mixture.models if model]
    count = min(bands.count, *(x.shape[-1] for x in known))
    heard = spectral.in_context(bands.gather(bands.frames.stft(mixture.mixing.inverse[0] @ mixture.sample))[:, :count])
    return spectral.learn_missing(
        heard.flatten(1), [x[..., :count].flatten(1) for x in known], FREE_ATOMS[resolution]
    ).unflatten(1, (-1, count))


@dataclass(frozen=True)
class FittedWiener:
    method: Wiener
    mixture: MixtureSources
    unmixer: Unmixer
    blocks: Blocks
    notes: Notes

    def apply(self, audio: Tensor) -> Parts:
        scaled, level = self.mixture.prepared(audio)
        found = list(self.unmixer.stages(scaled, passes=self.method.passes, steps=self.method.coding_steps))
        changes = [float(((new - old).norm() / new.norm()).nan_to_num(0)) for old, new in pairwise(found)]
        return self.mixture.parts(
            audio, {f"pass {k}": sources * level for k, sources in enumerate(found)}, {"change": changes}
        )
