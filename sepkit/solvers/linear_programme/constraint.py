"""The linear programme's equality constraint, in the form that is cheapest to apply and factorise."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from sepkit.dsp.products import inner
from sepkit.dsp.tensors import dot, indices, tiny, unit

MOST_CHANNELS = 8
KRONECKER_CONDITION = 1e4
LARGEST_TABLE = 2**22


@dataclass(frozen=True)
class Constraint:
    """`codes @ atoms = frame`, with `atoms` a stack of blocks `column ⊗ dictionary`.

    A mixture's atoms have that form, which makes the normal matrix several times cheaper. Any other matrix
    is one block, whitened so that its conditioning and rank do not matter.

    Attributes:
        columns: (n_blocks, n_channels) mixing columns.
        blocks: Each (n_groups, n_atoms of the block, size).
        transform: (n_groups, frame_size, frame_size), which maps frames to this form's right-hand sides.
        inverse: Of the same shape: the inverse of `atoms.mT @ atoms` in this form.
        missing: (n_groups, frame_size, frame_size) projector onto what no code can reach.
        idle: (n_groups, 1, frame_size) is 1 for equations that have no atoms.
    """

    columns: Tensor
    blocks: list[Tensor]
    transform: Tensor
    inverse: Tensor
    missing: Tensor
    idle: Tensor

    @classmethod
    def of(cls, atoms: Tensor, dtype: torch.dtype = torch.float64) -> Constraint:
        rounding, exact = torch.finfo(atoms.dtype).eps, atoms.double()
        values, vectors = torch.linalg.eigh(exact.mT @ exact)
        values = values.clamp(min=0).sqrt()
        sound = bool((values[:, 0] * KRONECKER_CONDITION > values[:, -1]).all())
        if not sound:  # squaring the matrix has lost its small singular values
            padded = torch.cat([exact, torch.zeros_like(vectors)], 1)
            _, values, vectors = torch.linalg.svd(padded, full_matrices=False)
            vectors = vectors.mT
        idle = (values <= max(4 * rounding, 1e-12) * values.amax(-1, keepdim=True))[:, None]
        whitener = vectors * torch.where(idle, 0, 1 / values[:, None])
        identity = torch.eye(atoms.shape[-1], dtype=exact.dtype, device=atoms.device)[None]
        factors = _kronecker_blocks(exact[0], rounding) if sound and len(atoms) == 1 else None
        columns, blocks = factors or (exact.new_ones(1, 1), [exact @ whitener])
        transform, inverse = (identity, whitener @ whitener.mT) if factors else (whitener, identity)
        missing = (vectors * idle) @ vectors.mT
        return cls(
            columns.to(dtype), [x.to(dtype) for x in blocks], transform, inverse.to(dtype), missing, idle.to(dtype)
        )

    def _split(self, codes: Tensor) -> zip:
        return zip(codes.split([block.shape[1] for block in self.blocks], -1), self.blocks, strict=True)

    @cached_property
    def _transposes(self) -> list[Tensor]:
        return [block.mT.contiguous() for block in self.blocks]

    def synthesize(self, codes: Tensor) -> Tensor:
        """`codes @ atoms`."""
        parts = [inner(part, own) for (part, _), own in zip(self._split(codes), self._transposes, strict=True)]
        if self.columns.numel() == 1:
            return parts[0]
        return torch.tensordot(self.columns.T, torch.stack(parts), 1).permute(1, 2, 0, 3).flatten(-2)

    def analyze(self, frames: Tensor) -> Tensor:
        """`frames @ atoms.mT`."""
        if self.columns.numel() == 1:
            return inner(frames, self.blocks[0])
        beams = torch.tensordot(self.columns, frames.unflatten(-1, (self.columns.shape[1], -1)), ([1], [2]))
        return torch.cat([inner(beam, block) for beam, block in zip(beams, self.blocks, strict=True)], -1)

    def precondition(self, frames: Tensor) -> Tensor:
        """`frames @ inverse(atoms.mT @ atoms)`."""
        return inner(frames, self.inverse) if self.columns.numel() > 1 else frames

    def least_norm(self, frames: Tensor) -> Tensor:
        """The shortest codes that synthesize these right-hand sides."""
        return self.analyze(self.precondition(frames))

    def solve_roughly(self, scales: Tensor, right: Tensor, steps: int = 30) -> Tensor:
        """Solve with `atoms.mT @ diag(scales) @ atoms` by conjugate gradients, which need no matrix per frame."""
        level = right.abs().amax(-1, keepdim=True)  # so that the floors below are far under a faint gradient too
        right = right / level.where(level > 0, 1)
        answer, direction, before = torch.zeros_like(right), torch.zeros_like(right), torch.ones_like(right[..., :1])
        scales = scales + 1e-3 * scales.mean(-1, keepdim=True)
        for _ in range(steps):
            guess = self.precondition(right)
            size = dot(guess, right) + tiny(right)
            direction, before = guess.addcmul(direction, size / before), size
            image = self.synthesize(scales * self.analyze(direction))
            length = size / (dot(direction, image) + tiny(right))
            answer, right = answer.addcmul(direction, length), right.addcmul(image, -length)
        return answer * level

    @cached_property
    def _tables(self) -> tuple[list[Tensor], Tensor] | None:
        """Each atom's outer product, packed as a triangle; and where the normal matrix finds its entries."""
        size, n_channels = self.blocks[0].shape[-1], self.columns.shape[1]
        if sum(block.numel() for block in self.blocks) * size > 2 * LARGEST_TABLE:
            return None
        rows, columns = torch.tril_indices(size, size, device=self.columns.device)
        place = rows.new_empty(size, size)
        place[rows, columns] = place[columns, rows] = indices(len(rows), rows)
        pairs = indices(n_channels**2, rows).view(n_channels, 1, n_channels, 1) * len(rows)
        tables = [block.mT.index_select(1, rows).mul_(block.mT.index_select(1, columns)).mT for block in self.blocks]
        return tables, (pairs + place[:, None]).flatten()

    def normal(self, scales: Tensor) -> Tensor:
        """`atoms.mT @ diag(scales) @ atoms`, per frame."""
        pairs, size = self.columns[:, :, None] * self.columns[:, None], self.inverse.shape[-1]
        if self._tables:  # one large product for all frames, and half the arithmetic
            tables, place = self._tables
            parts = [part @ table for (part, _), table in zip(self._split(scales), tables, strict=True)]
            packed = (pairs.flatten(1).T @ torch.stack(parts, -2)).flatten(-2) if pairs.numel() > 1 else parts[0]
            return packed.gather(-1, place.expand(*packed.shape[:2], -1)).unflatten(-1, (size, size))
        parts = []
        for part, block in self._split(scales):
            weighted = part[:, :, None] * block.mT.contiguous()[:, None]
            parts.append((weighted.flatten(1, 2) @ block).unflatten(1, (scales.shape[1], -1)))
        if pairs.numel() == 1:
            return parts[0]
        normal = torch.tensordot(pairs, torch.stack(parts), ([0], [0])).permute(2, 3, 0, 4, 1, 5)
        return normal.flatten(-2).flatten(2, 3)

    def factor(self, scales: Tensor, ridge: Tensor | float) -> Tensor:
        """Cholesky factors of the `normal` matrices; NaN where there is none."""
        normal = self.normal(scales)
        diagonal = normal.diagonal(dim1=-2, dim2=-1)
        diagonal += ridge * diagonal.amax(-1, keepdim=True) + self.idle
        factor, failed = torch.linalg.cholesky_ex(normal.mT, upper=True)  # faster than the lower one
        factor[..., 0, 0].masked_fill_(failed != 0, torch.nan)
        return factor.mT


def solve(factor: Tensor, right: Tensor) -> Tensor:
    """Solve with Cholesky factors; two triangular solves spare the copy that `cholesky_solve` makes."""
    half = torch.linalg.solve_triangular(factor, right[..., None], upper=False)
    return torch.linalg.solve_triangular(factor.mT, half, upper=True)[..., 0]


def _kronecker_blocks(atoms: Tensor, rounding: float) -> tuple[Tensor, list[Tensor]] | None:
    """Write the atoms as a few runs of `column ⊗ atom`, if they are."""
    for n_channels in (n for n in range(MOST_CHANNELS, 1, -1) if atoms.shape[-1] % n == 0):
        grid = atoms.unflatten(-1, (n_channels, -1))
        loudest = grid.square().sum(1).argmax(-1)
        columns = unit(grid.take_along_dim(loudest[:, None, None], -1)[..., 0])
        turned = (columns[1:] * columns[:-1]).sum(-1).abs() < 1 - 1e-9
        starts = [0, *(turned.nonzero()[:, 0] + 1).tolist()]
        if len(starts) > 4 * n_channels:
            continue
        runs = grid.tensor_split(starts[1:])
        blocks = [columns[first] @ run for first, run in zip(starts, runs, strict=True)]
        rebuilt = torch.cat(
            [torch.kron(columns[first][None], block) for first, block in zip(starts, blocks, strict=True)]
        )
        if (rebuilt - atoms).norm() <= 16 * rounding * atoms.norm():
            return columns[starts], [block[None] for block in blocks]
    return None
