"""The lasso problem as its solvers see it: normalised frames, the shrinkage and the duality gap."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from sepkit.dsp.tensors import dot, inner, tiny
from sepkit.errors import require
from sepkit.solvers.arguments import amount
from sepkit.solvers.l1.gram import Gram
from sepkit.solvers.layout import Layout
from sepkit.solvers.result import SparseCode
from sepkit.solvers.rounds import Advance, State, run_rounds, take

PENALTY_RANGE = 1e30
"""At a layout's scale, a penalty beyond this, or below its reciprocal, acts no differently from one at it."""
HEAVIEST = 1e12
"""The same for a frame whose peak is 1."""
RESOLUTION = 1e-11
"""The least objective, as a share of a frame's energy, in which float64 still tells good codes from bad."""


@dataclass(frozen=True)
class Stage:
    """A solver, for `run_rounds`. `prepare` adds its own variables to the state, given any warm start."""

    prepare: Callable[[State, Tensor | None], State]
    advance: Advance
    max_iter: int
    stride: int
    capacity: int | None = None
    refill: bool = True


@dataclass(frozen=True)
class Retry:
    """A solver for only those unfinished frames that `takes` picks, from their codes and their steps so far."""

    takes: Callable[[Tensor, Tensor], Tensor]
    make: Callable[["Problem"], Stage]

    def __call__(self, problem: "Problem") -> Stage:
        return self.make(problem)


@dataclass(frozen=True)
class Problem:
    """min ½‖frame − codes @ atoms‖² + ‖penalty · codes‖₁ for each frame.

    Frames are divided by their peak, so nothing here depends on their level. A solver's state holds,
    per frame, `pull` (frame @ atoms.mT), `energy` (‖frame‖²), `penalty` and `peak` (max |pull|).
    `inputs` are the frames, atoms and penalty with their place in the caller's graph; the rest is detached.
    `light` says that rounding matters beside some frame's penalty.
    """

    layout: Layout
    penalty: Tensor
    initial: Tensor | None
    nonnegative: bool
    tol: float
    dtype: torch.dtype
    inputs: tuple[Tensor, Tensor, Tensor]
    light: bool

    @classmethod
    def of(
        cls,
        frames: Tensor,
        atoms: Tensor,
        penalty: Tensor | float,
        initial: Tensor | None,
        nonnegative: bool,
        tol: float,
    ) -> "Problem":
        layout, tol = Layout.of(frames, atoms), amount(tol, "tol")
        given, dtype = layout.fold(penalty, "penalty"), layout.frames.dtype
        require((given >= 0).all(), "penalty must not be negative")
        penalty = layout.scaled_penalty(given).clamp(max=PENALTY_RANGE).to(dtype)
        inputs, layout, penalty = (layout.frames, layout.atoms, penalty), layout.detached(), penalty.detach()
        level = layout.frames.norm(dim=-1) * layout.atoms.norm(dim=-1).amax(-1, keepdim=True)
        least = max(1.5 * torch.finfo(dtype).eps / max(tol, 1e-12), RESOLUTION)
        if light := bool((penalty.amin(-1) < least * level).any()):
            # Under so light a penalty, rounding in float32 would be larger than the tolerance.
            layout = replace(layout, frames=layout.frames.double(), atoms=layout.atoms.double())
            penalty = layout.scaled_penalty(given.detach()).double()
            penalty = penalty.clamp(1 / PENALTY_RANGE, PENALTY_RANGE).where(given > 0, 0)
        if initial is not None:
            initial = layout.scaled_codes(layout.fold(initial, "initial").detach()).to(layout.frames)
            initial = initial.expand(-1, -1, layout.atoms.shape[1])
        return cls(layout, penalty, initial, nonnegative, tol, dtype, inputs, light)

    @cached_property
    def gram(self) -> Gram:
        return Gram.of(self.layout.atoms)

    def magnitude(self, pull: Tensor, out: Tensor | None = None) -> Tensor:
        """How hard each atom is pulled in a direction that its code may take."""
        return torch.clamp(pull, min=0, out=out) if self.nonnegative else torch.abs(pull, out=out)

    def excess(self, values: Tensor, threshold: Tensor, out: Tensor | None = None) -> Tensor:
        """What soft thresholding takes away from `values`."""
        capped = torch.minimum(values, threshold, out=out)
        return capped if self.nonnegative else torch.maximum(capped, -threshold, out=capped)

    def bounds(self, state: State, codes: Tensor, probe: Tensor, probe_pull: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The duality gap of `codes`, the dual objective, and ½‖(probe − codes) @ atoms‖².

        The dual point is the residual of `probe`, scaled until feasible; `probe_pull` is that residual's
        correlation with the atoms. The gap is summed from small terms, so that float32 can resolve it,
        and leaves out what rounding alone explains.
        """
        penalty, rounding = state["penalty"], torch.finfo(codes.dtype).eps
        allowed = penalty + rounding * state["peak"]
        scale = 1 / self.magnitude(probe_pull).div_(allowed).amax(-1, keepdim=True).clamp_(min=1)
        on_probe, on_codes = dot(probe_pull, probe), dot(probe_pull, codes)
        overlap = state["energy"] - dot(state["pull"], probe)
        misfit = (overlap - on_probe).clamp_(min=0)
        apart = torch.zeros_like(misfit) if probe is codes else self.gram.energy(probe - codes) / 2
        gap = apart + (1 - scale) * ((1 - scale) * misfit / 2 + on_probe - on_codes)
        gap += codes.abs().mul_(penalty).sum(-1, keepdim=True) - scale * on_codes - rounding * state["energy"]
        return gap, (scale * (overlap - scale * misfit / 2)).clamp_(min=0), apart

    def solve(self, *stages: Callable[["Problem"], Stage]) -> SparseCode:
        """`run`, with the caller's axes and scale."""
        return self.layout.result(self.run(*stages))

    def run(self, *stages: Callable[["Problem"], Stage]) -> SparseCode:
        """Run solvers in turn, each on the frames that the last one left unfinished."""
        frames, atoms = self.layout.frames, self.layout.atoms
        level = torch.where(self.layout.peaks > 0, self.layout.peaks, 1).to(frames)
        # Zero is optimal wherever no atom is pulled harder than its penalty.
        answers = inner(frames, atoms).contiguous()
        pending = (answers if self.nonnegative else answers.abs_()).sub_(self.penalty).amax(-1) > 0

        def start(stage: Stage, rows: Tensor) -> State:
            own_level = take(level, rows)
            own = take(frames, rows) / own_level
            state = {
                "pull": inner(own, atoms),
                "penalty": take(self.penalty, rows).div_(own_level).clamp_(max=HEAVIEST),
                "energy": dot(own, own),
            }
            state["peak"] = state["pull"].abs().amax(-1, keepdim=True).clamp_(min=tiny(own))
            return state | stage.prepare(state, None if self.initial is None else take(self.initial, rows) / own_level)

        spent = torch.zeros_like(pending, dtype=torch.long)
        answers.zero_()
        for make in stages:
            taken = pending.clone()
            if isinstance(make, Retry):
                taken[pending] = make.takes(answers[pending], spent[pending])
            if taken.any():
                stage = make(self)
                result = run_rounds(
                    partial(start, stage),
                    stage.advance,
                    answers,
                    taken,
                    max_iter=stage.max_iter,
                    stride=stage.stride,
                    capacity=stage.capacity,
                    refill=stage.refill,
                )
                pending, spent = pending & ~(taken & result.converged), spent + result.iterations
        answers.mul_(level)
        if self.light:
            pending |= self._unresolved(answers)
        return SparseCode(answers.to(self.dtype), ~pending, spent)

    def _unresolved(self, codes: Tensor) -> Tensor:
        """The frames whose penalty is lost in rounding, so that any codes which fit them pass for the sparsest."""
        frames, atoms = self.layout.frames, self.layout.atoms
        level = frames.norm(dim=-1, keepdim=True) * atoms.norm(dim=-1).amax(-1)[:, None, None]
        lost = ((self.penalty > 0) & (self.penalty < RESOLUTION * level)).any(-1)
        if not lost.any():
            return lost
        left = frames - codes @ atoms
        objective = dot(left, left) / 2 + dot(codes.abs(), self.penalty)
        return lost & (objective < RESOLUTION * dot(frames, frames))[..., 0]
