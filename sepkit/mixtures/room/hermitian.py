"""Small Hermitian matrices, one for every cell of a spectrogram, held as real planes.

A matrix of size n is packed into n² real numbers: the real parts on and above the diagonal, and the imaginary
parts below it. Sums over sources or frames are then real matrix products, and an inverse is a few operations on
whole planes, which is many times faster than LAPACK on each cell.
"""

import math

import torch
from torch import Tensor

from sepkit.dsp.tensors import ramp


def packed(matrices: Tensor) -> Tensor:
    """(..., n²) from (..., n, n)."""
    return (matrices.real.triu() + matrices.imag.tril(-1)).flatten(-2)


def unpacked(numbers: Tensor) -> Tensor:
    """(..., n, n) from (..., n²)."""
    square = numbers.unflatten(-1, (math.isqrt(numbers.shape[-1]), -1))
    below = square.tril(-1)
    return torch.complex(square.triu() + square.triu(1).mT, below - below.mT)


def identity(size: int, like: Tensor) -> Tensor:
    """(n²,) the packed identity, given n²."""
    return (ramp(size, like) % (math.isqrt(size) + 1) == 0).to(like.dtype)


def probes(numbers: Tensor) -> Tensor:
    """Packed A, weighted so that its dot product with packed B is the trace of AB."""
    return numbers * (2 - identity(numbers.shape[-1], numbers))


def outer(vectors: Tensor) -> Tensor:
    """(n_bins, n², n_frames) packed xxᴴ from (n_bins, 2, n, n_frames) real and imaginary parts."""
    n_bins, _, size, n_frames = vectors.shape
    real, imaginary = vectors.unbind(1)
    products = vectors.new_empty(n_bins, size, size, n_frames)
    for k in range(size):
        x, y = real[:, k, None], imaginary[:, k, None]
        torch.mul(x, real[:, k:], out=products[:, k, k:]).addcmul_(y, imaginary[:, k:])
        if k:
            torch.mul(y, real[:, :k], out=products[:, k, :k]).addcmul_(x, imaginary[:, :k], value=-1)
    return products.flatten(1, 2)


def invert_(planes: Tensor) -> Tensor:
    """Overwrite (n_bins, n², count) positive definite matrices with their inverses, by Goodnight's (1979) sweeps.

    Returns:
        (n_bins, n, count) pivots, whose product is the determinant.
    """
    size = math.isqrt(planes.shape[1])
    entry = planes.unbind(1)
    pivots = []
    for k in range(size):
        pivots.append(entry[k * size + k].clone())
        scale = entry[k * size + k].reciprocal_()
        others = [i for i in range(size) if i != k]
        # Row i of column k is real[i] + j·sign[i]·imaginary[i].
        real = {i: entry[min(i, k) * size + max(i, k)] for i in others}
        imaginary = {i: entry[max(i, k) * size + min(i, k)] for i in others}
        sign = {i: 1 if i > k else -1 for i in others}
        for i in others:
            x, y = real[i] * scale, imaginary[i] * scale
            entry[i * size + i].addcmul_(x, real[i], value=-1).addcmul_(y, imaginary[i], value=-1)
            for j in (j for j in others if j > i):
                entry[i * size + j].addcmul_(x, real[j], value=-1).addcmul_(y, imaginary[j], value=-sign[i] * sign[j])
                entry[j * size + i].addcmul_(x, imaginary[j], value=-sign[j]).addcmul_(y, real[j], value=sign[i])
            real[i].copy_(x)
            imaginary[i].copy_(y)
        scale.neg_()
    planes.neg_()
    return torch.stack(pivots, 1)


def inverse(numbers: Tensor) -> tuple[Tensor, Tensor]:
    """The inverses of (..., n²) matrices, and the logarithms of their determinants."""
    planes = numbers.flatten(0, -2).T.double().contiguous()[None].clone()
    logs = invert_(planes).log().sum(1).view(numbers.shape[:-1])
    return planes[0].T.to(numbers.dtype).contiguous().view(numbers.shape), logs.to(numbers.dtype)


def times(planes: Tensor, vectors: Tensor) -> Tensor:
    """Ax for (n_bins, n², n_frames) matrices and (n_bins, 2, n, n_frames) vectors."""
    size = vectors.shape[2]
    square, product = planes.unflatten(1, (size, size)), torch.zeros_like(vectors)
    turned = torch.stack([-vectors[:, 1], vectors[:, 0]], 1)
    for k in range(size):
        own, own_turned = vectors[:, :, k, None], turned[:, :, k, None]
        product[:, :, : k + 1].addcmul_(square[:, None, : k + 1, k], own)
        product[:, :, :k].addcmul_(square[:, None, k, :k], own_turned, value=-1)
        product[:, :, k + 1 :].addcmul_(square[:, None, k, k + 1 :], own)
        product[:, :, k + 1 :].addcmul_(square[:, None, k + 1 :, k], own_turned)
    return product
