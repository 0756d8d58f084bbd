"""A dictionary's Gram matrix, stored in the form that is cheapest to apply and invert."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sepkit.dsp.tensors import gaussian, generator, inner, tiny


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
            middle, values, vectors = _spectrum(exact @ exact.mT, 8 * eps)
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


def _spectrum(gram: Tensor, rounding: float) -> tuple[Tensor, Tensor, Tensor]:
    """The commonest eigenvalue; and, in rising order, at least those that differ from it, with their vectors.

    Where most atoms are orthonormal few differ, and a random sketch finds them (Halko et al. 2011).
    """
    size = gram.shape[-1]
    middle = gram.diagonal(dim1=-2, dim2=-1).median(-1, keepdim=True).values
    rest = gram - middle.expand(-1, size).diag_embed()
    if size >= 128 and ((rest.abs() < rounding * middle[..., None]).count_nonzero((1, 2)) > size**2 // 2).all():
        span = torch.linalg.qr(rest @ gaussian((size, size // 4), generator(0), gram)).Q
        inside = span.mT @ rest @ span
        if ((rest - span @ inside @ span.mT).norm(dim=(1, 2)) < rounding * size**0.5 * middle[:, 0]).all():
            values, vectors = torch.linalg.eigh(inside)
            return middle, (values + middle).clamp(min=0), span @ vectors
    values, vectors = torch.linalg.eigh(gram)
    return values.median(-1, keepdim=True).values.clamp(min=0), values.clamp(min=0), vectors
