"""Separate files in this process: long ones from disk to disk, and short ones in memory and in lockstep."""

import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace

import torch

from sepkit.batch.clips import Clip, or_alone, separated
from sepkit.batch.job import Item, Job, Outcome, Task
from sepkit.batch.sharing import FEWEST_IN_LOCKSTEP
from sepkit.batch.writing import Timing, write_result
from sepkit.dsp.recording import Recording
from sepkit.errors import InputError
from sepkit.io.audio import open_audio
from sepkit.io.files import about
from sepkit.io.results import claimed
from sepkit.pipeline.streaming import stream

log = logging.getLogger(__name__)

MOST_SHRINK = 16
OUT_OF_MEMORY = re.compile(
    r"can(no|')t allocate memory|not enough memory|out of memory|bad.alloc|paging file is too small"
    r"|CU\w+_ALLOC_FAILED|CUBLAS_STATUS_NOT_INITIALIZED|CU(FFT|SOLVER_STATUS)_INTERNAL_ERROR",
    re.IGNORECASE,
)
"""How the allocators and the libraries under torch say it."""


def _out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(OUT_OF_MEMORY.search(str(error)))


def failed(item: Item, error: BaseException) -> Outcome:
    if not isinstance(error, InputError):
        log.debug("%s failed", item.path, exc_info=error)
    cause = (
        str(error)
        if isinstance(error, InputError)
        else f"{item.path}: failed unexpectedly ({type(error).__name__}: {error})"
    )
    return Outcome(item, "failed", message=cause)


def _begin(job: Job, item: Item, device: torch.device, shrink: int, longest: int = 0) -> Outcome | Clip:
    """Separate a file whose folder is `claimed`; or only read it, if it has no more than `longest` samples."""
    began, task = time.perf_counter(), Task.of(job, item)
    if outcome := task.kept():
        return outcome
    with open_audio(item.path, "cpu", job.track) as file, torch.inference_mode():
        host = file.recording
        if host.length * host.n_channels <= longest:
            with suppress(InputError):  # the fault may lie outside the range that is separated
                whole = Recording.of(host.read(0, host.length), host.rate)
                return Clip(task, replace(file, recording=whole), time.perf_counter() - began)
        whole = replace(host, read=lambda start, stop: host.read(start, stop).to(device))
        fitted = task.fit(whole)
        timing = Timing(began, time.perf_counter() - began)
        pieces = stream(fitted, whole.part(*task.span(whole)), shrink)
        return write_result(task, replace(file, recording=whole), fitted.notes, pieces, device, timing)


def separate_file(job: Job, item: Item, device: torch.device, shrink: int = 1) -> Outcome:
    """Separate one file, with blocks that are `shrink` times shorter, and ever more so while memory runs out."""
    while True:
        try:
            with ExitStack() as stack:
                with about(item.folder):
                    stack.enter_context(claimed(item.folder))
                stack.enter_context(about(item.path))
                outcome = _begin(job, item, device, shrink)
                assert isinstance(outcome, Outcome)
                return outcome
        except Exception as error:
            if not _out_of_memory(error) or shrink >= MOST_SHRINK:
                return failed(item, error)
        shrink *= 2
        torch.cuda.empty_cache()  # cuBLAS and cuFFT cannot draw on what torch has cached


def separate_files(
    job: Job, items: list[Item], device: torch.device, most_samples: int, shrink: int = 1
) -> Iterator[Outcome]:
    """Yield each item's outcome. What goes wrong for any reason in company is tried again alone."""
    left = dict.fromkeys(items)
    if most_samples and len(items) > 1:
        for outcome in _in_company(job, items, device, most_samples):
            del left[outcome.item]
            yield outcome
        if left:
            torch.cuda.empty_cache()
    for item in left:
        yield separate_file(job, item, device, shrink)


def _in_company(job: Job, items: list[Item], device: torch.device, most_samples: int) -> Iterator[Outcome]:
    """The outcomes of those that succeed. Every process claims folders in the same order, so none waits in a ring."""
    # Of two items whose folders may be the same, one is left for later.
    places = {os.path.realpath(item.folder).casefold(): item for item in items}
    claims, clips = dict[Item, ExitStack](), list[Clip]()

    def finished(due: list[Clip]) -> Iterator[Outcome]:
        writers = dict[int, Callable[[], Outcome]]()
        with or_alone():
            writers = separated(due, device)
        for k, clip in enumerate(due):
            outcomes = []
            with or_alone(), claims[clip.task.item]:
                outcomes += [writers[k]()] if k in writers else []
            yield from outcomes

    with ExitStack() as all_claims:
        for _, item in sorted(places.items()):
            begun = None
            with or_alone(), ExitStack() as claim:
                claim.enter_context(claimed(item.folder))
                begun = _begin(job, item, device, 1, most_samples // FEWEST_IN_LOCKSTEP)
                if isinstance(begun, Clip):
                    claims[item] = all_claims.enter_context(claim.pop_all())
            if isinstance(begun, Outcome):
                yield begun
            elif begun:
                if begun.samples + sum(clip.samples for clip in clips) > most_samples:
                    yield from finished(clips)
                    clips = []
                clips.append(begun)
        yield from finished(clips)
