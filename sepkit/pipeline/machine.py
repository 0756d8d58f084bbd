"""What this process may really use: the cards that its torch can run on, and its container's cores and memory."""

import ctypes
import math
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path

import torch
from threadpoolctl import ThreadpoolController
lazy import psutil

from sepkit.errors import require

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8
MALLOC_SETTINGS = {M_TRIM_THRESHOLD: 2**28, M_MMAP_THRESHOLD: 2**25, M_ARENA_MAX: 1}
"""All threads reuse one heap's freed blocks. By default glibc returns large temporaries to the kernel, and the page
faults can cost more than the arithmetic."""


def usable_gpus() -> list[int]:
    """torch reports a card as available even if it holds no kernels for it."""
    if not torch.cuda.is_available():
        return []
    built = [match.groups() for name in torch.cuda.get_arch_list() if (match := re.match(r"(sm|compute)_(\d+)", name))]

    def runs(major: int, minor: int) -> bool:
        # Machine code serves its own generation; intermediate code serves all later ones too.
        return any(int(x) <= 10 * major + minor and (form == "compute" or int(x) // 10 == major) for form, x in built)

    return [k for k in range(torch.cuda.device_count()) if not built or runs(*torch.cuda.get_device_capability(k))]


def choose_device(name: str | torch.device) -> torch.device:
    """`auto` (CUDA when there is a usable card), `cpu`, `cuda` or `cuda:N`."""
    name = str(name).lower()
    kind, _, index = name.partition(":")
    known = name in ("auto", "cpu", "cuda") or (kind == "cuda" and index.isdecimal())
    require(known, f"device is {name}, but must be auto, cpu, cuda or cuda:N")
    if name == "cpu" or (not (gpus := usable_gpus()) and name == "auto"):
        return torch.device("cpu")
    seen = f"PyTorch sees {torch.cuda.device_count()} CUDA devices, and was built for {len(gpus)} of them"
    require(int(index) in gpus if index else gpus, f"device {name} is not available: {seen}")
    return torch.device(name if index else "cuda" if 0 in gpus else f"cuda:{gpus[0]}")


def gpu_memory(device: torch.device) -> int:
    """A card's bytes, used or not."""
    return int(torch.cuda.get_device_properties(device).total_memory)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders, in either version of cgroups, of this process's group and of those around it."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []:
        _, controllers, place = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(place.lstrip("/"))
            yield from (CGROUPS / (controllers and controller) / folder for folder in (own, *own.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    return [int(word) for name in names for word in (folder / name).read_text().split()]


def cores() -> int:
    """torch's threads, but no more than the CPU quota pays for."""
    counts = [torch.get_num_threads()]
    for folder in _cgroups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # the other version, or no limit
                quota, period = _numbers(folder, *names)
                counts += [math.ceil(quota / period)] if quota > 0 else []
    return min(counts)


def free_memory() -> int:
    """Bytes that can be taken without swapping or being killed. Cached files count as free."""
    free = [psutil.virtual_memory().available]
    for folder in _cgroups("memory"):
        for name, key in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
            with suppress(OSError, ValueError, KeyError):
                used = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())[key]
                free.append(max(0, _numbers(folder, name)[0] - int(used)))
    return int(min(free))


def tune_process(threads: int) -> None:
    """For a process that sepkit has to itself: a command's, or a worker's."""
    if threads != torch.get_num_threads():
        torch.set_num_threads(threads)
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in MALLOC_SETTINGS.items():
            ctypes.CDLL(None).mallopt(parameter, value)


@cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


@contextmanager
def one_thread() -> Iterator[None]:
    """For light work while other threads fill the cores. A team's threads would spin as they wait for each other."""
    with _openmp().limit(limits=1) if torch.get_num_threads() > 1 else nullcontext():
        yield
