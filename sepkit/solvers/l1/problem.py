"""The lasso problem as its solvers see it: normalised frames, the shrinkage and the duality gap."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from sepkit.dsp.products import inner
from sepkit.dsp.tensors import dot, tiny
from sepkit.errors import require
from sepkit.solvers.arguments import amount
from sepkit.solvers.l1.gram import Gram
from sepkit.solvers.layout import Layout
from sepkit.solvers.prepared import Prepared
from sepkit.solvers.result import SparseCode
from sepkit.solvers.rounds import Advance, State, front, run_rounds, take

PENALTY_RANGE = 1e30
"""At a layout's scale, a penalty beyond this, or below its reciprocal, acts no differently from one at it."""
HEAVIEST = 1e12
"""The same for a frame whose peak is 1."""
RESOLUTION = 1e-11
"""The least objective, as a share of a frame's energy, in which float64 still tells good codes from bad."""


type Solver = Callable[[Problem], SparseCode]
"""Gives folded codes at the layout's scale."""

type Prepare = Callable[[State, Tensor | None], State]
"""An iteration's own variables, from the problem's and any warm start."""


@dataclass(frozen=True)
class Problem:
    """min ½‖frame − codes @ atoms‖² + ‖penalty · codes‖₁ for each frame.

    `inputs` are the frames, atoms and penalty with their place in the caller's graph; the rest is detached.
    `fine_penalty` is in float64, and `light` marks the frames beside whose penalty rounding matters, if any.
    """

    layout: Layout
    prepared: Prepared
    penalty: Tensor
    initial: Tensor | None
    nonnegative: bool
    tol: float
    inputs: tuple[Tensor, Tensor, Tensor]
    fine_penalty: Tensor | None
    light: Tensor | None

    @classmethod
    def of(
        cls,
        frames: Tensor,
        atoms: Tensor | Prepared,
        penalty: Tensor | float,
        initial: Tensor | None,
        nonnegative: bool,
        tol: float,
    ) -> Problem:
        prepared = Prepared.of(atoms)
        layout, tol = Layout.of(frames, prepared.atoms), amount(tol, "tol")
        given, dtype = layout.fold(penalty, "penalty"), layout.frames.dtype
        require((given >= 0).all(), "penalty must not be negative")
        penalty = layout.scaled_penalty(given).clamp(max=PENALTY_RANGE).to(dtype)
        inputs, layout, penalty = (layout.frames, layout.atoms, penalty), layout.detached(), penalty.detach()
        level = layout.frames.norm(dim=-1) * layout.atoms.norm(dim=-1).amax(-1, keepdim=True)
        least = max(1.5 * torch.finfo(dtype).eps / max(tol, 1e-12), RESOLUTION)
        light, fine = penalty.amin(-1) < least * level, None
        if light.any():
            fine = layout.scaled_penalty(given.detach()).double()
            fine = fine.clamp(1 / PENALTY_RANGE, PENALTY_RANGE).where(given > 0, 0)
        if initial is not None:
            initial = layout.scaled_codes(layout.fold(initial, "initial").detach()).to(layout.frames)
            initial = initial.expand(-1, -1, layout.atoms.shape[1])
        return cls(layout, prepared, penalty, initial, nonnegative, tol, inputs, fine, None if fine is None else light)

    def in_float64(self) -> Problem:
        layout = replace(self.layout, frames=self.layout.frames.double(), atoms=self.layout.atoms.double())
        penalty = self.penalty.double() if self.fine_penalty is None else self.fine_penalty
        return replace(self, layout=layout, penalty=penalty, initial=_changed(self.initial, Tensor.double))

    def _with_only(self, wanted: Tensor, pick: Callable[[Tensor], Tensor]) -> Problem:
        """The frames that `pick` takes. Those among them that are not wanted become silent, which costs no steps."""
        kept = pick(wanted[..., None])
        return replace(
            self,
            layout=replace(self.layout, frames=pick(self.layout.frames) * kept, peaks=pick(self.layout.peaks)),
            penalty=pick(self.penalty),
            initial=_changed(self.initial, lambda codes: pick(codes) * kept),
            fine_penalty=_changed(self.fine_penalty, pick),
            light=None,
        )

    def form[Form](self, build: Callable[[Tensor], Form]) -> Form:
        """`build(atoms)`, worked out once for prepared atoms."""
        atoms = self.inputs[1].detach()  # in the frames' own dtype, to which float64 atoms have been rounded
        return self.prepared.form(_in_dtype, atoms, build, self.layout.atoms.dtype)

    @cached_property
    def gram(self) -> Gram:
        return self.form(Gram.of)

    def magnitude(self, pull: Tensor, out: Tensor | None = None) -> Tensor:
        """How hard each atom is pulled in a direction that its code may take."""
        return torch.clamp(pull, min=0, out=out) if self.nonnegative else torch.abs(pull, out=out)

    def floor(self, threshold: Tensor) -> Tensor | None:
        """The least that soft thresholding may take away."""
        return None if self.nonnegative else -threshold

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

    def solve(self, solver: Solver) -> SparseCode:
        """`run`, with the caller's axes and scale."""
        return self.layout.result(self.run(solver))

    def run(self, solver: Solver) -> SparseCode:
        """Frames under so light a penalty that float32's rounding would pass the tolerance are solved in float64."""
        if self.light is None:
            return solver(self)

        def finely(rest: Problem) -> SparseCode:
            found = solver(rest := rest.in_float64())
            return replace(found, converged=found.converged & ~rest._unresolved(found.codes))

        if self.layout.frames.dtype == torch.float64 or self.light.all():
            found = finely(self)
            return replace(found, codes=found.codes.to(self.layout.frames))
        return self.retried(solver(self._with_only(~self.light, lambda values: values)), self.light, finely)

    def retried(self, found: SparseCode, wanted: Tensor, solver: Solver) -> SparseCode:
        """`found`, in which the wanted frames have been solved anew. It is changed in place."""
        rows = front(wanted)
        again, own = solver(self._with_only(wanted, partial(take, rows=rows))), take(wanted, rows)
        for old, new in (
            (found.codes, again.codes.to(found.codes).where(own[..., None], take(found.codes, rows))),
            (found.converged, again.converged.where(own, take(found.converged, rows))),
            (found.iterations, again.iterations + take(found.iterations, rows)),
        ):
            old.flatten(0, 1).index_copy_(0, rows.flatten(), new.flatten(0, 1))
        return found

    def iterate(self, prepare: Prepare, advance: Advance, *, max_iter: int, stride: int) -> SparseCode:
        """Run an iteration in rounds, on frames divided by their peak, so that nothing depends on their level.

        Its state holds, per frame, `pull` (frame @ atoms.mT), `energy` (‖frame‖²), `penalty` and `peak` (max |pull|).
        """
        frames, atoms = self.layout.frames, self.layout.atoms
        level = torch.where(self.layout.peaks > 0, self.layout.peaks, 1).to(frames)
        # Zero is optimal wherever no atom is pulled harder than its penalty.
        answers = inner(frames, atoms).contiguous()
        pending = (answers if self.nonnegative else answers.abs_()).sub_(self.penalty).amax(-1) > 0

        def start(rows: Tensor) -> State:
            own_level = take(level, rows)
            own = take(frames, rows) / own_level
            state = {
                "pull": inner(own, atoms),
                "penalty": take(self.penalty, rows).div_(own_level).clamp_(max=HEAVIEST),
                "energy": dot(own, own),
            }
            state["peak"] = state["pull"].abs().amax(-1, keepdim=True).clamp_(min=tiny(own))
            return state | prepare(state, _changed(self.initial, lambda codes: take(codes, rows) / own_level))

        found = run_rounds(start, advance, answers.zero_(), pending, max_iter=max_iter, stride=stride)
        found.codes.mul_(level)
        return found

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


def _in_dtype[Form](atoms: Tensor, build: Callable[[Tensor], Form], dtype: torch.dtype) -> Form:
    return build(atoms.to(dtype))


def _changed(values: Tensor | None, change: Callable[[Tensor], Tensor]) -> Tensor | None:
    return None if values is None else change(values)
