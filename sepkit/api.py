"""Separate and train on arrays in memory."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sepkit.dictionaries.library import Library, Training, utterances_of
from sepkit.dictionaries.source_model import SourceModel
from sepkit.dsp.events import Events
from sepkit.dsp.lockstep import in_lockstep, shared
from sepkit.dsp.pulse_table import PulseTable
from sepkit.dsp.recording import Example, Recording
from sepkit.dsp.tensors import real_tensor
from sepkit.errors import require, require_seed
from sepkit.methods import Separator
from sepkit.pipeline import request
from sepkit.pipeline.abreast import two_abreast
from sepkit.pipeline.machine import choose_device
from sepkit.pipeline.streaming import Totals, batch_samples, stream
from sepkit.solvers.arguments import without_autocast
lazy from sepkit.io.known import read_examples
lazy from sepkit.io.models import load_model
lazy from sepkit.io.pulse_tables import parse_table, table_bytes

type Audio = np.ndarray | Tensor


@dataclass(frozen=True)
class Result:
    """A separation.

    Attributes:
        stems: By name, as the kind of array that came in. Sources of a mixture are 1-D, unless `images` was set.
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
    request.check_layout(name, rate, len(samples))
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
    events: Any = None,
    dictionaries: Any = None,
    mixing: Any = None,
    n_sources: int | str | None = None,
    images: bool = False,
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
        events: The pulses to remove, in place of those that would be detected: the path of a table or of Audacity
            labels, a result's `events`, or rows. A row is a time in seconds, a time and a kind's name, or a mapping
            with `time_s` and `template`.
        dictionaries: Per source a `SourceModel` or a model file's path, in a list or a dict by name.
        mixing: (n_channels, n_sources) of an instantaneous mixture. When absent, a matrix or a room is estimated.
        n_sources: How many sources there are, or "auto".
        images: Give each source of a mixture as (n_channels, length), so that the stems sum to the input.
            Otherwise it is 1-D: in a room, as the channel in `details["microphones"]`, counted from 1, hears it.
        method: A name, or an instance from `sepkit.methods` with your own settings.
        solver: The sparse coder of the MCA methods.
        denoise: Move steady broadband noise to a stem named "residual".
        device: Where to compute. By default a tensor's own device, and for NumPy, CUDA when present.
        seed: Of the dictionary learners, and of the search for a room's talkers.

    Examples:
        Take a click out of noise, and list its times:

        >>> import numpy as np, sepkit
        >>> click = np.sin(np.arange(80)) * 0.9 ** np.arange(80)
        >>> audio = np.random.default_rng(0).normal(0, 0.01, 16_000)
        >>> for start in range(2000, 16_000, 4000):
        ...     audio[start : start + 80] += click
        >>> result = sepkit.separate(audio, 8000, known={"click": click})
        >>> [round(event.time_s, 2) for event in result.events]
        [0.25, 0.75, 1.25, 1.75]
        >>> round(float(result.stems["background"].std()), 3)
        0.01

        Separate three panned tones from two channels:

        >>> tones = np.sin(np.outer([0.2, 0.5, 0.9], np.arange(8000)))
        >>> mixing = np.array([[1, 0.7, 0], [0, 0.7, 1]])
        >>> stems = sepkit.separate(mixing @ tones, 8000, mixing=mixing).stems
        >>> [round(float(np.corrcoef(stem, tone)[0, 1]), 2) for stem, tone in zip(stems.values(), tones)]
        [1.0, 1.0, 1.0]
    """
    recording = _recording(audio, sample_rate, "audio", _device(device, audio))
    models, examples = _models(dictionaries), _known(known, rate=recording.rate)
    given = request.checked(
        examples=examples,
        known_span=known_span,
        events=None if events is None else _table(events),
        models=models,
        mixing=mixing,
        n_sources=n_sources,
        images=images,
        denoise=denoise,
        solver=solver,
        seed=seed,
    )
    method = request.choose_method(method, many_sources=given.many_sources)() if isinstance(method, str) else method
    request.check_job(method, given)
    fitted = request.fit(method, given, recording)
    pieces, totals = [], Totals()
    for piece in stream(fitted, recording):
        pieces.append(piece.parts.stems)
        totals.add(piece.parts)
    stems = {}
    for name in pieces[0]:
        stem = torch.cat([own[name] for own in pieces], -1)
        stem = stem[0] if np.ndim(audio) == 1 or name in fitted.notes.sources else stem
        stems[name] = _like(stem, audio)
    return Result(stems, totals.events, fitted.notes.details, fitted.notes.warnings + totals.warnings)


@torch.no_grad()
@without_autocast
def separate_many(audios: Iterable[Audio], sample_rate: int, **options: Any) -> list[Result]:
    """`separate` for each of several recordings, of any lengths, with the same options.

    The recordings share their tensor operations, a few minutes of audio at a time on a CPU and about an hour on a GPU.
    Each result is the one that its recording gets alone, but for rounding.

    Examples:
        >>> import numpy as np, sepkit
        >>> click = np.sin(np.arange(80)) * 0.9 ** np.arange(80)
        >>> clips = [np.tile(np.pad(click, 1000), count) for count in (3, 5)]
        >>> [len(result.events) for result in sepkit.separate_many(clips, 8000, known=click)]
        [3, 5]
    """
    batches, filled, on_cpu = list[list[Audio]](), math.inf, True
    for audio in audios:
        device = _device(options.get("device"), audio)
        share, on_cpu = math.prod(np.shape(audio)) / batch_samples(device), on_cpu and device.type == "cpu"
        if (filled := filled + share) > 1:
            batches.append([])
            filled = share
        batches[-1].append(audio)
    work = partial(in_lockstep, partial(separate, sample_rate=sample_rate, **options))
    abreast = on_cpu and len(batches) > 1 and torch.get_num_threads() > 1
    return [result for results in (two_abreast if abreast else map)(work, batches) for result in results]


def _like(stem: Tensor, audio: Audio) -> Audio:
    if isinstance(audio, Tensor):
        return stem.to(audio.device, audio.dtype if audio.is_floating_point() else stem.dtype)
    return stem.cpu().numpy().astype(np.result_type(np.asarray(audio).dtype, np.float32), copy=False)


def _with_rate(example: Any) -> bool:
    return isinstance(example, tuple) and len(example) == 2 and np.ndim(example[1]) == 0 < np.ndim(example[0])


@shared
def _known(known: Any, *, rate: int) -> tuple[Example, ...]:
    named = _named([known] if _with_rate(known) else known, "known")
    return tuple(x for name, own in named.items() for x in _examples(name, own, rate))


@shared
def _models(dictionaries: Any) -> dict[str, SourceModel]:
    return {name: _model(model) for name, model in _named(dictionaries, "source").items()}


def _examples(name: str, example: Any, rate: int) -> list[Example]:
    if isinstance(example, str | os.PathLike):
        return read_examples(Path(example), name)
    samples, rate = example if _with_rate(example) else (example, rate)
    heard = _recording(samples, rate, origin := f"the example {name}")
    require(heard.n_channels <= heard.length, f"{origin} has more channels than samples (is time last?)")
    return [Example.of(name, heard, origin)]


def _table(events: Any) -> PulseTable:
    if isinstance(events, str | os.PathLike):
        return parse_table(table_bytes(Path(events).expanduser()), os.fspath(events))
    return PulseTable.given(events)


def _model(model: SourceModel | str | os.PathLike[str]) -> SourceModel:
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
    """Learn one source's dictionaries from one or several arrays of it. `settings` are those of `Training`.

    Examples:
        >>> import numpy as np, sepkit
        >>> siren = np.sin(np.cumsum(0.5 + 0.2 * np.sin(np.arange(16_000) / 900)))
        >>> model = sepkit.train(siren, 8000, frame_s=0.004, n_atoms=12, n_exemplars=20, steps=3)
        >>> tuple(model.atoms.shape)
        (12, 32)
    """
    clips = [audio] if isinstance(audio, np.ndarray | Tensor) else list(audio)
    recordings = [_recording(clip, sample_rate, "audio", _device(device, clip)) for clip in clips]
    library = Library.of(*utterances_of(recordings), Training(**settings), require_seed(seed))
    state = library.first_state()
    for _ in library.learn(state, request.choose_solver(solver, learning=True)):
        pass
    return library.model(library.reduce(state.atoms))
