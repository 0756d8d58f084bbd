"""A dictionary's Gram matrix, stored in the form that is cheapest to apply and invert."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sepkit.kernels import inner, tiny


@dataclass(frozen=True)
class Gram:
    """`atoms @ atoms.mT = bulk·I + basis.mT @ diag(values − bulk) @ basis`, per group.

    `bulk` is the commonest eigenvalue. It is 0 for an overcomplete dictionary, which gives the thin
    (Woodbury) form, and 1 for an orthonormal basis joined by a few more atoms, as in MCA.

    Attributes:
        bulk: (n_groups, 1, 1).
        values: (n_groups, 1, rank) the other eigenvalues.
        basis: (n_groups, rank, n_atoms) their eigenvectors, as rows.
        columns: The transpose of `basis`, contiguous.
    """

    bulk: Tensor
    values: Tensor
    basis: Tensor
    columns: Tensor

    @classmethod
    def of(cls, atoms: Tensor) -> "Gram":
        n_atoms, size = atoms.shape[-2:]
        exact, eps = atoms.double(), torch.finfo(atoms.dtype).eps
        if n_atoms >= 2 * size:
            values, vectors = torch.linalg.eigh(exact.mT @ exact)
            values = values * (values > 1e-14 * values[:, -1:])
            basis = (exact @ vectors).mT * torch.where(values > 0, values.rsqrt(), 0)[..., None]
            bulk = torch.zeros_like(values[:, :1])
        else:
            values, vectors = torch.linalg.eigh(exact @ exact.mT)
            values = values.clamp(min=0)
            middle = values.median(-1, keepdim=True).values
            apart = (values - middle).abs() > 8 * eps * values[:, -1:]
            rank = max(1, int(apart.sum(-1).max()))
            order = (~apart).argsort(dim=-1, stable=True)[:, :rank]
            values, basis, bulk = values.gather(-1, order), vectors.mT.take_along_dim(order[..., None], -2), middle
        basis = basis.to(atoms.dtype)
        return cls(bulk[:, None].to(atoms), values[:, None].to(atoms), basis.contiguous(), basis.mT.contiguous())

    def mix(self, codes: Tensor, gains: Tensor) -> Tensor:
        """`codes @ basis.mT @ diag(gains) @ basis`."""
        return inner(inner(codes, self.basis).mul_(gains), self.columns)

    def apply(self, codes: Tensor) -> Tensor:
        return self.mix(codes, self.values - self.bulk).addcmul_(codes, self.bulk)

    def energy(self, codes: Tensor) -> Tensor:
        """`‖codes @ atoms‖²`, keeping the last axis."""
        along = inner(codes, self.basis).square_().mul_(self.values - self.bulk).sum(-1, keepdim=True)
        return along.addcmul_(codes.norm(dim=-1, keepdim=True).square_(), self.bulk).clamp_(min=0)

    @property
    def largest(self) -> Tensor:
        return torch.maximum(self.values.amax(-1, keepdim=True), self.bulk).clamp(min=tiny(self.bulk))
