"""A dictionary's Gram matrix, stored in the form that is cheapest to apply and invert."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sepkit.dsp.products import inner
from sepkit.dsp.tensors import gaussian, generator, tiny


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
        thin: Whether `basis` spans every frame's inner products with the atoms.
    """

    bulk: Tensor
    values: Tensor
    basis: Tensor
    columns: Tensor
    thin: bool

    @classmethod
    def of(cls, atoms: Tensor) -> Gram:
        n_atoms, size = atoms.shape[-2:]
        exact, eps = atoms.double(), torch.finfo(atoms.dtype).eps
        # With fewer than twice as many atoms as samples, most eigenvalues may be one and the same.
        common = _common_spectrum(exact @ exact.mT, 8 * eps) if n_atoms < 2 * size else None
        bulk, values, basis = common or _thin_spectrum(exact)
        basis = basis.to(atoms.dtype)
        bulk, values = bulk[:, None].to(atoms), values[:, None].to(atoms)
        return cls(bulk, values, basis.contiguous(), basis.mT.contiguous(), common is None)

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


def _thin_spectrum(atoms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A bulk of zero, and the other eigenvalues with their vectors, from the smaller of the two products."""
    wide = atoms.shape[-2] > atoms.shape[-1]
    values, vectors = torch.linalg.eigh(atoms.mT @ atoms if wide else atoms @ atoms.mT)
    values = values * (values > 1e-14 * values[:, -1:])
    basis = (atoms @ vectors).mT * torch.where(values > 0, values.rsqrt(), 0)[..., None] if wide else vectors.mT
    return torch.zeros_like(values[:, :1]), values, basis


def _common_spectrum(gram: Tensor, rounding: float) -> tuple[Tensor, Tensor, Tensor] | None:
    """If most atoms are orthonormal: their energy, and the eigenvalues that differ from it, with their vectors.

    Where those are very few, a random sketch finds them (Halko et al. 2011).
    """
    size = gram.shape[-1]
    bulk = gram.diagonal(dim1=-2, dim2=-1).median(-1, keepdim=True).values
    rest = gram - bulk.expand(-1, size).diag_embed()
    if not ((rest.abs() < rounding * bulk[..., None]).count_nonzero((1, 2)) > size**2 // 4).all():
        return None
    span = torch.linalg.qr(rest @ gaussian((size, -(-size // 4)), generator(0), gram)).Q
    inside = span.mT @ rest @ span
    if ((rest - span @ inside @ span.mT).norm(dim=(1, 2)) < rounding * size**0.5 * bulk[:, 0]).all():
        shifts, vectors = torch.linalg.eigh(inside)
        vectors = span @ vectors
    else:
        shifts, vectors = torch.linalg.eigh(rest)
    apart = shifts.abs() > rounding * (bulk + shifts[:, -1:])
    order = (~apart).argsort(dim=-1, stable=True)[:, : max(1, int(apart.sum(-1).max()))]
    return bulk, (bulk + shifts.gather(-1, order)).clamp(min=0), vectors.mT.take_along_dim(order[..., None], -2)
