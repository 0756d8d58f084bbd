"""Many files, on many cores, GPUs or machines. Every route runs `separate_group` on the same groups."""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from functools import partial

import psutil
import torch

from sepkit.convoy import in_convoy
from sepkit.errors import InputError
from sepkit.io.files import about
from sepkit.io.results import claimed
from sepkit.job import Item, Job, Outcome, separate_file
from sepkit.task import choose_device

log = logging.getLogger(__name__)

MOST_IN_GROUP = {"cpu": 8, "cuda": 64}
SHORT_FILE = 2**21
"""Bytes; files up to this size are separated in groups."""
MEMORY_PER_FILE = 2**28
MEMORY_PER_WORKER = 2**31
MOST_SHRINK = 16
_own_gpu = 0


def _out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def _failed(item: Item, error: BaseException) -> Outcome:
    if not isinstance(error, InputError):
        log.debug("%s failed", item.path, exc_info=error)
    cause = (
        str(error)
        if isinstance(error, InputError)
        else f"{item.path}: failed unexpectedly ({type(error).__name__}: {error})"
    )
    return Outcome(item, "failed", message=cause)


def _attempt(job: Job, item: Item, device: torch.device, shrink: int = 1) -> Outcome:
    with about(item.path):
        return separate_file(job, item, device, shrink)


def _alone(job: Job, item: Item, device: torch.device, shrink: int = 1) -> Outcome:
    """Separate one file, with ever shorter blocks for as long as memory runs out."""
    while True:
        try:
            return _attempt(job, item, device, shrink)
        except Exception as error:
            if not _out_of_memory(error) or shrink >= MOST_SHRINK:
                return _failed(item, error)
        shrink *= 2


def separate_group(job: Job, items: list[Item], device_name: str) -> list[Outcome]:
    """Separate a few files side by side, so that their frames share batches and their I/O overlaps."""
    device = choose_device(device_name)
    device = torch.device("cuda", _own_gpu) if device.type == "cuda" and device.index is None else device
    outcomes, ours = [], []
    with ExitStack() as claims:
        # Claiming in one order keeps two runs from each waiting for the other.
        for item in sorted(items, key=lambda item: item.folder):
            try:
                with about(item.folder):
                    claims.enter_context(claimed(item.folder))
                ours.append(item)
            except InputError as error:
                outcomes.append(_failed(item, error))
        if len(ours) == 1:
            return [*outcomes, _alone(job, ours[0], device)]
        for item, future in zip(ours, in_convoy([partial(_attempt, job, item, device) for item in ours]), strict=True):
            # A shared call's failure, such as running out of memory, may be another file's doing.
            cause = future.exception()
            outcomes.append(
                _failed(item, cause)
                if isinstance(cause, InputError)
                else _alone(job, item, device)
                if cause
                else future.result()
            )
    return outcomes


def groups_of(items: list[Item], device: torch.device, workers: int) -> list[list[Item]]:
    """Long files alone, and first; short ones in groups that fit a worker's share of the free memory."""
    free = (
        torch.cuda.mem_get_info(device.index or 0)[0] // 2
        if device.type == "cuda"
        else psutil.virtual_memory().available // workers
    )
    sizes = {item: item.path.stat().st_size if item.path.exists() else 0 for item in items}
    short = [item for item in items if sizes[item] <= SHORT_FILE]
    size = max(1, min(MOST_IN_GROUP[device.type], free // MEMORY_PER_FILE, len(short) // workers))
    long = sorted((item for item in items if sizes[item] > SHORT_FILE), key=lambda item: -sizes[item])
    return [[item] for item in long] + [short[first : first + size] for first in range(0, len(short), size)]


def _start_worker(threads: int, gpus: "multiprocessing.SimpleQueue[int]") -> None:
    global _own_gpu
    _own_gpu = gpus.get()
    torch.set_num_threads(threads)
    signal.signal(signal.SIGINT, signal.SIG_DFL)

    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


@contextmanager
def _processes(workers: int, n_gpus: int) -> Iterator[Executor]:
    context = multiprocessing.get_context("spawn")
    gpus, others = context.SimpleQueue(), set(multiprocessing.active_children())
    for worker in range(workers):
        gpus.put(worker % n_gpus)
    pool = ProcessPoolExecutor(workers, context, _start_worker, (max(1, torch.get_num_threads() // workers), gpus))
    try:
        yield pool
    except BaseException:
        for child in set(multiprocessing.active_children()) - others:
            child.kill()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def _cluster(address: str, workers: int) -> Iterator[Executor]:
    try:
        from distributed import Client
    except ImportError:
        raise InputError("cluster needs Dask: install sepkit with its cluster extra") from None
    local = {
        "n_workers": workers,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
        "memory_limit": 0,
    }
    try:
        client = Client(**local) if address == "local" else Client(address, timeout=15)
    except (OSError, ValueError) as error:
        raise InputError(f"cluster: no Dask scheduler answers at {address} ({error})") from None
    with client:
        yield client.get_executor(pure=False)


def count_workers(items: list[Item], device: torch.device) -> tuple[int, int]:
    """How many processes to use, and over how many GPUs. Starting one is worth it for a few files or long ones."""
    n_gpus = torch.cuda.device_count() if device.type == "cuda" and device.index is None else 1
    most = 2 * n_gpus if device.type == "cuda" else torch.get_num_threads()
    work = sum(1 + item.path.stat().st_size // (4 * SHORT_FILE) for item in items if item.path.exists())
    return max(
        1, min(most, len(items), max(n_gpus, work // 6), psutil.virtual_memory().available // MEMORY_PER_WORKER)
    ), n_gpus


def run_batch(
    job: Job, items: list[Item], device_name: str, *, cluster: str | None = None, workers: int | None = None
) -> Iterator[Outcome]:
    """Yield an outcome for every item, as each finishes."""
    device = choose_device("cpu" if cluster not in (None, "local") else device_name)
    suggested, n_gpus = count_workers(items, device)
    workers = workers or (torch.get_num_threads() if cluster else suggested)
    groups = groups_of(items, device, workers)
    if workers == 1 and not cluster:
        for group in groups:
            yield from separate_group(job, group, device_name)
        return
    with _cluster(cluster, workers) if cluster else _processes(workers, n_gpus) as pool:
        futures: dict[Future[list[Outcome]], list[Item]] = {
            pool.submit(separate_group, job, group, device_name): group for group in groups
        }
        for future in as_completed(futures):
            error, group = future.exception(), futures.pop(future)
            yield from [_failed(item, error) for item in group] if error else future.result()
