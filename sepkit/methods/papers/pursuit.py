"""The reduced-dictionary paper's method: one linear programme per frame over the sources' waveform atoms."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from sepkit.dictionaries.learner import minibatches
from sepkit.dictionaries.online import OnlineState, learn_online
from sepkit.dictionaries.programme import Programme
from sepkit.dictionaries.source_model import SourceModel, training_frames
from sepkit.dsp.framing import Frames, blur
from sepkit.dsp.recording import Recording
from sepkit.dsp.resampling import resample
from sepkit.dsp.tensors import power, unit
from sepkit.errors import require, require_settings
from sepkit.methods.mixture_sources import MixtureSources
from sepkit.methods.protocol import MANY_SOURCES, Blocks, Given, Notes, Parts
from sepkit.mixtures.choice import INSTANTANEOUS, Choice
from sepkit.mixtures.sample import Sample
from sepkit.mixtures.variances import Unmixer
from sepkit.solvers import Pursuit, Status


@dataclass(frozen=True)
class BasisPursuit:
    """Separate overlapped frames by their sparsest representation in all sources' dictionaries.

    Attributes:
        tol: Of the linear programme. Below 1e-3 it is solved by the exact, much slower method.
        overlap: Frames that cover each sample: 2, 4 or 8.
        completed: Add the atoms' quadrature twins and Fourier atoms. The paper uses the learned atoms alone.
        noise: Standard deviation of noise in the channels, which then goes to the residual.
        feedback: Rounds in which the atoms adapt to a first separation of the sample.
        block_s: Seconds separated at a time.
    """

    job: ClassVar[str] = MANY_SOURCES
    tol: float = 0.01
    overlap: int = 4
    completed: bool = True
    noise: float = 0.0
    feedback: int = 0
    block_s: float = 20.0

    def __post_init__(self) -> None:
        require_settings(self, "method.", may_be_zero=("noise", "feedback"))
        require(self.overlap in (2, 4, 8), f"method.overlap is {self.overlap}, but must be 2, 4 or 8")

    def fit(self, recording: Recording, given: Given) -> FittedPursuit:
        mixture = MixtureSources.of(
            recording, Sample.of(recording), given, Choice(INSTANTANEOUS, "basis_pursuit has no other model")
        )
        known = [model for model in mixture.models if model]
        rate = min([recording.rate, *(model.atom_rate for model in known)])
        size = Frames.lasting(max((x.atoms.shape[1] / x.atom_rate for x in known), default=0.032), rate).size
        # A source with no dictionary has the Fourier atoms alone.
        blank = SourceModel(mixture.sample.new_zeros(1, size), mixture.sample.new_full((size,), 1.0), (), rate, rate)
        require(
            self.completed or len(known) == len(mixture.models),
            "method.completed=false needs a dictionary for every source",
        )
        models = [model.at(rate, size) if model else blank for model in mixture.models]
        fitted = FittedPursuit(self, mixture, models, Blocks.lasting(self.block_s, 0.25, recording.rate), mixture.notes)
        for _ in range(self.feedback):
            sources = fitted.in_band(resample(mixture.sample, mixture.rate, rate), 0.0)[0]
            fitted = replace(
                fitted, models=[_adapted(model, heard, given) for model, heard in zip(models, sources, strict=True)]
            )
        return fitted


def _adapted(model: SourceModel, heard: Tensor, given: Given) -> SourceModel:
    """The model with copies of its atoms that have gone on learning from an estimate of its source."""
    frames = training_frames(heard, model.atoms.shape[1], 8)
    if not len(frames):
        return model
    state = OnlineState.of(unit(model.atoms))
    for _ in learn_online(
        minibatches(frames, 512, range(8), given.seed), state, penalty=0.15, solver=given.learning_solver
    ):
        pass
    return replace(model, atoms=torch.cat([model.atoms, state.atoms]))


@dataclass(frozen=True)
class FittedPursuit:
    method: BasisPursuit
    mixture: MixtureSources
    models: list[SourceModel]
    blocks: Blocks
    notes: Notes

    @cached_property
    def programme(self) -> Programme:
        matrix = self.mixture.mixing.matrix
        return Programme(matrix, [model.dictionary(matrix, completed=self.method.completed) for model in self.models])

    def in_band(self, audio: Tensor, noise: float) -> tuple[Tensor, Pursuit]:
        """The sources of audio at the models' rate, and how each frame's programme ended."""
        method, frames = self.method, Frames(self.models[0].atoms.shape[1], self.method.overlap)
        cut = frames.cut(audio)
        # Measured against the frames' level, the noise sets the same penalty at any scale.
        typical = cut.norm(dim=(0, 2)).mean().clamp(min=1e-20) / frames.size**0.5 if noise else 1.0
        sources, found = self.programme.separate(cut / typical, tol=method.tol, noise=float(noise / typical))
        return frames.join(sources * typical, audio.shape[-1]), found

    def apply(self, audio: Tensor) -> Parts:
        mixture, rate, length = self.mixture, self.models[0].atom_rate, audio.shape[-1]
        scaled, level = mixture.prepared(audio)
        low = resample(scaled, mixture.rate, rate)
        sources, found = self.in_band(low, self.method.noise / float(level))
        sources = resample(sources, rate, mixture.rate)[:, :length]
        explained = (
            resample(low, rate, mixture.rate)[:, :length] if self.method.noise else mixture.mixing.matrix @ sources
        )
        rest = mixture.mixing.inverse @ (scaled - explained)
        if rate < mixture.rate and mixture.mixing.rank > 1:
            *_, rest = Unmixer(mixture.mixing, [None] * len(sources), mixture.rate).stages(
                scaled - explained, passes=1, steps=0
            )
        elif rate < mixture.rate:
            # One channel gives no direction, so the highs go to whoever is loud at the top of the models' band.
            frames = Frames.lasting(0.032, mixture.rate)
            edge = frames.size * rate // mixture.rate // 2
            loud = blur(power(frames.stft(sources))[..., edge // 2 : edge].sum(-1, keepdim=True), 2, -2)
            spectra = frames.stft(rest)
            rest = frames.istft(mixture.mixing.filter(spectra, loud.expand_as(spectra)), length)
        unsolved = 1 - (found.iterations // 10).bincount().cumsum(0) / len(found.iterations)
        stages, curves = {"result": (sources + rest) * level}, {"frames unsolved": unsolved.tolist()}
        parts = mixture.parts(audio, stages, curves, inexact=self.method.noise > 0)
        return replace(parts, unconverged=int((found.status == Status.UNFINISHED).sum()))
