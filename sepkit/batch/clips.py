"""Short files, held in memory and separated in lockstep.

They go to the device in one transfer and come back in one, so their pictures and files cost it no launch or wait.
"""

import logging
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from sepkit.batch.job import Outcome, Task
from sepkit.batch.writing import Timing, write_result
from sepkit.dsp.lockstep import in_lockstep
from sepkit.dsp.recording import Recording
from sepkit.io.audio.files import AudioFile
from sepkit.methods.protocol import Fitted, Notes
from sepkit.pipeline.streaming import Piece, stream

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Clip:
    """A file whose samples are on the host, and how long it took to read."""

    task: Task
    file: AudioFile
    read_s: float

    @property
    def samples(self) -> int:
        return self.file.recording.length * self.file.recording.n_channels


class _Separation(NamedTuple):
    notes: Notes
    pieces: list[Piece]

    def mapped(self, change: Callable[[Tensor], Tensor]) -> _Separation:
        """With every tensor changed."""

        def each(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            return {name: change(x) for name, x in tensors.items()}

        pieces = []
        for piece in self.pieces:
            parts, stages = piece.parts, {stage: each(own) for stage, own in piece.parts.stages.items()}
            parts = replace(parts, stems=each(parts.stems), misfit=change(parts.misfit), stages=stages)
            pieces.append(replace(piece, audio=change(piece.audio), parts=parts))
        templates = {stage: [(name, change(x)) for name, x in own] for stage, own in self.notes.templates.items()}
        return _Separation(replace(self.notes, atoms=each(self.notes.atoms), templates=templates), pieces)


@contextmanager
def or_alone() -> Iterator[None]:
    """Pass over an error. Its files will be tried again alone, where it is reported if it comes again."""
    try:
        yield
    except Exception:
        # As text, since a record that held the traceback would hold its tensors.
        log.debug("In a group: %s", traceback.format_exc())


def _moved(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    away = {id(x): x for x in tensors if x.device != device}
    if away:
        flat = torch.cat([x.flatten() for x in away.values()]).to(device).split([x.numel() for x in away.values()])
        away = {key: own.view(x.shape) for (key, x), own in zip(away.items(), flat, strict=True)}
    return [away.get(id(x), x) for x in tensors]


def _on_host(separations: dict[int, _Separation]) -> dict[int, _Separation]:
    tensors = dict[int, Tensor]()
    for separation in separations.values():
        separation.mapped(lambda x: tensors.setdefault(id(x), x))
    host = dict(zip(tensors, _moved(list(tensors.values()), torch.device("cpu")), strict=True))
    return {k: separation.mapped(lambda x: host[id(x)]) for k, separation in separations.items()}


def _survivors[Value](function: Callable[[int], Value], numbers: list[int]) -> dict[int, Value]:
    """`in_lockstep`, without those that fail."""

    def attempt(number: int) -> Value | None:
        with or_alone():
            return function(number)
        return None

    return {k: x for k, x in zip(numbers, in_lockstep(attempt, numbers), strict=True) if x is not None}


@torch.inference_mode()
def separated(clips: list[Clip], device: torch.device) -> dict[int, Callable[[], Outcome]]:
    """By the number of each clip that did not fail, a function that writes its result."""
    began, hosts = time.perf_counter(), [clip.file.recording for clip in clips]
    audios = _moved([x.read(0, x.length) for x in hosts], device)
    wholes = [Recording.of(audio, host.rate) for audio, host in zip(audios, hosts, strict=True)]
    fits: dict[int, Fitted] = _survivors(lambda k: clips[k].task.fit(wholes[k]), list(range(len(clips))))
    fit_s = time.perf_counter() - began

    def applied(k: int) -> _Separation:
        return _Separation(fits[k].notes, [*stream(fits[k], wholes[k].part(*clips[k].task.span(wholes[k])))])

    separations = _on_host(_survivors(applied, list(fits)))
    total_s, samples = time.perf_counter() - began, sum(clip.samples for clip in clips)

    @torch.inference_mode()
    def write(k: int) -> Outcome:
        clip, share = clips[k], clips[k].samples / samples
        timing = Timing(time.perf_counter() - clip.read_s - share * total_s, clip.read_s + share * fit_s, len(clips))
        return write_result(clip.task, clip.file, *separations.pop(k), device, timing)

    return {k: partial(write, k) for k in separations}
