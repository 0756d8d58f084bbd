"""Minibatch online dictionary learning (Mairal, Bach, Ponce and Sapiro 2010)."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dictionaries.learner import Progress, clip_norms
from sepkit.dsp.products import inner
from sepkit.dsp.tensors import indices, tiny, unit
from sepkit.solvers import Coder, rough_lasso

ATOM_STEPS = 6
SPARSE_SHARE = 0.1
"""Of a matrix's entries that are not zero, below which a product over those alone is faster."""
PATIENCE = 5
"""Steps for which a new atom is safe from being redrawn."""


@dataclass
class OnlineState:
    """All that the learner remembers; saving these tensors lets it resume. None grows with the data.

    Attributes:
        atoms: (..., n_atoms, frame_size). Leading axes hold dictionaries that are learned side by side.
        code_moments: (..., n_atoms, n_atoms) running mean of codesᵀ codes.
        frame_moments: (..., n_atoms, frame_size) running mean of codesᵀ frames.
        ages: (..., n_atoms) steps since each atom was drawn.
        step: Steps taken.
    """

    atoms: Tensor
    code_moments: Tensor
    frame_moments: Tensor
    ages: Tensor
    step: int = 0

    @classmethod
    def of(cls, atoms: Tensor) -> OnlineState:
        moments = atoms.new_zeros(*atoms.shape[:-1], atoms.shape[-2])
        return cls(clip_norms(atoms.clone()), moments, torch.zeros_like(atoms), atoms.new_zeros(atoms.shape[:-1]))


@torch.no_grad()
def learn_online(
    batches: Iterable[Tensor],
    state: OnlineState,
    *,
    penalty: float,
    solver: Coder = rough_lasso,
    forgetting: float = 10.0,
    tol: float = 0.05,
    sparse: bool = False,
) -> Iterator[Progress]:
    """Minimise the mean of ½‖frame − codes @ atoms‖² + penalty·‖codes‖₁ over atoms of norm at most 1.

    Args:
        batches: (..., n_frames, frame_size) minibatches, from any source and in any number.
        state: Updated in place at each step.
        penalty: The weight of the ℓ1 norm.
        solver: The sparse coder.
        forgetting: At step t the past keeps the weight (1 − 1/t) to this power. 1 is the plain mean.
        tol: The coder's tolerance; rough codes teach as well as exact ones.
        sparse: Skip the pairs of atoms that were never used together, if most are such. It makes the host wait.
    """
    for frames in batches:
        codes = solver(frames, state.atoms, penalty=penalty, tol=tol).codes
        residual = frames - inner(codes, state.atoms.mT)
        errors = residual.norm(dim=-1)
        state.step += 1
        fresh, across = 1 - (1 - 1 / state.step) ** forgetting, codes.mT / frames.shape[-2]
        state.code_moments.lerp_(across @ codes, fresh)
        state.frame_moments.lerp_(across @ frames, fresh)
        _improve_atoms(state, sparse)
        _redraw_dead_atoms(state, residual, errors)
        yield Progress(state.step, (errors.square() / 2 + penalty * codes.abs().sum(-1)).mean(), errors)


def _improve_atoms(state: OnlineState, sparse: bool) -> None:
    """Descend the surrogate with all atoms at once, where the paper visits them one by one.

    Each atom's step comes from a diagonal bound on the moments (Gershgorin), so no step can overshoot.
    """
    moments = state.code_moments
    scale = moments.diagonal(dim1=-2, dim2=-1).sqrt().clamp(min=tiny(moments))[..., None]
    step = 1 / ((moments.abs() @ (1 / scale)) * scale).clamp(min=tiny(moments))
    mixing, target = moments * -step, state.frame_moments * step
    mixing.diagonal(dim1=-2, dim2=-1).add_(1)
    atoms = ahead = state.atoms
    mix = _product_with(mixing, sparse)
    for count in range(ATOM_STEPS):
        moved = clip_norms(mix(ahead).add_(target))
        atoms, ahead = moved, torch.lerp(atoms, moved, 1 + count / (count + 3))
    state.atoms = atoms


def _product_with(matrix: Tensor, sparse: bool) -> Callable[[Tensor], Tensor]:
    """The function `matrix @ rows`."""
    if not (sparse and matrix.ndim == 2 and matrix.count_nonzero() < SPARSE_SHARE * matrix.numel()):
        return lambda rows: inner(matrix, rows.mT)
    row, column = matrix.nonzero().T.contiguous()
    starts, weights = torch.searchsorted(row, indices(len(matrix), row)), matrix[row, column]
    return lambda rows: functional.embedding_bag(column, rows, starts, mode="sum", per_sample_weights=weights)


def _redraw_dead_atoms(state: OnlineState, residual: Tensor, errors: Tensor) -> None:
    """Replace atoms that no frame uses by the worst residuals, one each, without waiting for the device."""
    state.ages += 1
    usage = state.code_moments.diagonal(dim1=-2, dim2=-1)
    dead = (usage <= 1e-4 * usage.mean(-1, keepdim=True)) & (state.ages >= PATIENCE)
    turn = dead.cumsum(-1) - 1
    source = errors.argsort(-1, descending=True).gather(-1, turn.clamp(0, errors.shape[-1] - 1))
    dead &= (turn < errors.shape[-1]) & (errors.gather(-1, source) > 0)
    state.atoms = torch.where(dead[..., None], unit(residual.take_along_dim(source[..., None], -2)), state.atoms)
    alive = ~dead
    state.code_moments *= alive[..., None] & alive[..., None, :]
    state.frame_moments *= alive[..., None]
    state.ages *= alive
