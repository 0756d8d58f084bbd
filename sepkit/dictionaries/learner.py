"""What the dictionary learners share: their first atoms, their minibatches and their progress record."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from sepkit.dsp.tensors import gaussian, generator, shuffled, unit


@dataclass(frozen=True)
class Progress:
    """One step of learning. Its tensors stay on the device, so that reading them is the caller's choice.

    Attributes:
        step: Steps taken so far.
        loss: The minibatch's mean objective before the step.
        errors: (..., n_frames) norm of what the codes left of each frame.
    """

    step: int
    loss: Tensor
    errors: Tensor


def first_atoms(frames: Tensor, n_atoms: int, seed: int = 0) -> Tensor:
    """Atoms drawn from (..., n_frames, frame_size) frames. Noise tells repeats apart, and stands in for silence."""
    stream = generator(seed)
    order = shuffled(max(n_atoms, frames.shape[-2]), stream, frames)[:n_atoms] % frames.shape[-2]
    atoms = unit(frames[..., order, :])
    return unit(atoms + 0.05 * unit(gaussian(tuple(atoms.shape), stream, atoms)))


def minibatches(frames: Tensor, size: int, steps: range, seed: int = 0) -> Iterator[Tensor]:
    """Random subsets of the frames. Each depends only on the seed and its step, so a run can resume."""
    for step in steps:
        yield frames.index_select(-2, shuffled(frames.shape[-2], generator(seed * 1_000_003 + step), frames)[:size])


def clip_norms(atoms: Tensor) -> Tensor:
    """Project each atom onto the unit ball, in place."""
    return atoms.div_(torch.linalg.vector_norm(atoms, dim=-1, keepdim=True).clamp_(min=1))
