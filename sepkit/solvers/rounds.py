"""Run an iteration on many frames, and retire each frame when it meets its own stopping rule."""

from collections.abc import Callable

import torch
from torch import Tensor

from sepkit.dsp.tensors import chunk_rows
from sepkit.solvers.result import SparseCode

type State = dict[str, Tensor]
"""Per-frame tensors, each (n_groups, n_frames, ...). `age` counts a frame's steps, this round's included."""

type Advance = Callable[[State, int], tuple[Tensor, Tensor]]
"""Take a number of steps, updating the state; return each frame's answer and whether it is final."""

LEAST_POOL = 256
"""Frames. With fewer, a product spends its time on reading the atoms."""


def take(values: Tensor, rows: Tensor) -> Tensor:
    """Pick frames by their (n_groups, n) positions in the flattened first two axes."""
    return values.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, tuple(rows.shape))


def front(wanted: Tensor, *, padded: bool = False) -> Tensor:
    """Positions for `take` that hold every wanted frame, filled up with others to a common count.

    `padded` rounds the count up, so that backends which prepare a kernel per shape see few shapes.
    """
    n_groups, n_frames = wanted.shape
    count = int(wanted.sum(-1).max()) if wanted.numel() else 0
    grain = max(1, 2 ** (count.bit_length() - 3)) if padded else 1
    order = (~wanted).argsort(dim=-1, stable=True)[:, : -(-count // grain) * grain]
    return order + n_frames * torch.arange(n_groups, device=wanted.device)[:, None]


def run_rounds(
    start: Callable[[Tensor], State],
    advance: Advance,
    answers: Tensor,
    pending: Tensor,
    *,
    max_iter: int,
    stride: int,
    capacity: int | None = None,
) -> SparseCode:
    """Fill in the pending rows of `answers`.

    Frames pass through a pool of fixed size, which bounds the memory and is refilled as frames retire.
    Each is examined after the same numbers of steps and keeps the first answer that passes, so its result
    does not depend on the frames around it. The host waits for the device only between rounds.

    Args:
        start: Builds the state of the frames at the given positions.
        advance: The iteration.
        answers: (n_groups, n_frames, width), final already where `pending` is false.
        pending: (n_groups, n_frames) frames to work on.
        max_iter: Most steps for a frame.
        stride: Most steps in a round.
        capacity: Frames in the pool; by default, what suits the device.
    """
    stride = min(stride, max_iter)
    capacity = max(1, (capacity or max(LEAST_POOL, chunk_rows(answers.shape[-1], answers))) // max(len(answers), 1))
    converged, iterations = ~pending, torch.zeros_like(pending, dtype=torch.long)
    queue, state, size = front(pending), dict[str, Tensor](), 0
    with torch.inference_mode():  # which takes a third off the cost of calling an operation
        while size or queue.numel():
            room = capacity - size
            rows, queue = queue[:, :room], queue[:, room:]
            if rows.numel():
                fresh = start(rows) | {"row": rows, "live": take(pending, rows), "age": torch.zeros_like(rows)}
                state = {name: torch.cat([state[name], x], 1) for name, x in fresh.items()} if size else fresh
            state["age"] += stride
            answer, finished = advance(state, stride)
            leaving = state["live"] & (finished | (state["age"] + stride > max_iter))
            slots = leaving.flatten().nonzero()[:, 0]
            rows = state["row"].flatten()[slots]
            for target, values in ((answers, answer), (converged, finished), (iterations, state["age"])):
                target.flatten(0, 1).index_copy_(0, rows, values.flatten(0, 1).index_select(0, slots))
            state["live"] = state["live"] & ~leaving
            staying = front(state["live"], padded=not queue.numel())
            size = staying.shape[1]
            if size < leaving.shape[1]:
                state = {name: take(x, staying) for name, x in state.items()}
    return SparseCode(answers, converged, iterations)
