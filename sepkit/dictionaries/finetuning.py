"""Tune several sources' waveform dictionaries together, by gradient descent through the linear programme."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sepkit.dictionaries.learner import Progress, minibatches
from sepkit.dictionaries.programme import Programme
from sepkit.dictionaries.source_model import SourceModel
from sepkit.dsp.framing import Frames
from sepkit.dsp.metrics import snr
from sepkit.dsp.resampling import resample
from sepkit.errors import require, require_settings

TOL = 0.03
HELD_OUT_S = 10


@dataclass(frozen=True)
class Finetuning:
    """How models are tuned against each other.

    Attributes:
        steps: Minibatches of mixed frames.
        batch_size: Frames in each.
        learning_rate: Adam's first step size for the atoms' log-lengths; their shapes move more slowly.
        smoothing: Of the linear programme; see `basis_pursuit`.
    """

    steps: int = 200
    batch_size: int = 256
    learning_rate: float = 0.02
    smoothing: float = 3.0

    def __post_init__(self) -> None:
        require_settings(self, "finetune.")


class Tuner:
    """Models of equal rate and frame size, with the parameters that are tuned."""

    def __init__(self, models: list[SourceModel], mixing: Tensor, settings: Finetuning) -> None:
        self.originals, self.mixing, self.settings = models, mixing, settings
        self.frames = Frames(models[0].atoms.shape[1])
        self.shapes = [model.atoms.clone().requires_grad_() for model in models]
        self.lengths = [x.atoms.new_zeros(len(x.atoms) + len(x.fourier_gains)).requires_grad_() for x in models]
        self.optimiser, self.step = torch.optim.Adam([{"params": self.lengths}, {"params": self.shapes}]), 0

    def state(self) -> dict[str, Tensor]:
        """What `restore` needs to carry on."""
        own = [{"value": x, **self.optimiser.state[x]} for x in (*self.lengths, *self.shapes)]
        return {f"{k}.{name}": x for k, tensors in enumerate(own) for name, x in tensors.items()}

    def restore(self, tensors: dict[str, Tensor], step: int) -> None:
        self.step = step
        for k, parameter in enumerate((*self.lengths, *self.shapes)):
            parameter.data.copy_(tensors[f"{k}.value"])
            moments = {name: tensors[f"{k}.{name}"].to(parameter.device) for name in ("exp_avg", "exp_avg_sq")}
            self.optimiser.state[parameter] = moments | {"step": tensors[f"{k}.step"]}

    def models(self) -> list[SourceModel]:
        return [
            replace(
                model, atoms=shape * scale[: len(shape), None], fourier_gains=model.fourier_gains * scale[len(shape) :]
            )
            for model, shape, scale in zip(self.originals, self.shapes, (x.exp() for x in self.lengths), strict=True)
        ]

    @torch.no_grad()
    def score(self, sources: Tensor) -> float:
        """Mean SNR in dB of separating the mixture of (n_sources, length) audio."""
        dictionaries = [model.dictionary(self.mixing) for model in self.models()]
        found, _ = Programme(self.mixing, dictionaries).separate(self.frames.cut(self.mixing @ sources), tol=TOL)
        return float(snr(sources, self.frames.join(found, sources.shape[-1])).mean())

    def learn(self, audio: list[Tensor], seed: int = 0) -> Iterator[Progress]:
        """Descend the squared error of the sources, on frames drawn independently from each one's 1-D audio."""
        settings, size, optimiser = self.settings, self.frames.size, self.optimiser
        pools = [Frames(size, 8).cut(x) for x in audio]
        streams = [
            minibatches(x, min(settings.batch_size, *map(len, pools)), range(self.step, settings.steps), seed + k)
            for k, x in enumerate(pools)
        ]
        for parts in zip(*streams, strict=True):
            rate = settings.learning_rate * math.cos(self.step / settings.steps * math.pi / 2) ** 2
            optimiser.param_groups[0]["lr"], optimiser.param_groups[1]["lr"] = rate, rate / size**0.5 / 2
            sources, dictionaries = torch.stack(parts), [model.dictionary(self.mixing) for model in self.models()]
            mixed = torch.tensordot(self.mixing, sources, 1)
            found, _ = Programme(self.mixing, dictionaries).separate(mixed, tol=TOL, smoothing=settings.smoothing)
            errors = (found - sources).norm(dim=(0, 2))
            loss = errors.square().sum() / sources.square().sum()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            self.step += 1
            yield Progress(self.step, loss.detach(), errors.detach())


@dataclass(frozen=True)
class Trial:
    """Fine-tuning that is judged on audio which it never sees, and is undone if it does not help.

    Attributes:
        heard: Each source's audio to learn from.
        held_out: (n_sources, length) the end of each, whose mixture is the test.
        before: The untuned models' SNR on it, in dB.
    """

    tuner: Tuner
    heard: list[Tensor]
    held_out: Tensor
    before: float

    @classmethod
    def of(
        cls, models: list[SourceModel], audio: list[tuple[Tensor, int]], mixing: Tensor, settings: Finetuning
    ) -> Trial:
        """From a model, and 1-D audio with its rate, for each source. All are brought to the lowest `atom_rate`."""
        first = min(models, key=lambda model: model.atom_rate)
        rate, size = first.atom_rate, first.atoms.shape[1]
        sources = [resample(x, own_rate, rate) for x, own_rate in audio]
        spare = min(HELD_OUT_S * rate, *(len(x) // 6 for x in sources))
        require(spare >= rate // 4, "task=finetune needs at least two seconds of each source")
        tuner = Tuner([model.to(mixing.device).at(rate, size) for model in models], mixing, settings)
        held_out = torch.stack([x[-spare:] / x.std() for x in sources])
        return cls(tuner, [x[:-spare] / x.std() for x in sources], held_out, tuner.score(held_out))

    def verdict(self) -> tuple[list[SourceModel], float]:
        """The better of the tuned and the original models, and the tuned ones' SNR."""
        after = self.tuner.score(self.held_out)
        return self.tuner.models() if after >= self.before else self.tuner.originals, after
