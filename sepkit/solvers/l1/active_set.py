"""The lasso by adding and dropping one atom at a time (Osborne, Presnell and Turlach 2000; Lee et al. 2007).

It is exact, and indifferent to how alike the atoms are, but a step's cost grows with the square of the atoms
in use. So it takes the frames with sparse codes, on which ADMM is slowest, and gives up on the others.
"""

import torch
from torch import Tensor

from sepkit.dsp.tensors import argmax_, chunk_rows, dot, indices, inner, tiny
from sepkit.solvers.l1.problem import Problem, Stage
from sepkit.solvers.l1.support import Support
from sepkit.solvers.rounds import State

MOST_SLOTS = 48
MOST_STEPS = 80
MOST_ATOMS = 4096
SMALL_CROWD = 16
STRIDE = 4


def active_set(problem: Problem, max_iter: int, *, second_try: bool = False, patient: bool = False) -> Stage:
    """The solver. A frame that it finishes has a duality gap within the tolerance.

    Args:
        problem: What to solve.
        max_iter: Most steps for a frame.
        second_try: For frames that have `circled`: work in float64, and give up only when the slots run out.
        patient: Give up on no frame.
    """
    atoms = problem.layout.atoms
    n_groups, n_atoms, _ = atoms.shape
    gram = inner(atoms, atoms)
    if second_try or (not patient and _has_twins(gram)):
        gram = atoms.double() @ atoms.double().mT
    gram, energies = gram.reshape(-1, n_atoms), gram.diagonal(dim1=1, dim2=2).flatten().clamp(min=tiny(gram))
    # A frame is dense if too many atoms pull too hard. Early on, most do so only because they resemble ones that
    # are still to be chosen, so the allowance grows with how many resemble each, and with what ADMM would cost.
    alike = gram.view(n_groups, -1).square().sum(1, keepdim=True) / atoms.square().sum(-1).square().sum(1, keepdim=True)
    allowance = 0.45 * alike * atoms[0].numel() ** 0.5
    # Optimality conditions that hold to this share of the penalty put the duality gap within twice that.
    slack = 0.45 * problem.tol
    firsts = n_atoms * indices(n_groups, gram)[:, None]

    def prepare(state: State, _: Tensor | None) -> State:
        pull, penalty = state["pull"].to(gram), state["penalty"].to(gram)
        return {"pull": pull, "penalty": penalty} | Support.empty(pull)

    def advance(state: State, steps: int) -> tuple[Tensor, Tensor]:
        support, pull, penalty = Support(state, steps), state["pull"].flatten(0, 1), state["penalty"].flatten(0, 1)
        first = firsts.expand(state["age"].shape).reshape(-1, 1)
        allowed, entries, opening = penalty * (1 + slack), gram.view(1, -1).expand(len(pull), -1), not support.reach
        for step in range(steps):
            left, last = support.explained(gram), step == steps - 1
            torch.sub(pull, left, out=left)
            if last:
                columns = (support.atom - first).clamp_(min=0)
                own = _at(penalty, columns)
                error = left.gather(1, columns).mul_(support.sign).sub_(own).mul_(support.sign)
                off = (error.abs() - slack * own).maximum(-support.value * support.sign).amax(1)
            excess = problem.magnitude(left, out=left)
            column = argmax_(excess.sub_(allowed) if last or penalty.shape[1] > 1 else excess)
            overlaps = entries.gather(1, torch.add(column, support.atom, alpha=n_atoms))
            chosen = pull.gather(1, column).sub_(dot(overlaps, support.value))
            sign = problem.magnitude(chosen).gt_(_at(allowed, column)).copysign_(chosen)
            if last:
                # Rounding builds up in the values, so they are refined once a round.
                support.value.add_(support.solve(error))
            gain, atom = chosen.addcmul_(sign, _at(penalty, column), value=-1), column + first
            support.add(atom, sign, gain, energies.take(atom), overlaps)
            if not opening:  # the first few codes seldom turn
                support.drop()
        used, state["reach"] = (x.view(n_groups, -1) for x in support.settle())
        if not patient:
            crowd, age = excess.gt_(0).sum(1).view(n_groups, -1), state["age"]
            dense = (crowd > SMALL_CROWD + allowance / age) & (2 * used >= age)
            state["stuck"] = (state["reach"] > MOST_SLOTS - STRIDE) | (not second_try and dense | _circling(age, used))
        codes = left.zero_().scatter_add_(1, (support.atom - first).clamp_(min=0), support.value)
        return codes.view_as(state["pull"]).to(atoms), ((off <= 0) & (sign[:, 0] == 0)).view(n_groups, -1)

    capacity = 6 * chunk_rows(n_atoms, atoms)
    return Stage(prepare, advance, max_iter, STRIDE, capacity, refill=False)


def circled(codes: Tensor, steps: Tensor) -> Tensor:
    """Which frames took many steps for few atoms. Rounding does that where atoms are nearly dependent."""
    return _circling(steps, codes.sign().abs_().sum(-1))


def _at(values: Tensor, columns: Tensor) -> Tensor:
    """Each frame's values at these atoms, or its one value for all atoms."""
    return values.gather(1, columns) if values.shape[1] > 1 else values


def _has_twins(gram: Tensor) -> bool:
    """Whether two atoms are too alike for float32 to choose between them."""
    scale = gram.diagonal(dim1=1, dim2=2).clamp(min=tiny(gram)).rsqrt()
    cosines = (gram * scale[:, None]).mul_(scale[..., None]).abs_()
    cosines.diagonal(dim1=1, dim2=2).zero_()
    return bool(cosines.max() > 0.999)


def _circling(steps: Tensor, n_used: Tensor) -> Tensor:
    return steps > 2 * n_used + 20
