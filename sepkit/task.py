"""A separation as the user describes it, checked once and then fitted to any number of recordings."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from sepkit.dictionaries.source_model import SourceModel
from sepkit.errors import InputError, require
from sepkit.methods import METHODS, BasisPursuit, Separator, Wiener
from sepkit.methods.protocol import Fitted, Given
from sepkit.pulses.examples import LONGEST_EXAMPLE_S, Reading, read
from sepkit.recording import Recording
from sepkit.solvers import CODERS, Coder

LOWEST_RATE, HIGHEST_RATE, MOST_CHANNELS = 1000, 768_000, 64


def choose_device(name: str | torch.device) -> torch.device:
    """`auto` (CUDA when present), `cpu`, `cuda` or `cuda:N`."""
    name = str(name).lower()
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = name.partition(":")
    require(
        name in ("cpu", "cuda") or (kind == "cuda" and index.isdecimal()),
        f"device is {name}, but must be auto, cpu, cuda or cuda:N",
    )
    count = torch.cuda.device_count() if kind == "cuda" else 1
    require(int(index or 0) < count, f"device {name} is not available: PyTorch sees {count} CUDA devices")
    return torch.device(name)


def choose_solver(name: str) -> Coder:
    require(name in CODERS, f"solver is {name}, but must be one of {', '.join(CODERS)}")
    return CODERS[name]


def choose_method(name: str, *, many_sources: bool) -> type[Separator]:
    require(name == "auto" or name in METHODS, f"method is {name}, but must be one of auto, {', '.join(METHODS)}")
    return METHODS[("wiener" if many_sources else "pulse") if name == "auto" else name]


def checked_mixing(matrix: Any) -> Tensor:
    try:
        matrix = torch.atleast_2d(torch.as_tensor(matrix, dtype=torch.float32, device="cpu"))
    except (TypeError, ValueError, RuntimeError):
        raise InputError("mixing must be rows of numbers, all of one length") from None
    require(
        matrix.ndim == 2 and matrix.numel() and matrix.isfinite().all(), "mixing must be a matrix of finite numbers"
    )
    return matrix


def checked_spans(spans: Any) -> dict[str, tuple[float, float]]:
    """From [start, end], or from several of those by name."""
    named = spans if isinstance(spans, Mapping) else {} if spans is None else {"span": spans}
    for span in named.values():
        pair = isinstance(span, Sequence) and len(span) == 2 and all(isinstance(x, int | float) for x in span)
        require(
            pair and 0 <= span[0] < span[1] < math.inf,
            f"known_span needs a start and a later end in seconds, not {span}",
        )
    return {str(name): (span[0], span[1]) for name, span in named.items()}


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
        counted = self.n_sources in (None, "auto") or (isinstance(self.n_sources, int) and self.n_sources >= 1)
        require(counted, f"n_sources is {self.n_sources}, but must be auto or a positive whole number")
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
        require(
            LOWEST_RATE <= rate <= HIGHEST_RATE,
            f"the sample rate is {rate} Hz, but must be from {LOWEST_RATE} to {HIGHEST_RATE}",
        )
        require(
            recording.n_channels <= MOST_CHANNELS,
            f"the input has {recording.n_channels} channels, over the limit of {MOST_CHANNELS} (is time last?)",
        )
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
            tuple(readings), models, mixing, self.n_sources, self.denoise, choose_solver(self.solver), self.seed
        )
        return self.method.fit(recording, given)
