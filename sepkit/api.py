"""Separate and train on arrays in memory."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sepkit.dictionaries.library import Library, Training, utterances_of
from sepkit.dictionaries.source_model import SourceModel
from sepkit.errors import require, require_seed
from sepkit.kernels import real_tensor
from sepkit.machine import choose_device
from sepkit.methods import Separator
from sepkit.pulses import examples
from sepkit.pulses.events import Events
from sepkit.recording import Recording
from sepkit.solvers.arguments import without_autocast
from sepkit.streaming import Totals, stream
from sepkit.task import Task, check_layout, checked_mixing, checked_spans, choose_method, choose_solver

Audio = np.ndarray | Tensor


@dataclass(frozen=True)
class Result:
    """A separation.

    Attributes:
        stems: By name, as the kind of array that came in. Sources of a mixture are 1-D.
        events: The pulses, from the methods that list them; otherwise None.
        details: What was estimated, such as the mixing matrix.
    """

    stems: dict[str, Any]
    events: Events | None
    details: dict[str, Any]
    warnings: list[str]


def _recording(audio: Audio, rate: int, name: str, device: torch.device | None = None) -> Recording:
    """Checked audio, as float32."""
    samples = real_tensor(audio, name).detach()
    require(samples.ndim in (1, 2), f"{name} must be (length,) or (n_channels, length)")
    samples = torch.atleast_2d(samples)
    check_layout(name, rate, len(samples))
    samples = samples.to(device or samples.device, torch.float32)
    require(samples.isfinite().all(), f"{name} contains NaN or infinity")
    return Recording.of(samples, int(rate))


def _device(name: str | torch.device | None, audio: Audio) -> torch.device:
    return audio.device if name is None and isinstance(audio, Tensor) else choose_device(name or "auto")


def _named(values: Any, prefix: str) -> dict[str, Any]:
    if values is None or isinstance(values, Mapping):
        return dict(values or {})
    values = values if isinstance(values, list | tuple) else [values]
    named = {Path(x).stem if isinstance(x, str | os.PathLike) else f"{prefix}{k + 1}": x for k, x in enumerate(values)}
    require(len(named) == len(values), "two files have the same stem; name them in a dict")
    return named


@torch.no_grad()
@without_autocast
def separate(
    audio: Audio,
    sample_rate: int,
    *,
    known: Any = None,
    known_span: Sequence[float] | Mapping[str, Sequence[float]] | None = None,
    dictionaries: Any = None,
    mixing: Any = None,
    n_sources: int | str | None = None,
    method: str | Separator = "auto",
    solver: str = "auto",
    denoise: bool = False,
    device: str | torch.device | None = None,
    seed: int = 0,
) -> Result:
    """Take a repeating sound out of audio, or separate the sources of a mixture.

    Args:
        audio: (length,) or (n_channels, length), NumPy or torch.
        sample_rate: In hertz.
        known: Examples of the repeating source: one, a list, or a dict by name. Each is an array at
            `sample_rate`, a pair (array, rate), or the path of an audio or template file.
        known_span: Start and end in seconds of a stretch in which the source sounds alone; or several, by name.
        dictionaries: Per source a `SourceModel` or a model file's path, in a list or a dict by name.
        mixing: (n_channels, n_sources); estimated when absent.
        n_sources: How many sources there are, or "auto".
        method: A name, or an instance from `sepkit.methods` with your own settings.
        solver: The sparse coder of the MCA methods.
        denoise: Move steady broadband noise to a stem named "residual".
        device: Where to compute. By default a tensor's own device, and for NumPy, CUDA when present.
        seed: Of the dictionary learners.
    """
    recording = _recording(audio, sample_rate, "audio", _device(device, audio))
    models = {name: _model(model) for name, model in _named(dictionaries, "source").items()}
    if isinstance(method, str):
        method = choose_method(method, many_sources=bool(models) or mixing is not None or n_sources is not None)()
    known = [known] if _with_rate(known) else known
    readings = tuple(
        x for name, example in _named(known, "known").items() for x in _readings(name, example, recording.rate)
    )
    matrix = None if mixing is None else checked_mixing(mixing)
    fitted = Task(method, readings, checked_spans(known_span), models, matrix, n_sources, denoise, solver, seed).fit(
        recording
    )
    pieces, totals = [], Totals()
    for piece in stream(fitted, recording):
        pieces.append(piece.parts.stems)
        totals.add(piece.parts)
    stems = {}
    for name in pieces[0]:
        stem = torch.cat([own[name] for own in pieces], -1)
        stem = stem[0] if np.ndim(audio) == 1 or name in fitted.notes.details.get("sources", ()) else stem
        stems[name] = _like(stem, audio)
    return Result(stems, totals.events, fitted.notes.details, fitted.notes.warnings + totals.warnings)


def _like(stem: Tensor, audio: Audio) -> Audio:
    if isinstance(audio, Tensor):
        return stem.to(audio.device, audio.dtype if audio.is_floating_point() else stem.dtype)
    return stem.cpu().numpy().astype(np.result_type(np.asarray(audio).dtype, np.float32), copy=False)


def _with_rate(example: Any) -> bool:
    return isinstance(example, tuple) and len(example) == 2 and np.ndim(example[1]) == 0 < np.ndim(example[0])


def _readings(name: str, example: Any, rate: int) -> list[examples.Reading]:
    if isinstance(example, str | os.PathLike):
        from sepkit.io.known import read_examples  # arrays alone need no codec

        return read_examples(Path(example), name)
    samples, rate = example if _with_rate(example) else (example, rate)
    heard = _recording(samples, rate, origin := f"the example {name}")
    require(heard.n_channels <= heard.length, f"{origin} has more channels than samples (is time last?)")
    return [examples.read(name, heard.read(0, heard.length), heard.rate, origin)]


def _model(model: SourceModel | str | os.PathLike[str]) -> SourceModel:
    from sepkit.io.models import load_model

    return model if isinstance(model, SourceModel) else load_model(Path(model))


@without_autocast
def train(
    audio: Audio | Iterable[Audio],
    sample_rate: int,
    *,
    solver: str = "auto",
    device: str | torch.device | None = None,
    seed: int = 0,
    **settings: Any,
) -> SourceModel:
    """Learn one source's dictionaries from one or several arrays of it. `settings` are those of `Training`."""
    clips = [audio] if isinstance(audio, np.ndarray | Tensor) else list(audio)
    recordings = [_recording(clip, sample_rate, "audio", _device(device, clip)) for clip in clips]
    library = Library.of(*utterances_of(recordings), Training(**settings), require_seed(seed))
    state = library.first_state()
    for _ in library.learn(state, choose_solver(solver)):
        pass
    return library.model(library.reduce(state.atoms))
