"""Least squares on each frame's support, in float64, with derivatives of every order."""

from typing import Any

import torch
from torch import Tensor

from sepkit.dsp.tensors import chunk_rows, indices, tiny

LEAST_PIVOT = 1e-4
"""The sine of an atom's angle to the span of those before it, below which the support may be dependent."""
LEAST_EIGENVALUE = 1e-12
"""Relative to the largest. Copies of an atom that differ by float32's rounding fall below it."""


def refit(frames: Tensor, atoms: Tensor, penalty: Tensor | float, signs: Tensor, near: Tensor | None = None) -> Tensor:
    """Minimise ½‖frame − codes @ atoms‖² + (penalty · signs) · codes over codes that are 0 where `signs` is.

    Where the atoms in use are dependent, the answer is the one closest to `near`, or else to zero.
    """
    frames, atoms = frames.double(), atoms.double()
    if near is None:
        return solve_on(signs != 0, atoms, frames @ atoms.mT - penalty * signs)
    return near + refit(frames - near.double() @ atoms, atoms, penalty, signs)


def solve_on(used: Tensor, atoms: Tensor, right: Tensor) -> Tensor:
    """`right @ pinv(atoms @ atoms.mT)`, with each frame restricted to the atoms that it has `used`."""
    return _Solve.apply(used, atoms, right)


class _Solve(torch.autograd.Function):
    """Factorises again in the backward pass, where plain autograd would keep several matrices per frame."""

    @staticmethod
    def forward(used: Tensor, atoms: Tensor, right: Tensor) -> Tensor:
        answer = torch.zeros_like(right)
        if not (width := int(used.sum(-1).max()) if used.numel() else 0):
            return answer
        norms = atoms.norm(dim=-1, keepdim=True)
        scales = torch.where(norms > tiny(norms), 1 / norms, 0)
        directions, group = atoms * scales, indices(len(atoms), atoms)[:, None, None, None]
        gram, step = directions @ directions.mT, max(1, chunk_rows(width * width, atoms) // len(atoms))
        for own, target, out in zip(*(x.split(step, 1) for x in (used, right * scales.mT, answer)), strict=True):
            index = own.to(torch.uint8).topk(width).indices
            kept = own.gather(-1, index).to(gram)
            system = gram[group, index[..., :, None], index[..., None, :]].mul_(kept[..., None]).mul_(kept[:, :, None])
            system.diagonal(dim1=-2, dim2=-1).fill_(1)
            values = _least_norm(system, (target.gather(-1, index) * kept)[..., None])
            out.scatter_(-1, index, values[..., 0] * kept)
        return answer.mul_(scales.mT)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2], output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        used, atoms, answer = ctx.saved_tensors
        adjoint = solve_on(used, atoms, gradient)
        on_atoms = -adjoint.mT @ (answer @ atoms) - answer.mT @ (adjoint @ atoms) if ctx.needs_input_grad[1] else None
        return None, on_atoms, adjoint


def _least_norm(system: Tensor, right: Tensor) -> Tensor:
    """Solve symmetric systems with unit diagonals. A ridge would blow up what lies in a singular one's null space."""
    # Not by LU, whose batched form fails on large systems once `torch.set_num_threads` has been called.
    factor, failed = torch.linalg.cholesky_ex(system)
    values = torch.cholesky_solve(right, factor)
    singular = ((failed != 0) | ~(factor.diagonal(dim1=-2, dim2=-1).amin(-1) > LEAST_PIVOT)).nonzero(as_tuple=True)
    if len(singular[0]):
        values[singular] = torch.linalg.pinv(system[singular], rtol=LEAST_EIGENVALUE, hermitian=True) @ right[singular]
    return values
