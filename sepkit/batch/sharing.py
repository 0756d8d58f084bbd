"""How many workers a batch gets, and which files go to one together. Only the files' sizes are looked at."""

from contextlib import suppress

import torch

from sepkit.batch.job import Item
from sepkit.methods import Pulse, Separator
from sepkit.pipeline import machine
from sepkit.pipeline.streaming import batch_samples

PLAIN_SUFFIXES = {".wav", ".wave", ".bwf", ".rf64", ".w64", ".aif", ".aiff", ".au", ".caf"}
FEWEST_IN_LOCKSTEP = 4
"""A file is short if a batch has room for this many like it."""
MOST_IN_LOCKSTEP = 200
"""Each keeps its lock file open, and some systems allow a process only 256 files."""
MOST_IN_TURN, SHORT_IN_TURN = 8, 2**19
"""Without lockstep, files of up to so many samples still go in groups, since each takes the models to its worker."""
MEMORY_PER_WORKER = 2**31
GPU_MEMORY_PER_WORKER = 2**32
GPU_BYTES_PER_SAMPLE = 512
"""Of a worker's part of a card, for each sample in lockstep. It leaves room for the allocator's waste."""
SAMPLES_PER_GPU_WORKER = 2**22
"""Writing their results takes the host about as long as starting a worker on a card."""


def likely_samples(item: Item) -> int:
    """On the low side but for video: as floats, or at a byte each. A worker divides a group that turns out larger."""
    with suppress(OSError):
        return item.path.stat().st_size // (4 if item.path.suffix.lower() in PLAIN_SUFFIXES else 1)
    return 0


def group_samples(method: Separator, device: torch.device, per_gpu: int = 1) -> int:
    """The most samples in lockstep, for one of so many workers on a card of this machine.

    It is 0 for the other methods, whose solvers take one recording at a time and set their thread's state.
    """
    if not isinstance(method, Pulse):
        return 0
    if device.type != "cuda":
        return batch_samples(device)
    return min(batch_samples(device), machine.gpu_memory(device) // per_gpu // GPU_BYTES_PER_SAMPLE)


def count_workers(method: Separator, items: list[Item], device: torch.device, n_gpus: int, *, cheap: bool) -> int:
    """A worker that is not `cheap` to start is worth it for a few files or long ones.

    With `pulse`, a card waits for the host's decoding, pictures and writing, so it gets many workers, each with
    enough files for a large batch. The other methods keep a card busy with two.
    """
    if len(items) < 2:
        return 1
    sizes = list(map(likely_samples, items))
    most, wanted = machine.cores(), sum(1 + size // 2**21 for size in sizes) // 6
    if n_gpus and group_samples(method, device):
        # A long file fills a batch with its own blocks.
        each = max(GPU_MEMORY_PER_WORKER, GPU_BYTES_PER_SAMPLE * min(max(sizes), batch_samples(device)))
        most = min(most, n_gpus * (machine.gpu_memory(device) // each))
        wanted = sum(sizes) // SAMPLES_PER_GPU_WORKER
    elif n_gpus:
        most = 2 * n_gpus
    elif cheap:
        wanted = len(items)
    return max(1, min(max(n_gpus, min(most, wanted)), len(items), machine.free_memory() // MEMORY_PER_WORKER))


def groups_of(items: list[Item], n_workers: int, most_samples: int) -> list[list[Item]]:
    """Long files alone, and first. Short ones go with those of like size, in as few even rounds as fit."""
    sizes = {item: likely_samples(item) for item in items}
    longest = most_samples // FEWEST_IN_LOCKSTEP or SHORT_IN_TURN
    ordered = sorted(items, key=lambda item: -sizes[item])
    groups, short = [[x] for x in ordered if sizes[x] > longest], [x for x in ordered if sizes[x] <= longest]
    # What each file takes of a group, by its samples or by their number.
    shares = [max(sizes[x] / most_samples, 1 / MOST_IN_LOCKSTEP) if most_samples else 1 / MOST_IN_TURN for x in short]
    count = n_workers
    while any(sum(shares[k] for k in run) > 1 + 1e-9 for run in _even_runs(shares, count)):
        count += n_workers * max(1, int(sum(shares) - count) // n_workers, count // n_workers // 16)
    return groups + [[short[k] for k in run] for run in _even_runs(shares, count)]


def _even_runs(shares: list[float], count: int) -> list[list[int]]:
    """The shares' numbers, in up to `count` runs of about equal sums."""
    runs, before, total = dict[int, list[int]](), 0.0, sum(shares)
    for k, share in enumerate(shares):
        runs.setdefault(int((before + share / 2) / total * count), []).append(k)
        before += share
    return list(runs.values())
