"""The lasso's exact minimiser, whose derivative the codes of every solver carry.

On its support the minimiser solves a linear system, and differentiating that gives the gradient (Mairal, Bach
and Ponce 2012). Codes whose objective is within 1e-3 often have a few atoms too many or too few, each of which
changes the gradient as much as any other atom. So the backward pass first settles the support.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from sepkit.solvers.implicit import differentiable_as, tracked
from sepkit.solvers.l1.choice import fastest
from sepkit.solvers.l1.problem import Problem, Solver
from sepkit.solvers.prepared import Prepared
from sepkit.solvers.refit import refit
from sepkit.solvers.result import SparseCode
from sepkit.solvers.rounds import front, take

ATTEMPTS = ((True, 1e-6, 600), (False, 1e-9, 3000), (True, 1e-12, 3000))
"""Whether to start warm, the tolerance and the most steps. A cold start rids the codes of atoms that are
only like the right ones."""
SLACK = 1e-7
"""The share of the penalty by which the optimality conditions may be missed."""
ROUNDING = 1e-14
"""The same, as a share of the strongest pull."""


def minimise(problem: Problem, solver: Solver) -> SparseCode:
    """`problem.solve`, with codes that are differentiable if a gradient is wanted."""
    if not tracked(*problem.inputs):
        return problem.solve(solver)
    result, formula = problem.run(solver), partial(_formula, nonnegative=problem.nonnegative)
    codes = differentiable_as(result.codes, formula, *problem.inputs, result.codes)
    return problem.layout.result(replace(result, codes=codes))


def _formula(frames: Tensor, atoms: Tensor, penalty: Tensor, codes: Tensor, *, nonnegative: bool) -> Tensor:
    codes = settled(frames, atoms, penalty, codes, nonnegative=nonnegative)
    return refit(frames, atoms, penalty, codes.sign(), codes)


def settled(frames: Tensor, atoms: Tensor, penalty: Tensor, codes: Tensor, *, nonnegative: bool) -> Tensor:
    """Float64 codes on the minimiser's support. Only frames whose support fails the test are solved further."""
    frames, atoms, penalty = (x.detach().double() for x in (frames, atoms, penalty))
    codes = codes.to(frames, copy=True).contiguous()
    doubtful, prepared = torch.ones_like(codes[..., 0], dtype=torch.bool), Prepared(atoms)
    for warm, tol, max_iter in ATTEMPTS:
        rows = front(doubtful)
        wrong = ~_optimal(take(frames, rows), atoms, take(penalty, rows), take(codes, rows), nonnegative)
        doubtful.view(-1)[rows] &= wrong
        if not (rows := front(doubtful)).numel():
            break
        before = take(codes, rows)
        problem = Problem.of(
            take(frames, rows), prepared, take(penalty, rows), before if warm else None, nonnegative, tol
        )
        result = problem.solve(partial(fastest, max_iter=max_iter))
        better = take(doubtful, rows) & (result.converged | warm)
        codes.flatten(0, 1)[rows] = result.codes.where(better[..., None], before)
    return codes


def _optimal(frames: Tensor, atoms: Tensor, penalty: Tensor, codes: Tensor, nonnegative: bool) -> Tensor:
    """Whether each frame's best codes with these signs meet the optimality conditions."""
    signs = codes.sign()
    codes = refit(frames, atoms, penalty, signs, codes)
    pull = (frames - codes @ atoms) @ atoms.mT
    excess = torch.where(signs != 0, (pull - penalty * signs).abs(), (pull if nonnegative else pull.abs()) - penalty)
    level = frames.norm(dim=-1, keepdim=True) * atoms.norm(dim=-1)[:, None]
    turned = (codes * signs < 0) & ((penalty > 0) | nonnegative)
    return ((excess <= SLACK * penalty + ROUNDING * level) & ~turned).all(-1)
