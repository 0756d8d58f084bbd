"""Sparse coders, batched over frames and dictionaries, for the CPU and CUDA."""

from sepkit.solvers.greedy import debias, omp
from sepkit.solvers.lasso import Coder, lasso
from sepkit.solvers.linear_programme import Pursuit, Status, basis_pursuit
from sepkit.solvers.proximal import fista, ista
from sepkit.solvers.result import SparseCode

CODERS: dict[str, Coder] = {"auto": lasso, "ista": ista, "fista": fista}

__all__ = [
    "CODERS",
    "Coder",
    "Pursuit",
    "SparseCode",
    "Status",
    "basis_pursuit",
    "debias",
    "fista",
    "ista",
    "lasso",
    "omp",
]
