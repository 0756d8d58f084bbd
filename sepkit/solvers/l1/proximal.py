"""The lasso by proximal gradient steps: ISTA and FISTA."""

from functools import partial

import torch
from torch import Tensor

from sepkit.dsp.tensors import dot
from sepkit.solvers.arguments import count, without_autocast
from sepkit.solvers.l1.minimiser import minimise
from sepkit.solvers.l1.problem import Problem
from sepkit.solvers.passes import excess
from sepkit.solvers.prepared import Prepared
from sepkit.solvers.result import SparseCode
from sepkit.solvers.rounds import State


@without_autocast
def ista(
    frames: Tensor,
    atoms: Tensor | Prepared,
    *,
    penalty: Tensor | float,
    initial: Tensor | None = None,
    nonnegative: bool = False,
    tol: float = 1e-3,
    max_iter: int = 10_000,
) -> SparseCode:
    """Minimise ½‖frame − codes @ atoms‖² + ‖penalty · codes‖₁ by ISTA (Daubechies et al. 2004).

    The arguments and gradients are those of `lasso`. A frame stops once its duality gap proves it within `tol`.
    """
    problem = Problem.of(frames, atoms, penalty, initial, nonnegative, tol)
    return minimise(problem, partial(_descend, max_iter=count(max_iter, "max_iter"), accelerate=False))


@without_autocast
def fista(
    frames: Tensor,
    atoms: Tensor | Prepared,
    *,
    penalty: Tensor | float,
    initial: Tensor | None = None,
    nonnegative: bool = False,
    tol: float = 1e-3,
    max_iter: int = 10_000,
) -> SparseCode:
    """Minimise ½‖frame − codes @ atoms‖² + ‖penalty · codes‖₁ by FISTA (Beck and Teboulle 2009).

    A frame's momentum restarts whenever it points uphill (O'Donoghue and Candès 2015).
    The arguments and gradients are those of `lasso`. A frame stops once its duality gap proves it within `tol`.
    """
    problem = Problem.of(frames, atoms, penalty, initial, nonnegative, tol)
    return minimise(problem, partial(_descend, max_iter=count(max_iter, "max_iter"), accelerate=True))


def _descend(problem: Problem, max_iter: int, *, accelerate: bool) -> SparseCode:
    step = 1 / problem.gram.largest

    def prepare(state: State, initial: Tensor | None) -> State:
        codes = torch.zeros_like(state["pull"]) if initial is None else initial
        return {"codes": codes, "ahead": codes, "run": torch.zeros_like(state["peak"])}

    def advance(state: State, steps: int) -> tuple[Tensor, Tensor]:
        codes, ahead, run = state["codes"], state["ahead"], state["run"]
        threshold = step * state["penalty"]
        floor = problem.floor(threshold)
        for _ in range(steps):
            moved = torch.addcmul(ahead, state["pull"] - problem.gram.apply(ahead), step)
            moved -= excess(moved, floor, threshold)
            if accelerate:
                change = moved - codes
                run = (run + 1) * (dot(ahead - moved, change) <= 0)
                ahead = torch.addcmul(moved, change, (run - 1).clamp_(min=0) / (run + 2))
            else:
                ahead = moved
            codes = moved
        state.update(codes=codes, ahead=ahead, run=run)
        gap, dual, _ = problem.bounds(state, codes, codes, state["pull"] - problem.gram.apply(codes))
        return codes, (gap <= problem.tol * dual)[..., 0]

    return problem.iterate(prepare, advance, max_iter=max_iter, stride=20)
