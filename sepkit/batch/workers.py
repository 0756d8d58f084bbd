"""Where a batch's groups run: processes that can die one at a time, or a Dask cluster; and which GPU each takes."""

import hashlib
import itertools
import logging
import multiprocessing
import os
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from sepkit.errors import InputError
from sepkit.pipeline.machine import choose_device, tune_process, usable_gpus

_claims: dict[int, FileLock] = {}
"""This process's GPU, and the lock that says so until it ends."""
_claiming = threading.Lock()


def own_device(name: str) -> torch.device:
    """The named device. Of several GPUs, each process on a machine takes the first that has the fewest others."""
    device = choose_device(name)
    if device.type != "cuda" or ":" in name or len(gpus := usable_gpus()) < 2:
        return device
    owner = hashlib.sha256(repr([Path.home(), os.environ.get("CUDA_VISIBLE_DEVICES")]).encode()).hexdigest()[:16]
    seats = enumerate(itertools.cycle(gpus))
    with _claiming:
        while not _claims:
            seat, gpu = next(seats)
            lock = FileLock(Path(tempfile.gettempdir(), f"sepkit-{owner}-{seat}.lock"), thread_local=False)
            with suppress(Timeout):
                lock.acquire(blocking=False)
                _claims[gpu] = lock
    return torch.device("cuda", next(iter(_claims)))


def killed(error: BaseException) -> bool:
    """Whether a call failed because its process died, most often for want of memory."""
    return isinstance(error, BrokenProcessPool) or type(error).__name__ == "KilledWorker"


def _start_worker(threads: int) -> None:
    tune_process(threads)
    signal.signal(signal.SIGINT, signal.SIG_DFL)

    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


class _Processes(ThreadPoolExecutor):
    """Each thread minds a process of its own, since one dead process breaks a shared pool and all calls in it."""

    def __init__(self, workers: int, threads: int) -> None:
        super().__init__(workers)
        self.threads, self.pools = threads, dict[int, ProcessPoolExecutor]()

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        def minded() -> Any:
            if (minder := threading.get_ident()) not in self.pools:
                context = multiprocessing.get_context("spawn")
                self.pools[minder] = ProcessPoolExecutor(1, context, _start_worker, (self.threads,))
            try:
                return self.pools[minder].submit(function, *args, **kwargs).result()
            except BrokenProcessPool:
                self.pools.pop(minder).shutdown()
                raise

        return super().submit(minded)


@contextmanager
def processes(workers: int, threads: int) -> Iterator[Executor]:
    pool, others = _Processes(workers, threads), set(multiprocessing.active_children())
    try:
        yield pool
    except BaseException:
        pool.shutdown(wait=False, cancel_futures=True)
        for child in set(multiprocessing.active_children()) - others:
            child.kill()
        raise
    finally:
        pool.shutdown()
        # Each takes a while to unload torch, so they end together.
        with ThreadPoolExecutor(workers) as closers:
            list(closers.map(ProcessPoolExecutor.shutdown, pool.pools.values()))


@contextmanager
def cluster(address: str, workers: int) -> Iterator[Executor]:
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
    logging.getLogger("distributed.client").setLevel(logging.CRITICAL)  # it logs a lost scheduler as a traceback
    with client:
        yield client.get_executor(pure=False)
