"""A separation as the user describes it, checked once and then fitted to any number of recordings."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from sepkit.dsp.lockstep import shared
from sepkit.dsp.recording import Example, Recording
from sepkit.dsp.tensors import real_tensor
from sepkit.errors import require, require_seed
from sepkit.methods import METHODS, Separator
from sepkit.methods.protocol import MANY_SOURCES, REPEATING_SOUND, Fitted, Given
from sepkit.mixtures.directions import MOST_SOURCES
from sepkit.solvers import CODERS, LEARNING_CODERS, Coder

LOWEST_RATE, HIGHEST_RATE, MOST_CHANNELS = 1000, 768_000, 64


def choose_solver(name: str, *, learning: bool = False) -> Coder:
    require(name in CODERS, f"solver is {name}, but must be one of {', '.join(CODERS)}")
    return (LEARNING_CODERS if learning else CODERS)[name]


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


def checked(*, known_span: Any, mixing: Any, n_sources: Any, solver: str, seed: int, **others: Any) -> Given:
    """From the values that a user gives to the command or to `sepkit.separate`."""
    counted = n_sources in (None, "auto", *range(1, MOST_SOURCES + 1))
    require(counted, f"n_sources is {n_sources}, but must be auto or a whole number from 1 to {MOST_SOURCES}")
    given = Given(
        spans=checked_spans(known_span),
        mixing=None if mixing is None else checked_mixing(mixing),
        n_sources=n_sources if n_sources in (None, "auto") else int(n_sources),
        solver=choose_solver(solver),
        learning_solver=choose_solver(solver, learning=True),
        seed=require_seed(seed),
        **others,
    )
    count = max(len(given.models), 0 if given.mixing is None else given.mixing.shape[1])
    require(count <= MOST_SOURCES, f"{count} sources were asked for, and the limit is {MOST_SOURCES}")
    return given


def check_job(method: Separator, given: Given) -> None:
    """Refuse what the method says that it has no use for."""
    job = getattr(method, "job", None)
    repeating = "known and known_span are for a repeating sound, and this method separates many sources"
    require(job != MANY_SOURCES or not (given.examples or given.spans), repeating)
    many = "dictionaries, mixing and n_sources need method=wiener or method=basis_pursuit"
    require(job != REPEATING_SOUND or not given.many_sources, many)
    if given.events is not None:
        check_takes_events(method)


def check_takes_events(method: Separator) -> None:
    require(getattr(method, "takes_events", False), "events needs method=pulse: no other method takes a list of pulses")


@shared
def _examples_on(examples: tuple[Example, ...], *, device: torch.device) -> tuple[Example, ...]:
    return tuple(replace(example, audio=example.audio.to(device)) for example in examples)


def fit(method: Separator, given: Given, whole: Recording, start: int = 0, stop: int | None = None) -> Fitted:
    """Fit on a recording, or on a range of its samples. Spans are cut from anywhere in it."""
    rate, recording = whole.rate, whole.part(start, whole.length if stop is None else stop)
    require(recording.length > 0, "the input holds no samples")
    check_layout("the input", rate, recording.n_channels)
    device = recording.read(0, 1).device
    examples = list(_examples_on(given.examples, device=device))
    for name, (first, last) in given.spans.items():
        inside = last <= whole.seconds + 0.05 and first < whole.seconds
        require(inside, f"known_span ends at {last} s, but the input lasts {whole.seconds:.2f} s")
        marked = whole.part(round(first * rate), min(whole.length, round(last * rate)))
        examples.append(Example.of(name, marked, "known_span", (round(first * rate) - start) / rate))
    models = {name: model.to(device) for name, model in given.models.items()}
    mixing = None if given.mixing is None else given.mixing.to(device)
    first, last = start / rate, (start + recording.length) / rate
    events = None if given.events is None else given.events.within(first, last, whole.seconds)
    given = replace(given, examples=tuple(examples), models=models, mixing=mixing, spans={}, events=events)
    return method.fit(recording, given)
