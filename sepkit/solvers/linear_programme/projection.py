"""The ℓ1 linear programme, loosely solved or smoothed, by ADMM with one projection shared by all frames."""

import torch
from torch import Tensor

from sepkit.dsp.tensors import dot, ramp
from sepkit.solvers.l1.admm import RELAXATION
from sepkit.solvers.linear_programme.constraint import Constraint
from sepkit.solvers.passes import excess
from sepkit.solvers.result import SparseCode
from sepkit.solvers.rounds import State, run_rounds, take

STRIDE = 10
FIRST_STEP, LAST_STEP = 12.0, 0.03
"""Thresholds, over the mean size of the shortest codes. High ones find the large codes and low ones settle the
rest, so falling from one to the other takes fewer steps than any fixed threshold."""
FALL_STEPS = 2.3
"""The fall takes this many steps, times the tolerance to the power of -2/3. A faster one freezes the codes early."""


def _falls(age: Tensor, steps: int, tol: float) -> Tensor:
    """(steps, n_groups, n_frames, 1) factors by which the threshold changes in the steps that end at `age`.

    Its logarithm falls with the square of the time, since finding the large codes takes longest.
    """
    times = age - steps + ramp(steps + 1, age)[:, None, None]
    fallen = times.mul_(tol ** (2 / 3) / FALL_STEPS).clamp_(max=1).square_()
    return (LAST_STEP / FIRST_STEP) ** fallen.diff(dim=0)[..., None]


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

    def start(rows: Tensor) -> State:
        own, weight = take(frames, rows), take(weights, rows)
        codes = constraint.least_norm(own)
        step = (codes.abs() * weight).mean(-1, keepdim=True) / weight.square().mean(-1, keepdim=True)
        return {"frame": own, "step": step, "threshold": weight * step * (1 if smooth else FIRST_STEP), "split": codes}

    def advance(state: State, steps: int) -> tuple[Tensor, Tensor]:
        split, age = state["split"], state["age"].to(frames)
        # Smoothing is solved to far finer tolerances, at a fixed threshold.
        falls = _falls(age, steps, 0 if smooth else tol)
        high, low = limits = torch.stack([state["threshold"], -state["threshold"]])
        dual, target = torch.empty_like(split), torch.empty_like(split)
        # The dual shrinks with the threshold, which costs no pass of its own.
        for fall, reflected, kept in zip(falls, -1 - falls, falls * (1 - RELAXATION) - 1, strict=True):
            excess(split, low, high, out=dual)
            if smooth:
                dual.lerp_(split, state["step"] / (1 + state["step"]))
            torch.addcmul(split, dual, reflected, out=target)
            move = constraint.least_norm(state["frame"] - constraint.synthesize(target))
            split.addcmul_(dual, kept).add_(move, alpha=RELAXATION)
            limits.mul_(fall)
        state["threshold"], answer = high, target.add_(move)
        finished = (dot(move.addcmul_(dual, fall, value=-1).abs_(), high) <= tol * dot(answer.abs(), high))[..., 0]
        if smooth:
            multipliers = constraint.precondition(constraint.synthesize(dual)) / state["step"]
            answer = torch.cat([answer, (split.abs() > high).to(split), multipliers], -1)
        return answer, finished

    n_atoms = sum(block.shape[1] for block in constraint.blocks)
    width = 2 * n_atoms + frames.shape[-1] if smooth else n_atoms
    return run_rounds(
        start, advance, frames.new_zeros(*frames.shape[:2], width), frames.any(-1), max_iter=max_iter, stride=STRIDE
    )
