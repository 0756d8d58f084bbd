"""Which GPU a worker takes, and a Dask cluster as a pool of workers."""

import hashlib
import itertools
import logging
import os
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from sepkit.batch.processes import KilledWorker
from sepkit.errors import InputError
from sepkit.pipeline.machine import choose_device, usable_gpus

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
    """Whether a call failed because its process died, most often for want of memory. Dask's error has the same name."""
    return type(error).__name__ == KilledWorker.__name__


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
