"""Sparse coders, batched over frames and dictionaries, for the CPU and CUDA."""

from sepkit.solvers.greedy import debias, omp
from sepkit.solvers.l1.lasso import Coder, lasso, rough_lasso
from sepkit.solvers.l1.proximal import fista, ista
from sepkit.solvers.linear_programme.pursuit import Pursuit, Status, basis_pursuit
from sepkit.solvers.prepared import Prepared
from sepkit.solvers.result import SparseCode

CODERS: dict[str, Coder] = {"auto": lasso, "ista": ista, "fista": fista}
LEARNING_CODERS: dict[str, Coder] = CODERS | {"auto": rough_lasso}

__all__ = [
    "CODERS",
    "LEARNING_CODERS",
    "Coder",
    "Prepared",
    "Pursuit",
    "SparseCode",
    "Status",
    "basis_pursuit",
    "debias",
    "fista",
    "ista",
    "lasso",
    "omp",
    "rough_lasso",
]
