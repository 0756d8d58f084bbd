"""The ℓ1 linear programme, loosely solved or smoothed, by ADMM with one projection shared by all frames."""

import torch
from torch import Tensor

from sepkit.dsp.tensors import dot
from sepkit.solvers.l1.admm import RELAXATION
from sepkit.solvers.linear_programme.constraint import Constraint
from sepkit.solvers.result import SparseCode
from sepkit.solvers.rounds import State, run_rounds, take

STRIDE = 10
FIRST_STEP, LAST_STEP = 8.0, 0.25
"""Thresholds, over the mean size of the shortest codes. High ones find the large codes and low ones settle the
rest, so falling from one to the other takes fewer steps than any fixed threshold."""
FALL_STEPS = 3.3
"""The fall takes this many steps, times the tolerance to the power of -2/3. A faster one freezes the codes early."""


def project_and_shrink(
    constraint: Constraint, frames: Tensor, weights: Tensor, *, smooth: bool, tol: float, max_iter: int
) -> SparseCode:
    """Alternate soft thresholding with projection onto the constraint, which the answer always meets.

    A frame stops when its codes and their thresholded twin differ by less than `tol`, relatively, in the
    weighted ℓ1 norm. That tracks the objective's error without the worst-case scaling that a proof needs.

    Returns:
        The codes. If `smooth`, which adds ½‖codes‖² to the objective, they are followed along the last axis by
        their slope and the multipliers.
    """

    # Smoothing is solved to far finer tolerances, at a fixed step.
    first, last = (1.0, 1.0) if smooth else (FIRST_STEP, LAST_STEP)
    fall = (last / first) ** min(STRIDE * tol ** (2 / 3) / FALL_STEPS, 1)

    def start(rows: Tensor) -> State:
        own, weight = take(frames, rows), take(weights, rows)
        codes = constraint.least_norm(own)
        step = dot(codes.abs(), weight) / dot(weight, weight)
        step = first * step
        return {"frame": own, "step": step, "least": step * (last / first), "threshold": weight * step, "split": codes}

    def advance(state: State, steps: int) -> tuple[Tensor, Tensor]:
        split, high, low = state["split"], state["threshold"], -state["threshold"]
        dual, target = torch.empty_like(split), torch.empty_like(split)
        for _ in range(steps):
            torch.clamp(split, low, high, out=dual)
            if smooth:
                dual.lerp_(split, state["step"] / (1 + state["step"]))
            torch.sub(split, dual, alpha=2, out=target)
            move = constraint.least_norm(state["frame"] - constraint.synthesize(target)).sub_(dual)
            split.add_(move, alpha=RELAXATION)
        answer = target.add_(dual).add_(move)
        finished = (dot(move.abs_(), high) <= tol * dot(answer.abs(), high))[..., 0]
        if smooth:
            multipliers = constraint.precondition(constraint.synthesize(dual)) / state["step"]
            answer = torch.cat([answer, (split.abs() > high).to(split), multipliers], -1)
        else:
            change = (state["least"] / state["step"]).nan_to_num_(1).clamp_(min=fall)
            split.addcmul_(torch.clamp(split, low, high, out=dual), change - 1)
            state["step"].mul_(change)
            high.mul_(change)
        return answer, finished

    width = 2 * weights.shape[-1] + frames.shape[-1] if smooth else weights.shape[-1]
    return run_rounds(
        start, advance, frames.new_zeros(*frames.shape[:2], width), frames.any(-1), max_iter=max_iter, stride=STRIDE
    )
