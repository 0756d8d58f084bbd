"""The lasso by adding and dropping one atom at a time (Osborne, Presnell and Turlach 2000; Lee et al. 2007).

It is exact, and indifferent to how alike the atoms are, but a step's cost grows with the square of the atoms
in use. So it takes the frames with sparse codes, on which ADMM is slowest, and gives up on the others.
"""

from dataclasses import dataclass, fields

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.kernels import chunk_rows, greatest, indices, inner, tiny
from sepkit.solvers.problem import Problem, Stage
from sepkit.solvers.result import SparseCode
from sepkit.solvers.rounds import State

MOST_SLOTS = 32
MOST_STEPS = 80
MOST_ATOMS = 4096
STRIDE = 4
LEAST_NOVELTY = 1e4
"""In roundings: the part of an atom's energy that is taken to lie outside the others' span."""


@dataclass(frozen=True)
class Support:
    """Each frame's atoms, in slots. Frames lie along the last axis, so that small products vectorise across them.

    Attributes:
        atom: (n_slots, n) rows of the groups' stacked Gram matrices.
        sign: (n_slots, n) of each code; 0 in an empty slot.
        value: (n_slots, n) the codes that minimise the objective if their signs are taken to be those.
        inverse: (n_slots, n_slots, n) of the atoms' Gram matrix.
    """

    atom: Tensor
    sign: Tensor
    value: Tensor
    inverse: Tensor

    @classmethod
    def of(cls, state: State, room: int) -> "Support":
        """From a state, with at least `room` empty slots for every frame."""
        old = [state[field.name].flatten(0, 1).movedim(0, -1) for field in fields(cls)]
        more = max(0, int(old[1].abs().sum(0).max()) + room - len(old[1]))
        return cls(*(functional.pad(x, (0, 0) + (0, more) * (x.ndim - 1)).contiguous() for x in old))

    def state(self, n_groups: int) -> State:
        return {x.name: getattr(self, x.name).movedim(-1, 0).unflatten(0, (n_groups, -1)) for x in fields(self)}

    def solve(self, right: Tensor) -> Tensor:
        return (self.inverse * right[:, None]).sum(0)

    def add(self, gram: Tensor, atom: Tensor, column: Tensor, gain: Tensor) -> None:
        """Take in an atom that pulls `gain` harder than its penalty, unless that is 0."""
        slot = self.sign.abs().min(0, keepdim=True).indices
        index = torch.add(column, self.atom.scatter_(0, slot, atom), alpha=gram.shape[1])
        overlaps = gram.view(1, -1).expand(len(index), -1).gather(1, index)
        along = self.solve(overlaps).scatter_(0, slot, -1)
        # An atom that the others span gets a little of its own, and so a large code that soon ousts one of them.
        least = overlaps.gather(0, slot).mul_(LEAST_NOVELTY * torch.finfo(gram.dtype).eps).clamp_(min=tiny(gram))
        sign = gain.sign()
        scaled = along * (sign.abs() / (along * overlaps).sum(0).neg_().maximum(least))
        self.inverse.addcmul_(along[:, None], scaled)
        self.value.addcmul_(scaled, gain, value=-1)
        self.sign.scatter_(0, slot, sign)

    def drop(self) -> None:
        """Of the codes that have lost their sign, let go the one that the objective leans on most."""
        spread = self.inverse.diagonal().T.clamp(min=tiny(self.value)).rsqrt_()
        worst, slot = spread.mul_(self.value).mul_(self.sign).min(0, keepdim=True)
        dropped = worst.sign_().clamp_(max=0)
        row = self.inverse.gather(0, slot.expand_as(self.value)[None])[0]
        scaled = row * (dropped / row.gather(0, slot)).nan_to_num_(0)
        self.inverse.addcmul_(row[:, None], scaled)
        self.value.addcmul_(scaled, self.value.gather(0, slot))
        self.sign.scatter_add_(0, slot, self.sign.gather(0, slot) * dropped)


def active_set(problem: Problem, max_iter: int, *, second_try: bool = False, patient: bool = False) -> Stage:
    """The solver. A frame that it finishes has a duality gap within the tolerance.

    Args:
        problem: What to solve.
        max_iter: Most steps for a frame.
        second_try: Work in float64, and only on the frames that made no headway before. In float32, atoms that
            are nearly dependent can keep a frame going round in circles.
        patient: Give up on no frame.
    """
    atoms = problem.layout.atoms
    n_groups, n_atoms, _ = atoms.shape
    gram = inner(atoms, atoms)
    if second_try or (not patient and _has_twins(gram)):
        gram = atoms.double() @ atoms.double().mT
    gram = gram.reshape(-1, n_atoms)
    # A frame is dense if too many atoms pull too hard. Early on, most do so only because they resemble ones that
    # are still to be chosen, so the allowance grows with how many resemble each, and with what ADMM would cost.
    alike = gram.view(n_groups, -1).square().sum(1, keepdim=True) / atoms.square().sum(-1).square().sum(1, keepdim=True)
    allowance = 0.45 * alike * atoms[0].numel() ** 0.5
    # Optimality conditions that hold to this share of the penalty put the duality gap within twice that.
    slack = 0.45 * problem.tol

    def prepare(state: State, _: Tensor | None) -> State:
        empty = state["pull"][..., :0].to(gram)
        return {name: state[name].to(gram) for name in ("pull", "penalty")} | {
            "atom": empty.long(),
            "sign": empty,
            "value": empty,
            "inverse": empty.diag_embed(),
        }

    def advance(state: State, steps: int) -> tuple[Tensor, Tensor]:
        support, pull, penalty = Support.of(state, steps), state["pull"].flatten(0, 1), state["penalty"].flatten(0, 1)
        first = (n_atoms * indices(n_groups, pull)).repeat_interleave(len(pull) // n_groups)
        penalties, allowed, spare = penalty.expand_as(pull), penalty * (1 + slack), torch.empty_like(pull)
        for step in range(steps):
            rows, last = support.atom.T.contiguous(), step == steps - 1
            left = functional.embedding_bag(rows, gram, mode="sum", per_sample_weights=support.value.T.contiguous())
            torch.sub(pull, left, out=left)
            excess = problem.magnitude(left, out=spare)
            column = greatest(excess.sub_(allowed) if last or penalty.shape[1] > 1 else excess)
            chosen, own = left.gather(1, column), penalties.gather(1, column)
            gain = (chosen - chosen.sign() * own).mul_(problem.magnitude(chosen) > own * (1 + slack)).T
            if last:
                rows %= n_atoms
                own = penalties.gather(1, rows).T.contiguous()
                error = left.gather(1, rows).T.contiguous().mul_(support.sign).sub_(own).mul_(support.sign)
                off = (error.abs() - slack * own).maximum(-support.value * support.sign).amax(0)
                finished, crowd = (off <= 0) & (gain[0] == 0), excess.sign_().sum(1).add_(n_atoms) / 2
                # Rounding builds up in the values, so they are refined once a round.
                support.value.add_(support.solve(error))
            support.add(gram, column.T + first, column.T, gain)
            if len(rows.T) > STRIDE:  # the first few codes seldom turn
                support.drop()
        used = support.sign.abs()
        codes = left.zero_().scatter_add_(1, support.atom.T % n_atoms, support.value.mul_(used).T)
        age, used, crowd = state["age"], used.sum(0).view(n_groups, -1), crowd.view(n_groups, -1)
        state.update(support.state(n_groups))
        if not patient:
            dense = (crowd > MOST_SLOTS / 2 + allowance / age) & (2 * used >= age)
            state["stuck"] = (used >= MOST_SLOTS) | (False if second_try else dense | _circling(age, used))
        return codes.view_as(state["pull"]).to(problem.layout.atoms), finished.view(n_groups, -1)

    def circled(so_far: SparseCode) -> Tensor:
        return _circling(so_far.iterations, so_far.codes.sign().abs_().sum(-1))

    capacity = 3 * chunk_rows(n_atoms, atoms)
    return Stage(prepare, advance, max_iter, STRIDE, capacity, refill=False, takes=circled if second_try else None)


def _has_twins(gram: Tensor) -> bool:
    """Whether two atoms are too alike for float32 to choose between them."""
    scale = gram.diagonal(dim1=1, dim2=2).clamp(min=tiny(gram)).rsqrt()
    cosines = (gram * scale[:, None]).mul_(scale[..., None]).abs_()
    cosines.diagonal(dim1=1, dim2=2).zero_()
    return bool(cosines.max() > 0.999)


def _circling(steps: Tensor, n_used: Tensor) -> Tensor:
    return steps > 2 * n_used + 20
