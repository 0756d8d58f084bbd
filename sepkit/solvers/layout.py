"""Check a solver's arrays, fold their leading axes into one, and bring extreme ones to a moderate scale."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from sepkit.dsp.tensors import real_tensor
from sepkit.errors import InputError, require
from sepkit.solvers.result import SparseCode

FRAME_RANGE = 1e12
ATOM_RANGE = 1e4
"""Peaks from the reciprocal of these up to these keep the solvers' squares and products within float32."""
ATOM_SPREAD = 1e3
"""The greatest ratio of two atoms' peaks at which the Gram matrix's rounding does not hide the smaller."""
LOSS = 1e-5
"""The share of a frame's largest code that may be lost to underflow when the caller's scale is restored."""


@dataclass(frozen=True)
class Layout:
    """Frames as (n_groups, n_frames, frame_size), where each group has one dictionary.

    Frames that share a dictionary form a single group, so that they share its matrix products.

    Attributes:
        frames, atoms: In float32 or float64, and divided by the `scales`.
        shape: The caller's leading axes.
        peaks: (n_groups, n_frames, 1) of the frames.
        scales: None unless something is extreme. Then, in float64, the frames' (n_groups, n_frames or 1, 1) and
            the atoms' (n_groups, 1, n_atoms or 1).
    """

    frames: Tensor
    atoms: Tensor
    shape: tuple[int, ...]
    peaks: Tensor
    scales: tuple[Tensor, Tensor] | None = None

    @classmethod
    def of(cls, frames: Tensor, atoms: Tensor, *, each_frame: bool = True, each_atom: bool = True) -> Layout:
        """Without `each_frame` or `each_atom`, a group's frames or atoms keep their relative scales."""
        frames = floating(frames, "frames")
        atoms = real_tensor(atoms, "atoms").to(frames.device)
        frames, atoms, shape = _grouped(frames, atoms if atoms.dtype == torch.float64 else atoms.to(frames))
        peaks, heights = (x.detach().abs().amax(-1, keepdim=True) for x in (frames, atoms))
        frame_scale = peaks if each_frame or not peaks.numel() else peaks.amax(1, keepdim=True)
        tallest = heights.amax(1, keepdim=True)
        odd_frames, odd_atoms = _extreme(frame_scale, FRAME_RANGE), _extreme(tallest, ATOM_RANGE)
        if each_atom:
            odd_atoms |= ((heights > 0) & (heights < tallest / ATOM_SPREAD)).any(1, keepdim=True)
        if not (odd_frames | odd_atoms).any() and peaks.numel():
            return cls(frames, atoms.to(frames), shape, peaks)
        require(heights.isfinite().all(), "atoms contain NaN or infinity")
        require(peaks.isfinite().all(), "frames contain NaN or infinity")
        atom_scale = heights if each_atom else tallest
        atom_scale = atom_scale.double().where(odd_atoms & (atom_scale > 0), 1)
        frame_scale = frame_scale.double().where(odd_frames, 1)
        frames, atoms, peaks = (x.to(frames) for x in (frames / frame_scale, atoms / atom_scale, peaks / frame_scale))
        return cls(frames, atoms, shape, peaks, (frame_scale, atom_scale.mT))

    def detached(self) -> Layout:
        return replace(self, frames=self.frames.detach(), atoms=self.atoms.detach())

    def fold(self, given: Tensor | float, name: str) -> Tensor:
        """Broadcast against the codes, as (n_groups, n_frames, 1 or n_atoms).

        Float64 stays, since what float32 cannot hold may be moderate at this layout's scale.
        """
        values = torch.atleast_1d(real_tensor(given, name)).to(self.frames.device)
        values = values if values.dtype == torch.float64 else values.to(self.frames)
        require(values.isfinite().all(), f"{name} contains NaN or infinity")
        full, width = (*self.shape, self.atoms.shape[1]), values.shape[-1]
        try:
            values.expand(full)
        except RuntimeError:
            raise InputError(f"{name} has shape {tuple(values.shape)}, but the codes have shape {full}") from None
        return values.expand(*self.shape, width).reshape(*self.frames.shape[:2], width)

    def scaled_codes(self, codes: Tensor) -> Tensor:
        """The caller's folded codes at this layout's scale."""
        return codes if self.scales is None else codes * _finite(self.scales[1] / self.scales[0])

    def scaled_penalty(self, penalty: Tensor) -> Tensor:
        """The caller's folded penalty at this layout's scale."""
        if self.scales is None:
            return penalty
        frames, atoms = self.scales
        return penalty / (frames * atoms).clamp(min=torch.finfo(frames.dtype).tiny)

    def unfold(self, values: Tensor) -> Tensor:
        """Give a (n_groups, n_frames, ...) tensor the caller's leading axes."""
        return values.reshape((*self.shape, *values.shape[2:]))

    def restored(self, codes: Tensor) -> tuple[Tensor, Tensor | None]:
        """Folded codes at the caller's scale, and for which frames their dtype can hold them (None: for all)."""
        if self.scales is None:
            return codes, None
        ratio = self.scales[0] / self.scales[1]
        answer = (codes * _finite(ratio)).to(codes)
        lost = (answer / ratio - codes).abs().where(codes != 0, 0)
        return answer, lost.amax(-1) <= LOSS * codes.abs().amax(-1)

    def result(self, folded: SparseCode) -> SparseCode:
        codes, held = self.restored(folded.codes)
        converged = folded.converged if held is None else folded.converged & held
        return SparseCode(*map(self.unfold, (codes, converged, folded.iterations)))


def floating(values: Tensor, name: str) -> Tensor:
    """As a float32 or float64 tensor. Half precision, which layers return under autocast, becomes float32."""
    values = real_tensor(values, name)
    require(values.is_floating_point(), f"{name} must be floating point, such as float32, not {values.dtype}")
    return values if values.dtype == torch.float64 else values.float()


def _grouped(frames: Tensor, atoms: Tensor) -> tuple[Tensor, Tensor, tuple[int, ...]]:
    shapes = f"frames have shape {tuple(frames.shape)} and atoms {tuple(atoms.shape)}"
    require(frames.ndim >= 1 and atoms.ndim >= 2 and atoms.numel(), f"{shapes}; atoms are the rows of a matrix")
    require(frames.shape[-1] == atoms.shape[-1], f"{shapes}; their last axes must be equal")
    size, n_atoms = frames.shape[-1], atoms.shape[-2]
    if atoms.ndim == 2:
        return frames.reshape(1, -1, size), atoms[None], tuple(frames.shape[:-1])
    frames = torch.atleast_2d(frames)
    try:
        lead = np.broadcast_shapes(frames.shape[:-2], atoms.shape[:-2])
    except ValueError:
        raise InputError(f"{shapes}; their leading axes do not broadcast") from None
    n_groups, n_frames = math.prod(lead), frames.shape[-2]
    return (
        frames.expand(*lead, n_frames, size).reshape(n_groups, n_frames, size),
        atoms.expand(*lead, n_atoms, size).reshape(n_groups, n_atoms, size),
        (*lead, n_frames),
    )


def _extreme(peaks: Tensor, limit: float) -> Tensor:
    """Out of range or NaN, but not silent."""
    return (peaks.clamp(1 / limit, limit) != peaks).logical_and_(peaks)


def _finite(ratio: Tensor) -> Tensor:
    """So that a code of zero stays zero."""
    return ratio.clamp(max=torch.finfo(ratio.dtype).max)
