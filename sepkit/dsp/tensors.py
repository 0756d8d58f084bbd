"""Small tensor operations that hot loops share, and the only tuning that differs by device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sepkit.errors import InputError, require

_CHUNK_ELEMENTS = {"cpu": 2**19, "cuda": 2**26}


def real_tensor(values: Any, name: str) -> Tensor:
    """A tensor as it is, or numbers or a NumPy array of any byte order and strides as a CPU tensor of their dtype.

    The result shares an array's memory where torch can. Anything but real numbers raises an `InputError`.
    """
    if isinstance(values, Tensor):
        require(not values.is_complex(), f"{name} must be real, not complex")
        return values
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be an array of real numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must be real, not {'complex' if array.dtype.kind == 'c' else array.dtype}")
    native = np.dtype(f"{array.dtype.kind}{min(array.itemsize, 8)}")  # torch has no long double
    usable = array.flags.writeable and array.flags.aligned and all(step >= 0 for step in array.strides)
    return torch.from_numpy(array.astype(native, copy=not usable).view(native))


def chunk_rows(row_size: int, like: Tensor) -> int:
    """How many rows to work on at once: what fits a CPU's cache, or fills a GPU."""
    return max(64, _CHUNK_ELEMENTS.get(like.device.type, 2**22) // max(row_size, 1) // 64 * 64)


def threaded_rows(row_size: int, like: Tensor) -> int:
    """`chunk_rows` for operations that a CPU divides among its threads, each of which has its own cache."""
    return chunk_rows(row_size, like) * (min(8, torch.get_num_threads()) if like.is_cpu else 1)


def dot(left: Tensor, right: Tensor) -> Tensor:
    """Inner products along the last axis, which is kept with length 1."""
    return (left * right).sum(-1, keepdim=True)


def weighted_rows(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """`(table[rows] * weights[..., None]).sum(1)`, in one pass."""
    return functional.embedding_bag(rows, table, mode="sum", per_sample_weights=weights)


def argmax_(values: Tensor) -> Tensor:
    """Where, along the last axis, a value is greatest but for its last few bits, which are overwritten.

    Those bits carry the position through `amax`, which on the CPU is ten times as fast as `argmax`.
    A row that is not finite gets some position within it.
    """
    whole = torch.int32 if values.dtype == torch.float32 else torch.int64
    low = 2 ** (values.shape[-1] - 1).bit_length() - 1
    values.view(whole).bitwise_and_(~low).bitwise_or_(ramp(values.shape[-1], values.view(whole)))
    return values.amax(-1, keepdim=True).view(whole).bitwise_and_(low).long().clamp_(max=values.shape[-1] - 1)


def power(spectrum: Tensor) -> Tensor:
    """Squared magnitude, without the square root that `abs` would take."""
    return torch.addcmul(spectrum.real.square(), spectrum.imag, spectrum.imag)


def tiny(like: Tensor) -> float:
    """A positive floor for divisors whose square and reciprocal are still finite."""
    return float(torch.finfo(like.dtype).tiny ** 0.4)


def unit(rows: Tensor) -> Tensor:
    """Rows scaled to norm 1. A row of zeros stays as it is."""
    return rows / rows.norm(dim=-1, keepdim=True).clamp(min=tiny(rows))


def generator(seed: int) -> torch.Generator:
    """A random stream on the host, so that a seed draws the same numbers for every device."""
    return torch.Generator("cpu").manual_seed(seed)


def shuffled(count: int, stream: torch.Generator, like: Tensor) -> Tensor:
    """A random permutation of `range(count)`, on the device of `like`."""
    return torch.randperm(count, generator=stream, device="cpu").to(like.device)


def gaussian(shape: tuple[int, ...], stream: torch.Generator, like: Tensor) -> Tensor:
    """Standard normal numbers with the device and dtype of `like`."""
    return torch.randn(shape, generator=stream, device="cpu", dtype=torch.float32).to(like)


def add_at(target: Tensor, index: Tensor, values: Tensor) -> Tensor:
    """`target[..., index] += values` for a 1-D index with repeats, summed in the same order on every run."""
    if target.is_cpu:
        return target.scatter_add_(-1, index.expand_as(values), values)
    target.movedim(-1, 0).index_put_((index,), values.movedim(-1, 0), accumulate=True)
    return target


def ramp(count: int, like: Tensor) -> Tensor:
    """0, 1, …, count − 1 with the device and dtype of `like`."""
    return torch.arange(count, device=like.device, dtype=like.dtype)


def indices(count: int, like: Tensor) -> Tensor:
    """0, 1, …, count − 1 as integers on the device of `like`."""
    return torch.arange(count, device=like.device)
