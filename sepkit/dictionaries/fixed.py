"""Dictionaries that need no learning. Atoms are rows."""

import torch
from torch import Tensor

from sepkit.dsp.framing import cut_at, sine_window
from sepkit.dsp.tensors import ramp, unit


def dct(size: int, like: Tensor) -> Tensor:
    """The orthonormal DCT-II basis."""
    place = ramp(size, like).double()
    return unit(torch.cos(place[:, None] * (place + 0.5) * (torch.pi / size))).to(like)


def identity(size: int, like: Tensor) -> Tensor:
    return torch.eye(size, dtype=like.dtype, device=like.device)


def shifts(waves: Tensor, starts: Tensor, size: int) -> Tensor:
    """(n_kinds, n_starts, n_channels · size): each (n_channels, length) wave, begun at each start."""
    return cut_at(waves, -starts, size).movedim(0, 1).flatten(2)


def fourier(size: int, like: Tensor) -> Tensor:
    """(2 · size, size) sine-windowed cosines, then sines, on a grid twice as fine as the DFT's."""
    place = ramp(size, like).double()
    angle = (place[:, None] + 0.5) * (place - (size - 1) / 2) * (torch.pi / size)
    return unit(torch.cat([angle.cos(), angle.sin()]).to(like) * sine_window(size, like))


def quadrature(atoms: Tensor) -> Tensor:
    """Each atom with every frequency turned by a quarter period (its Hilbert transform)."""
    size = atoms.shape[-1]
    return torch.fft.irfft(torch.fft.rfft(atoms, 2 * size) * -1j)[..., :size]
