"""The lasso by over-relaxed ADMM, the fastest of the solvers."""

import torch
from torch import Tensor

from sepkit.kernels import tiny
from sepkit.solvers.problem import Problem
from sepkit.solvers.result import SparseCode
from sepkit.solvers.rounds import State

RELAXATION = 1.9
STRIDE = 12
PROOF_SLACK = 8


def rebalance(state: State, codes: Tensor, dual: Tensor) -> None:
    """Move each frame's ρ towards the ratio of how far its dual and its codes moved in this round.

    This is the primal weight of Applegate et al. (2021). `dual` is the scaled dual, and is overwritten.
    """
    rho, age = state["rho"], state["age"][..., None]
    dual *= rho
    ratio = state["dual"].sub_(dual).norm(dim=-1, keepdim=True) / state["codes"].sub_(codes).norm(dim=-1, keepdim=True)
    # The pace dies away, since ADMM converges only for a ρ that settles.
    pace = (age > STRIDE) * 0.3 / (1 + (age / 500).square())
    rho = (rho * (ratio / rho).nan_to_num(1).clamp(0.1, 10) ** pace).maximum(state["softest"])
    state.update(rho=rho, codes=codes, dual=dual, split=torch.addcdiv(codes, dual, rho, out=state["split"]))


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
        rho = 1.3 * curvature * lightness.sqrt()
        if initial is None:
            codes, dual = torch.zeros_like(state["pull"]), torch.zeros_like(state["pull"])
        else:
            codes, dual = initial, problem.excess(state["pull"] - gram.apply(initial), state["penalty"])
        return {
            "rho": rho,
            "softest": rho / 300,
            "codes": codes,
            "dual": dual,
            "split": torch.addcdiv(codes, dual, rho),
        }

    def advance(state: State, steps: int) -> tuple[Tensor, Tensor]:
        split, rho, age = state["split"], state["rho"], state["age"][..., None]
        threshold, offset = state["penalty"] / rho, state["pull"] / rho
        bulk = rho / (gram.bulk + rho)
        gains = rho / (gram.values + rho) - bulk
        dual, target = torch.empty_like(split), torch.empty_like(split)
        for step in range(steps):
            problem.excess(split, threshold, out=dual)
            torch.add(split, offset, out=target).sub_(dual, alpha=2)
            smooth = gram.mix(target, gains).addcmul_(target, bulk)
            if step < steps - 1:
                split.lerp_(smooth.add_(dual), RELAXATION)
        codes = split - dual
        move = torch.sub(smooth, codes, out=target)
        split.add_(move, alpha=RELAXATION)
        # The objective's error is at most ρ‖move‖ times the distance left, and a frame that has needed
        # many steps so far has that many more moves to go.
        estimate = rho * move.norm(dim=-1, keepdim=True).square() * age * (0.6 + age / 50)
        gap, lower, apart = problem.bounds(state, codes, smooth, move.add_(dual).mul_(rho))
        # The gap is set by the worst of the active atoms, so it overstates more the more there are.
        slack = (codes.sign().abs_().sum(-1, keepdim=True) / 6).clamp_(1, PROOF_SLACK)
        finished = torch.minimum(gap, torch.maximum(estimate + apart, gap / slack)) <= 0.9 * problem.tol * lower
        problem.excess(split, threshold, out=dual)
        rebalance(state, split - dual, dual)
        return codes, finished[..., 0]

    return problem.solve(prepare, advance, max_iter=max_iter, stride=STRIDE)
