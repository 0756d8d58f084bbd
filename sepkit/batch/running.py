"""Many files, on many cores, GPUs or machines. Every route runs `separate_files` on the same groups."""

from collections.abc import Generator, Iterator
from concurrent.futures import CancelledError, Executor, Future
from queue import SimpleQueue

import torch

from sepkit.batch import processes, workers
from sepkit.batch.job import Item, Job, Outcome
from sepkit.batch.separating import failed, separate_files
from sepkit.batch.sharing import count_workers, group_samples, groups_of
from sepkit.pipeline import machine

SHRINK_AFTER_KILL = 4
REMOTE_GPU = 8
"""By this many times a group for a cluster's GPU is larger than one for a CPU."""


def separate_group(job: Job, items: list[Item], device_name: str, per_gpu: int, shrink: int) -> list[Outcome]:
    """In a worker, which shares its card, if it has one, among `per_gpu` workers."""
    device = workers.own_device(device_name)
    return list(separate_files(job, items, device, group_samples(job.method, device, per_gpu), shrink))


def run_batch(
    job: Job, items: list[Item], device_name: str, *, cluster: str | None = None, n_workers: int | None = None
) -> Generator[Outcome]:
    """Yield an outcome for every item, as each finishes; or from a worker, as each group does."""
    if cluster not in (None, "local"):
        # What its machines have is not known here, so each worker divides its groups as its own device needs.
        n_workers, per_gpu = min(n_workers or machine.cores(), len(items)), 1
        most = group_samples(job.method, torch.device("cpu")) * (REMOTE_GPU if device_name.startswith("cuda") else 1)
    else:
        device = machine.choose_device(device_name)
        n_gpus = 0 if device.type == "cpu" else 1 if ":" in device_name else len(machine.usable_gpus())
        cheap = processes.can_fork() and not cluster
        n_workers = min(n_workers or count_workers(job.method, items, device, n_gpus, cheap=cheap), len(items))
        per_gpu = -(-n_workers // max(1, n_gpus))
        most = group_samples(job.method, device, per_gpu)
    groups = groups_of(items, n_workers, most)
    if n_workers == 1 and not cluster:
        for group in groups:
            yield from separate_files(job, group, workers.own_device(device_name), most)
        return
    threads = max(1, machine.cores() // n_workers)
    with workers.cluster(cluster, n_workers) if cluster else processes.pool(n_workers, threads) as pool:
        yield from _gathered(pool, job, groups, device_name, per_gpu)


def _gathered(pool: Executor, job: Job, groups: list[list[Item]], device_name: str, per_gpu: int) -> Iterator[Outcome]:
    """The files of a killed worker are tried once more, each alone and in shorter blocks."""
    running, finished = dict[Future[list[Outcome]], tuple[list[Item], int]](), SimpleQueue[Future[list[Outcome]]]()

    def submit(group: list[Item], shrink: int) -> None:
        try:
            future = pool.submit(separate_group, job, group, device_name, per_gpu, shrink)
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
            yield from (failed(item, error) for item in group)
