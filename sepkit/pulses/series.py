"""Series over frames, with a row for each recording; and the host's lists of frames, which say where to look."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sepkit.dsp.lockstep import batched
from sepkit.dsp.ragged import Signals, stacked
from sepkit.dsp.tensors import chunk_rows, indices
from sepkit.pulses.fits import Fits

type Joined[Value] = Callable[..., list[Value]]


def at_once(size: int, like: Tensor) -> int:
    """How many recordings to work on together, if each needs so many numbers."""
    return max(1, 4 * chunk_rows(1, like) // max(1, size))


def in_pieces[Value](size: Callable[..., int]) -> Callable[[Joined[Value]], Joined[Value]]:
    """Bound the memory of a `batched` function, whose first argument has a device, given what one entry needs."""

    def decorate(function: Joined[Value]) -> Joined[Value]:
        @wraps(function)
        def bounded(*lists: list[Any], **options: Any) -> list[Value]:
            step = at_once(max(map(size, *lists, strict=True)), lists[0][0])
            starts = range(0, len(lists[0]), step)
            return [x for k in starts for x in function(*(values[k : k + step] for values in lists), **options)]

        return bounded

    return decorate


def distinct(signals: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """`stacked`, with each object once; and every signal's row in that."""
    own = {id(x): x for x in signals}
    rows = {key: row for row, key in enumerate(own)}
    return stacked(list(own.values())), torch.tensor([rows[id(x)] for x in signals], device=signals[0].device)


def to_device(lists: Sequence[np.ndarray], like: Tensor, fill: float, least: int = 1) -> Tensor:
    """(n, longest) from the host's lists, with the type of `fill`."""
    rows = np.full((len(lists), max(least, *map(len, lists))), fill)
    for row, values in zip(rows, lists, strict=True):
        row[: len(values)] = values
    return torch.as_tensor(rows, device=like.device)


def to_host(values: Tensor, counts: Sequence[int]) -> list[np.ndarray]:
    """Each recording's part of (..., n) values that lie end to end."""
    return np.split(values.cpu().numpy(), np.cumsum(counts)[:-1], -1)


@batched(lambda pulses: pulses.time.device)
def columns(pulses: list[Fits], *, names: tuple[str, ...]) -> list[np.ndarray]:
    """(n_names, n) fields of the pulses, on the host."""
    fields = [torch.cat([getattr(x, name) for x in pulses]).double() for name in names]
    return to_host(torch.stack(fields), [len(x) for x in pulses])


def middle(values: np.ndarray) -> Any:
    """The lower median, as torch takes it."""
    return np.sort(values)[(len(values) - 1) // 2]


def near(count: int, frames: np.ndarray, radius: int) -> np.ndarray:
    """Which of `count` frames lie within `radius` of any of these."""
    mask = np.zeros(count, bool)
    mask[(frames[:, None] + np.arange(-radius, radius + 1)).clip(0, count - 1)] = True
    return mask


def inside(series: Signals) -> Tensor:
    """(n, longest) which frames are no padding."""
    return indices(series.samples.shape[-1], series.ends) < series.ends[:, None]


def widest(values: Tensor, radii: Sequence[int]) -> Tensor:
    """The greatest of (n, length) values within each row's own radius. Each pass trebles the reach."""
    frames, reach = indices(values.shape[-1], values), np.zeros(len(radii), int)
    while (step := np.minimum(2 * reach + 1, radii - reach).clip(min=0)).any():
        shifts = torch.as_tensor(np.stack([-step, step])[..., None], device=values.device)
        left, right = values.expand(2, -1, -1).gather(2, (frames + shifts).clamp_(0, len(frames) - 1))
        values, reach = values.maximum(left).maximum(right), reach + step
    return values


def advanced(series: Signals, frames: Sequence[int]) -> Tensor:
    """Each of the series, so many frames earlier."""
    starts = torch.tensor(frames, device=series.samples.device)
    return series.like(series.cut(indices(len(series), starts), starts, series.samples.shape[-1])).samples


def sort_(values: Tensor) -> Tensor:
    """Sort contiguous (n, 2ᵏ, m) values along their middle axis, with a network of comparisons (Batcher 1968).

    For many short columns that is several times as fast as `sort`, which takes them one by one.
    """
    for stage in range(values.shape[1].bit_length() - 1):
        blocks = values.view(-1, 2 << stage, values.shape[2])
        for step in (1 << k for k in range(stage, -1, -1)):
            compared = blocks if step == 1 << stage else blocks[:, step:-step]
            first, second = compared.unflatten(1, (-1, 2, step)).unbind(2)
            lower = first.minimum(second)
            second.clamp_(min=first)
            first.copy_(lower)
    return values
