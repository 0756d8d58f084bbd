"""The exact ℓ1 linear programme, by Mehrotra's predictor-corrector interior-point method (1992).

With codes = u − v, the pair of problems is

    min w·(u + v)  subject to (u − v) @ A = x, u, v ≥ 0        max x·y  subject to s = w ∓ y @ Aᵀ ≥ 0

`parts` holds u and v, and `slack` their s, along the second-last axis.
"""

import torch
from torch import Tensor

from sepkit.dsp.tensors import dot
from sepkit.solvers.linear_programme.constraint import Constraint, solve
from sepkit.solvers.result import SparseCode
from sepkit.solvers.rounds import State, run_rounds, take

FIRST_RIDGE = 1e-15
"""As a share of the normal matrix's largest entry."""
CPU_BUDGET = 2**25
"""Bytes; on the CPU, a pool past the size of the last-level cache is only slower."""


def exact(
    constraint: Constraint, frames: Tensor, weights: Tensor, *, tol: float, max_iter: int, memory: int
) -> SparseCode:
    """As `interior_point`, but ending on a `vertex` wherever it points to one."""
    weights = weights / weights.mean(-1, keepdim=True)
    result = interior_point(constraint, frames, weights, tol=tol, max_iter=max_iter, memory=memory)
    chunk = max(1, pool_size(constraint, frames, memory) // max(len(frames), 1))
    for own, weight, answer in zip(*(x.split(chunk, 1) for x in (frames, weights, result.codes)), strict=True):
        if own.numel():
            answer.copy_(torch.cat(vertex(constraint, own, weight, *answer.chunk(2, -1)), -1))
    return result


def interior_point(
    constraint: Constraint, frames: Tensor, weights: Tensor, *, tol: float, max_iter: int, memory: int
) -> SparseCode:
    """Solve for right-hand sides of moderate size.

    Returns:
        Per frame, the codes and their slope against `y @ Aᵀ`, joined along the last axis.
    """

    def start(rows: Tensor) -> State:
        own, weight = take(frames, rows), take(weights, rows)
        codes = constraint.least_norm(own)
        parts = _signed(codes).clamp(min=0) + codes.abs().mean(-1, keepdim=True)[..., None]
        slack = weight[:, :, None].repeat(1, 1, 2, 1)
        ridge = torch.full_like(own[..., :1], FIRST_RIDGE)
        return {"frame": own, "weight": weight, "parts": parts, "slack": slack, "ridge": ridge}

    def advance(state: State, _: int) -> tuple[Tensor, Tensor]:
        _step(constraint, state)
        parts, slack = state["parts"], state["slack"]
        codes, products = _net(parts), (parts * slack).flatten(-2)
        error = products.sum(-1) / dot(codes.abs(), state["weight"])[..., 0]
        misfit = (state["frame"] - constraint.synthesize(codes)).norm(dim=-1) / state["frame"].norm(dim=-1)
        return torch.cat([codes, (parts / slack).sum(-2)], -1), torch.maximum(error, misfit) <= tol

    answers = frames.new_zeros(*frames.shape[:2], 2 * weights.shape[-1])
    capacity = pool_size(constraint, frames, memory)
    return run_rounds(start, advance, answers, frames.any(-1), max_iter=max_iter, stride=1, capacity=capacity)


def pool_size(constraint: Constraint, frames: Tensor, memory: int) -> int:
    """How many frames' normal matrices and workspace fit the memory budget."""
    per_frame = 8 * (3 * frames.shape[-1] ** 2 + max(block[0].numel() for block in constraint.blocks))
    return max(1, min(memory, CPU_BUDGET if frames.is_cpu else memory) // per_frame)


def _signed(values: Tensor) -> Tensor:
    return torch.stack([values, -values], -2)


def _net(parts: Tensor) -> Tensor:
    return parts[..., 0, :] - parts[..., 1, :]


def _reach(values: Tensor, change: Tensor, share: float) -> Tensor:
    """The given share of the longest step that keeps `values` positive, and at most 1."""
    return share / (change / values).amin((-2, -1), keepdim=True).neg_().clamp_(min=share)


def _step(constraint: Constraint, state: State) -> None:
    parts, slack = state["parts"], state["slack"]
    ratio = parts / slack
    factor = constraint.factor(ratio.sum(-2), state["ridge"])
    # With few codes in use, rounding can leave no factor. The frame then stays where it is, to try a larger ridge.
    failed = factor[..., :1, :1].isnan()
    state["ridge"] = torch.where(failed[..., 0], 10 * state["ridge"], state["ridge"])

    def direction(aim: Tensor) -> tuple[Tensor, Tensor]:
        """Newton's step towards parts · slack = aim · slack."""
        dual = solve(factor, state["frame"] - constraint.synthesize(_net(aim))).nan_to_num_(0, 0, 0)
        slack_change = _signed(-constraint.analyze(dual))
        return (aim - parts).addcmul_(ratio, slack_change, value=-1), slack_change

    mean = (parts * slack).mean((-2, -1), keepdim=True)
    part_change, slack_change = direction(torch.zeros_like(parts))
    ahead = torch.addcmul(parts, part_change, _reach(parts, part_change, 1))
    ahead *= torch.addcmul(slack, slack_change, _reach(slack, slack_change, 1))
    goal = mean * (ahead.mean((-2, -1), keepdim=True) / mean) ** 3
    aim = torch.addcmul(goal, part_change, slack_change, value=-1)
    part_change, slack_change = direction(aim / slack)
    parts.addcmul_(part_change, _reach(parts, part_change, 0.99).masked_fill_(failed, 0))
    slack.addcmul_(slack_change, _reach(slack, slack_change, 0.99))


def vertex(
    constraint: Constraint, frames: Tensor, weights: Tensor, codes: Tensor, slope: Tensor
) -> tuple[Tensor, Tensor]:
    """Move nearly optimal codes onto the vertex that they point to, wherever that is no worse.

    Returns:
        The codes, with exact zeros, and their slope: 1 on the support and 0 off it.
    """
    size = frames.shape[-1]
    steepest = slope.topk(min(size, slope.shape[-1])).values[..., -1:]
    support = ((slope >= steepest) & (slope > 1e-3)).to(codes.dtype)
    factor, moved = constraint.factor(support, 1e-14), codes * support
    for _ in range(2):
        moved = moved + support * constraint.analyze(solve(factor, frames - constraint.synthesize(moved)))
    fits = (frames - constraint.synthesize(moved)).norm(dim=-1, keepdim=True) <= 1e-11 * frames.norm(
        dim=-1, keepdim=True
    )
    better = fits & (dot(moved.abs(), weights) <= (1 + 1e-9) * dot(codes.abs(), weights))
    return torch.where(better, moved, codes), torch.where(better, support, slope)
