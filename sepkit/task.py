"""A separation as the user describes it, checked once and then fitted to any number of recordings."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from sepkit.dictionaries.source_model import SourceModel
from sepkit.errors import require, require_seed
from sepkit.kernels import real_tensor
from sepkit.methods import METHODS, BasisPursuit, Separator, Wiener
from sepkit.methods.protocol import Fitted, Given
from sepkit.mixtures.directions import MOST_SOURCES
from sepkit.pulses.examples import LONGEST_EXAMPLE_S, Reading, read
from sepkit.recording import Recording
from sepkit.solvers import CODERS, Coder

LOWEST_RATE, HIGHEST_RATE, MOST_CHANNELS = 1000, 768_000, 64


def choose_solver(name: str) -> Coder:
    require(name in CODERS, f"solver is {name}, but must be one of {', '.join(CODERS)}")
    return CODERS[name]


def choose_method(name: str, *, many_sources: bool) -> type[Separator]:
    require(name == "auto" or name in METHODS, f"method is {name}, but must be one of auto, {', '.join(METHODS)}")
    return METHODS[("wiener" if many_sources else "pulse") if name == "auto" else name]


def checked_mixing(matrix: Any) -> Tensor:
    matrix = torch.atleast_2d(real_tensor(matrix, "mixing").detach().to("cpu", torch.float32))
    require(
        matrix.ndim == 2 and matrix.numel() and matrix.isfinite().all(), "mixing must be a matrix of finite numbers"
    )
    return matrix


def checked_spans(spans: Any) -> dict[str, tuple[float, float]]:
    """From [start, end], or from several of those by name."""
    named = spans if isinstance(spans, Mapping) else {} if spans is None else {"span": spans}
    checked = {}
    for name, span in named.items():
        times = real_tensor(span, "known_span").tolist() if not isinstance(span, list | tuple) else span
        pair = isinstance(times, Sequence) and len(times) == 2 and all(isinstance(x, Real) for x in times)
        require(
            pair and 0 <= times[0] < times[1] < math.inf,
            f"known_span needs a start and a later end in seconds, not {span}",
        )
        checked[str(name)] = float(times[0]), float(times[1])
    return checked


def check_layout(name: str, rate: int, n_channels: int) -> None:
    require(
        LOWEST_RATE <= rate <= HIGHEST_RATE and rate == int(rate),
        f"{name} has a sample rate of {rate} Hz, which must be a whole number from {LOWEST_RATE} to {HIGHEST_RATE}",
    )
    require(
        n_channels <= MOST_CHANNELS,
        f"{name} has {n_channels} channels, over the limit of {MOST_CHANNELS} (is time last?)",
    )


@dataclass(frozen=True)
class Task:
    """The method, and what is known. Examples and models may be at any rate and on any device."""

    method: Separator
    examples: tuple[Reading, ...] = ()
    spans: dict[str, tuple[float, float]] = field(default_factory=dict)
    models: dict[str, SourceModel] = field(default_factory=dict)
    mixing: Tensor | None = None
    n_sources: int | str | None = None
    denoise: bool = False
    solver: str = "auto"
    seed: int = 0

    def __post_init__(self) -> None:
        choose_solver(self.solver)
        counted = self.n_sources in (None, "auto", *range(1, MOST_SOURCES + 1))
        require(counted, f"n_sources is {self.n_sources}, but must be auto or a whole number from 1 to {MOST_SOURCES}")
        count = max(len(self.models), 0 if self.mixing is None else self.mixing.shape[1])
        require(count <= MOST_SOURCES, f"{count} sources were asked for, and the limit is {MOST_SOURCES}")
        require_seed(self.seed)
        if isinstance(self.method, Wiener | BasisPursuit):
            require(
                not (self.examples or self.spans),
                "known and known_span are for a repeating sound, and this method separates many sources",
            )
        else:
            many = self.models or self.mixing is not None or self.n_sources
            require(not many, "dictionaries, mixing and n_sources need method=wiener or method=basis_pursuit")

    def fit(self, recording: Recording, whole: Recording | None = None) -> Fitted:
        """Fit on a recording. Spans are read from `whole`, if the recording is a part of that."""
        rate, whole = recording.rate, whole or recording
        require(recording.length > 0, "the input holds no samples")
        check_layout("the input", rate, recording.n_channels)
        device = recording.read(0, 1).device
        readings = [example.at(rate, device) for example in self.examples]
        for name, (start, end) in self.spans.items():
            require(
                end <= whole.seconds + 0.05 and start < whole.seconds,
                f"known_span ends at {end} s, but the input lasts {whole.seconds:.2f} s",
            )
            stop = min(whole.length, round(min(end, start + 2 * LONGEST_EXAMPLE_S) * rate))
            readings.append(read(name, whole.read(round(start * rate), stop), rate, "known_span"))
        models = {name: model.to(device) for name, model in self.models.items()}
        mixing = None if self.mixing is None else self.mixing.to(device)
        given = Given(
            tuple(readings), models, mixing, self.n_sources, self.denoise, choose_solver(self.solver), int(self.seed)
        )
        return self.method.fit(recording, given)
