"""What every sparse coder returns."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class SparseCode:
    """Codes, and how the search for them ended.

    Attributes:
        codes: (..., n_frames, n_atoms) coefficients; `codes @ atoms` rebuilds the frames.
        converged: (..., n_frames) whether each frame met the solver's stopping rule.
        iterations: (..., n_frames) steps spent on each frame.
    """

    codes: Tensor
    converged: Tensor
    iterations: Tensor
