"""Separate frames of a mixture by one linear programme over all sources' dictionaries (the paper's §4)."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from sepkit.solvers import Prepared, Pursuit, basis_pursuit


@dataclass(frozen=True)
class Programme:
    """Minimise ‖codes‖₁ subject to frame = Σⱼ codesⱼ @ (mixing column j ⊗ dictionary j). Differentiable.

    The solver's set-up is kept from call to call.

    Attributes:
        mixing: (n_channels, n_sources).
        dictionaries: Each (n_atoms, frame_size).
    """

    mixing: Tensor
    dictionaries: list[Tensor]

    @cached_property
    def _atoms(self) -> Prepared:
        # A source costs the same whatever the scale of its column.
        pairs = zip((self.mixing / self.mixing.norm(dim=0)).T, self.dictionaries, strict=True)
        return Prepared(torch.cat([(column[:, None] * own[:, None]).flatten(1) for column, own in pairs]))

    def separate(
        self, frames: Tensor, *, tol: float, smoothing: float = 0.0, noise: float = 0.0
    ) -> tuple[Tensor, Pursuit]:
        """The (n_sources, n_frames, frame_size) sources, and how each frame's programme ended.

        Args:
            frames: (n_channels, n_frames, frame_size).
            tol, smoothing, noise: As for `basis_pursuit`.
        """
        found = basis_pursuit(frames.transpose(0, 1).flatten(1), self._atoms, tol=tol, smoothing=smoothing, noise=noise)
        codes = found.codes.split([len(own) for own in self.dictionaries], -1)
        sources = torch.stack([part @ own for part, own in zip(codes, self.dictionaries, strict=True)])
        return sources / self.mixing.norm(dim=0)[:, None, None], found
