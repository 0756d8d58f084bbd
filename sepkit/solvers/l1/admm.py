"""The lasso by over-relaxed ADMM, the solver for very dense codes and for every device but the CPU."""

from collections.abc import Callable

import torch
from torch import Tensor

from sepkit.dsp.products import inner
from sepkit.dsp.tensors import tiny
from sepkit.solvers.l1.gram import Gram
from sepkit.solvers.l1.problem import Problem
from sepkit.solvers.passes import add_inner_, excess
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


def _stepper(gram: Gram, pull: Tensor, rho: Tensor) -> Callable[[Tensor, Tensor], None]:
    """The step that changes s in place, given t = s − 2u. It is linear in both, so its constants are gathered once.

    Memory bounds it, so as much as possible is done on the eigenvectors, which are fewer than the atoms.
    """
    stays, within = 1 - RELAXATION / 2, RELAXATION / (gram.values + rho)
    outside = RELAXATION / (gram.bulk + rho)
    gains = (within - outside).mul_(rho)
    # A thin basis leaves nothing of `pull` outside it, and a small ρ would magnify the rounding that stands for that.
    constant = inner(pull, gram.basis).mul_(within if gram.thin else within - outside)
    kept = (rho * outside - RELAXATION / 2) / stays
    rest = None if gram.thin else pull * (outside / stays)

    def step(split: Tensor, target: Tensor) -> None:
        along = torch.addcmul(constant, inner(target, gram.basis), gains)
        if rest is None:
            split.add_(target, alpha=RELAXATION / 2 / stays)
        else:
            split.addcmul_(target, kept).add_(rest)
        add_inner_(split, along, gram.columns, stays)

    return step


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
        dual = excess(state["pull"] - gram.apply(initial), problem.floor(state["penalty"]), state["penalty"])
        return {"rho": rho, "softest": rho / 500, "split": torch.addcdiv(initial, dual, rho)}

    def advance(state: State, steps: int) -> tuple[Tensor, Tensor]:
        split, rho, age = state["split"], state["rho"], state["age"][..., None].to(atoms)
        threshold = state["penalty"] / rho
        step, floor = _stepper(gram, state["pull"], rho), problem.floor(threshold)
        dual = first_dual = excess(split, floor, threshold)
        first_codes, spare = split - dual, torch.empty_like(split)
        for _ in range(steps - 1):
            step(split, torch.sub(split, dual, alpha=2, out=spare))
            dual = excess(split, floor, threshold, out=spare)
        last = split.clone()
        codes = split - dual
        step(split, codes - dual)
        move = torch.sub(split, last, out=last).div_(RELAXATION)
        state["rho"] = rebalanced(state, first_codes.sub_(codes), dual - first_dual)
        split.addcmul_(dual, rho / state["rho"] - 1)
        # The objective's error is at most ρ‖move‖ times the distance left, and a frame that has needed
        # many steps so far has that many more moves to go.
        estimate = rho * move.norm(dim=-1, keepdim=True).square() * age * (0.4 + age / 200)
        gap, lower, apart = problem.bounds(state, codes, codes + move, move.add_(dual).mul_(rho))
        # The gap is set by the worst of the active atoms, so it overstates more the more there are.
        slack = codes.sign().abs_().sum(-1, keepdim=True).gt_(MANY_ATOMS).mul_(PROOF_SLACK).clamp_(min=1)
        finished = torch.minimum(gap, torch.maximum(estimate + apart, gap / slack)) <= 0.9 * problem.tol * lower
        return codes, finished[..., 0]

    return problem.iterate(prepare, advance, max_iter=max_iter, stride=STRIDE)
