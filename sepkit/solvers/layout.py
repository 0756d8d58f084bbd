"""Check a solver's arguments, and fold their leading axes into one."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sepkit.errors import InputError, require
from sepkit.solvers.result import SparseCode


@dataclass(frozen=True)
class Layout:
    """Frames as (n_groups, n_frames, frame_size), where each group has one dictionary.

    Frames that share a dictionary form a single group, so that they share its matrix products.
    """

    frames: Tensor
    atoms: Tensor
    shape: tuple[int, ...]

    @classmethod
    def of(cls, frames: Tensor, atoms: Tensor) -> "Layout":
        frames = torch.as_tensor(frames, device=getattr(frames, "device", "cpu"))
        require(
            frames.dtype in (torch.float32, torch.float64), f"frames must be float32 or float64, not {frames.dtype}"
        )
        atoms = torch.as_tensor(atoms, dtype=frames.dtype, device=frames.device)
        shapes = f"frames have shape {tuple(frames.shape)} and atoms {tuple(atoms.shape)}"
        require(frames.ndim >= 1 and atoms.ndim >= 2 and atoms.numel(), f"{shapes}; atoms are the rows of a matrix")
        require(frames.shape[-1] == atoms.shape[-1], f"{shapes}; their last axes must be equal")
        require(atoms.detach().sum().isfinite(), "atoms contain NaN or infinity")
        require(frames.detach().sum().isfinite(), "frames contain NaN or infinity")
        size, n_atoms = frames.shape[-1], atoms.shape[-2]
        if atoms.ndim == 2:
            return cls(frames.reshape(1, -1, size), atoms[None], tuple(frames.shape[:-1]))
        frames = torch.atleast_2d(frames)
        try:
            lead = np.broadcast_shapes(frames.shape[:-2], atoms.shape[:-2])
        except ValueError:
            raise InputError(f"{shapes}; their leading axes do not broadcast") from None
        n_groups, n_frames = math.prod(lead), frames.shape[-2]
        return cls(
            frames.expand(*lead, n_frames, size).reshape(n_groups, n_frames, size),
            atoms.expand(*lead, n_atoms, size).reshape(n_groups, n_atoms, size),
            (*lead, n_frames),
        )

    def fold(self, given: Tensor | float, name: str) -> Tensor:
        """Broadcast against the codes, as (n_groups, n_frames, 1 or n_atoms)."""
        values = torch.atleast_1d(torch.as_tensor(given, dtype=self.frames.dtype, device=self.frames.device))
        require(values.isfinite().all(), f"{name} contains NaN or infinity")
        full, width = (*self.shape, self.atoms.shape[1]), values.shape[-1]
        try:
            values.expand(full)
        except RuntimeError:
            raise InputError(f"{name} has shape {tuple(values.shape)}, but the codes have shape {full}") from None
        return values.expand(*self.shape, width).reshape(*self.frames.shape[:2], width)

    def unfold(self, values: Tensor) -> Tensor:
        """Give a (n_groups, n_frames, ...) tensor the caller's leading axes."""
        return values.reshape((*self.shape, *values.shape[2:]))

    def result(self, folded: SparseCode) -> SparseCode:
        return SparseCode(*map(self.unfold, (folded.codes, folded.converged, folded.iterations)))
