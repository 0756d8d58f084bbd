"""The learning rule of Lewicki and Sejnowski (2000), eq. 5 of the reduced-dictionary paper."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from sepkit.dictionaries.learner import Progress
from sepkit.solvers import basis_pursuit


@dataclass
class LewickiState:
    """(..., n_atoms, frame_size) atoms, whose lengths carry their source's scale, and the steps taken."""

    atoms: Tensor
    step: int = 0


@torch.no_grad()
def learn_lewicki(
    batches: Iterable[Tensor], state: LewickiState, *, rate: float = 0.1, sharpness: float = 10.0, tol: float = 0.05
) -> Iterator[Progress]:
    """Raise the likelihood of frames = codes @ atoms under independent Laplacian codes.

    With the basis vectors as the columns of A, and s the most probable codes (a linear programme):

        ΔA = −A (φ(s) sᵀ + I),    φ(s) = ∂ log P(s) / ∂s ≈ −tanh(sharpness · s)

    Args:
        batches: (..., n_frames, frame_size) minibatches. Frames of about unit variance per sample suit the prior.
        state: Updated in place at each step.
        rate: The step size, which is lowered wherever a step would change the atoms too much.
        sharpness: How closely the score function follows the sign.
        tol: The linear programme's tolerance.
    """
    for frames in batches:
        codes = basis_pursuit(frames, state.atoms, tol=tol).codes
        errors = (frames - codes @ state.atoms).norm(dim=-1)
        moments = codes.mT @ torch.tanh(sharpness * codes) / frames.shape[-2]
        change = moments @ state.atoms - state.atoms
        relative = change.norm(dim=-1, keepdim=True) / state.atoms.norm(dim=-1, keepdim=True)
        state.atoms = state.atoms + rate * change / relative.nan_to_num(0).clamp(min=1)
        state.step += 1
        yield Progress(state.step, (codes.abs() * state.atoms.norm(dim=-1)[..., None, :]).sum(-1).mean(), errors)
