"""Many files, on many cores, GPUs or machines. Every route runs `separate_group` on the same groups."""

import logging
import re
from collections.abc import Iterator
from concurrent.futures import CancelledError, Executor, Future
from contextlib import ExitStack
from queue import SimpleQueue

import torch

from sepkit.batch import workers
from sepkit.batch.job import Item, Job, Outcome, separate_file
from sepkit.errors import InputError
from sepkit.io.files import about
from sepkit.io.results import claimed
from sepkit.pipeline import machine

log = logging.getLogger(__name__)

MOST_IN_GROUP = 8
SHORT_FILE = 2**21
"""Bytes; files up to this size are separated in groups."""
MEMORY_PER_WORKER = 2**31
MOST_SHRINK = 16
SHRINK_AFTER_KILL = 4
OUT_OF_MEMORY = re.compile(
    r"can(no|')t allocate memory|not enough memory|out of memory|bad.alloc|paging file is too small"
    r"|CU\w+_ALLOC_FAILED|CUBLAS_STATUS_NOT_INITIALIZED|CU(FFT|SOLVER_STATUS)_INTERNAL_ERROR",
    re.IGNORECASE,
)
"""How the allocators and the libraries under torch say it."""


def _out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(OUT_OF_MEMORY.search(str(error)))


def _failed(item: Item, error: BaseException) -> Outcome:
    if not isinstance(error, InputError):
        log.debug("%s failed", item.path, exc_info=error)
    cause = (
        str(error)
        if isinstance(error, InputError)
        else f"{item.path}: failed unexpectedly ({type(error).__name__}: {error})"
    )
    return Outcome(item, "failed", message=cause)


def _alone(job: Job, item: Item, device: torch.device, shrink: int) -> Outcome:
    """Separate one file, with ever shorter blocks for as long as memory runs out."""
    while True:
        try:
            with ExitStack() as stack:
                with about(item.folder):
                    stack.enter_context(claimed(item.folder))
                stack.enter_context(about(item.path))
                return separate_file(job, item, device, shrink)
        except Exception as error:
            if not _out_of_memory(error) or shrink >= MOST_SHRINK:
                return _failed(item, error)
        shrink *= 2
        torch.cuda.empty_cache()  # cuBLAS and cuFFT cannot draw on what torch has cached


def separate_group(job: Job, items: list[Item], device_name: str, shrink: int = 1) -> list[Outcome]:
    device = workers.own_device(device_name)
    return [_alone(job, item, device, shrink) for item in items]


def groups_of(items: list[Item], n_workers: int) -> list[list[Item]]:
    """Long files alone, and first; short ones in groups, since each group takes the job's models to its worker."""
    sizes = {item: item.path.stat().st_size if item.path.exists() else 0 for item in items}
    short = [item for item in items if sizes[item] <= SHORT_FILE]
    size = max(1, min(MOST_IN_GROUP, len(short) // n_workers // 2))
    long = sorted((item for item in items if sizes[item] > SHORT_FILE), key=lambda item: -sizes[item])
    return [[item] for item in long] + [short[first : first + size] for first in range(0, len(short), size)]


def count_workers(items: list[Item], n_gpus: int, per_gpu: int = 2) -> int:
    """How many processes to use. Starting one is worth it for a few files or long ones."""
    most = per_gpu * n_gpus or machine.cores()
    work = sum(1 + item.path.stat().st_size // (4 * SHORT_FILE) for item in items if item.path.exists())
    return max(1, min(most, len(items), max(n_gpus, work // 6), machine.free_memory() // MEMORY_PER_WORKER))


def run_batch(
    job: Job, items: list[Item], device_name: str, *, cluster: str | None = None, n_workers: int | None = None
) -> Iterator[Outcome]:
    """Yield an outcome for every item, as each finishes."""
    device = machine.choose_device("cpu" if cluster not in (None, "local") else device_name)
    n_gpus = 0 if device.type == "cpu" else 1 if ":" in device_name else len(machine.usable_gpus())
    usual = machine.cores() if cluster and cluster != "local" else count_workers(items, n_gpus, 1 if cluster else 2)
    n_workers = min(n_workers or usual, len(items))
    if n_workers == 1 and not cluster:
        for item in items:
            yield from separate_group(job, [item], device_name)
        return
    threads = max(1, machine.cores() // n_workers)
    with workers.cluster(cluster, n_workers) if cluster else workers.processes(n_workers, threads) as pool:
        yield from _gathered(pool, job, groups_of(items, n_workers), device_name)


def _gathered(pool: Executor, job: Job, groups: list[list[Item]], device_name: str) -> Iterator[Outcome]:
    """The files of a killed worker are tried once more, each alone and in shorter blocks."""
    running, finished = dict[Future[list[Outcome]], tuple[list[Item], int]](), SimpleQueue[Future[list[Outcome]]]()

    def submit(group: list[Item], shrink: int) -> None:
        try:
            future = pool.submit(separate_group, job, group, device_name, shrink)
        except Exception:  # Dask has several errors for a scheduler that has gone
            (future := Future()).cancel()
        running[future] = group, shrink
        future.add_done_callback(finished.put)

    for group in groups:
        submit(group, 1)
    while running:
        group, shrink = running.pop(future := finished.get())
        error = CancelledError() if future.cancelled() else future.exception()
        if error is None:
            yield from future.result()
        elif workers.killed(error) and shrink == 1:
            for item in group:
                submit([item], SHRINK_AFTER_KILL)
        elif workers.killed(error) or isinstance(error, CancelledError):
            cause = "its worker was killed twice" if workers.killed(error) else "the cluster's scheduler stopped"
            yield from (Outcome(item, "failed", message=f"{item.path}: {cause}") for item in group)
        else:
            yield from (_failed(item, error) for item in group)
