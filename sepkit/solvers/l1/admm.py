"""The lasso by over-relaxed ADMM, the solver for very dense codes and for every device but the CPU."""

import torch
from torch import Tensor

from sepkit.dsp.tensors import tiny
from sepkit.solvers.l1.problem import Problem
from sepkit.solvers.result import SparseCode
from sepkit.solvers.rounds import State

RELAXATION = 1.9
STRIDE = 12
MANY_ATOMS = 128
PROOF_SLACK = 12
"""A frame with more atoms in use than the first may stop on an estimate, with a gap of up to this many tolerances."""


def rebalanced(state: State, codes_moved: Tensor, dual_moved: Tensor) -> Tensor:
    """Each frame's ρ, moved towards the ratio of how far its dual and its codes went in this round.

    This is the primal weight of Applegate et al. (2021), for the scaled dual.
    """
    age = state["age"][..., None].to(state["rho"])
    ratio = 1.5 * dual_moved.norm(dim=-1, keepdim=True) / codes_moved.norm(dim=-1, keepdim=True)
    # The pace dies away, since ADMM converges only for a ρ that settles.
    pace = (age > STRIDE).to(age) * 0.3 / (1 + (age / 500).square())
    return (state["rho"] * ratio.nan_to_num(1).clamp(0.1, 10) ** pace).maximum(state["softest"])


def admm(problem: Problem, max_iter: int) -> SparseCode:
    """Solve by ADMM in its Douglas-Rachford form (Boyd et al. 2011; Eckstein and Bertsekas 1992).

    The only variable is s = z + u, from which soft thresholding splits the codes z and the scaled dual u:

        x = (G + ρ)⁻¹ (pull + ρ (z − u)),    s ← s + α (x − z)

    With G diagonalised once, every frame has its own ρ at no extra cost.
    """
    gram, atoms = problem.gram, problem.layout.atoms
    n_atoms, size = atoms.shape[-2:]
    curvature = (
        atoms.square().sum((-2, -1), keepdim=True).clamp(min=tiny(atoms)) / (n_atoms * min(n_atoms, size)) ** 0.5
    )

    def prepare(state: State, initial: Tensor | None) -> State:
        # The lighter the penalty against the signal, the denser the codes and the softer the best coupling.
        lightness = (state["penalty"].mean(-1, keepdim=True) / state["peak"]).clamp(1e-8, 1)
        rho = curvature * lightness.sqrt()
        if initial is None:
            return {"rho": rho, "softest": rho / 500, "split": torch.zeros_like(state["pull"])}
        dual = problem.excess(state["pull"] - gram.apply(initial), state["penalty"])
        return {"rho": rho, "softest": rho / 500, "split": torch.addcdiv(initial, dual, rho)}

    def advance(state: State, steps: int) -> tuple[Tensor, Tensor]:
        first, rho, age = state["split"], state["rho"], state["age"][..., None].to(atoms)
        # With t = s − 2u, a step is linear in s and t, and all that is constant in it is gathered once.
        bulk = RELAXATION * rho / (gram.bulk + rho)
        gains = RELAXATION * rho / (gram.values + rho) - bulk
        threshold, kept = state["penalty"] / rho, bulk - RELAXATION / 2
        constant = gram.ridge_codes(state["pull"], rho).mul_(RELAXATION)
        split, first_dual = first, problem.excess(first, threshold)
        dual, spare, target = first_dual, torch.empty_like(first), torch.empty_like(first)
        for step in range(steps):
            dual = problem.excess(split, threshold, out=spare) if step else dual
            torch.sub(split, dual, alpha=2, out=target)
            last, split = split, gram.mix(target, gains).add_(constant).addcmul_(target, kept)
            split.add_(last, alpha=1 - RELAXATION / 2)
        codes, move = last - dual, torch.sub(split, last, out=target).div_(RELAXATION)
        dual_moved = torch.sub(dual, first_dual, out=constant)
        state["rho"] = rebalanced(state, (codes - first).add_(first_dual), dual_moved)
        state["split"] = split.addcmul_(dual, rho / state["rho"] - 1)
        # The objective's error is at most ρ‖move‖ times the distance left, and a frame that has needed
        # many steps so far has that many more moves to go.
        estimate = rho * move.norm(dim=-1, keepdim=True).square() * age * (0.4 + age / 200)
        gap, lower, apart = problem.bounds(state, codes, codes + move, move.add_(dual).mul_(rho))
        # The gap is set by the worst of the active atoms, so it overstates more the more there are.
        slack = codes.sign().abs_().sum(-1, keepdim=True).gt_(MANY_ATOMS).mul_(PROOF_SLACK).clamp_(min=1)
        finished = torch.minimum(gap, torch.maximum(estimate + apart, gap / slack)) <= 0.9 * problem.tol * lower
        return codes, finished[..., 0]

    return problem.iterate(prepare, advance, max_iter=max_iter, stride=STRIDE)
