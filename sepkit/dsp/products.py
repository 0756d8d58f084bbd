"""Matrix products by the fastest route that the device has."""

import torch
from torch import Tensor

LARGE_PRODUCT = 6_000_000
"""Multiplications. oneDNN first generates code for each new shape, which a smaller product would not repay."""
_LINEAR = getattr(torch.ops.mkldnn, "_linear_pointwise", None)


def inner(rows: Tensor, others: Tensor) -> Tensor:
    """`rows @ others.mT`.

    On the CPU a large float32 product goes to oneDNN, which uses AVX-512 on every maker's processors, where MKL does
    so only on Intel's. The operator is the one that torch's compiler calls, and it has no derivative.
    """
    n_others, size = others.shape[-2:]
    shared = others.numel() == n_others * size and rows.ndim >= others.ndim
    large = rows.is_cpu and rows.dtype == others.dtype == torch.float32 and rows.numel() * n_others > LARGE_PRODUCT
    if not (_LINEAR and shared and large) or (torch.is_grad_enabled() and (rows.requires_grad or others.requires_grad)):
        return rows @ others.mT
    matrix = others.reshape(n_others, size)
    return _LINEAR(rows, matrix if matrix.T.is_contiguous() else matrix.contiguous(), None, "none", [], "")
