"""The choice between the lasso's solvers."""

from sepkit.solvers.l1.active_set import active_set, carry_on, suits
from sepkit.solvers.l1.admm import admm
from sepkit.solvers.l1.problem import Problem
from sepkit.solvers.result import SparseCode


def fastest(problem: Problem, max_iter: int) -> SparseCode:
    """On the CPU an active set, and ADMM for the frames on which that gives up. On other devices, ADMM."""
    if not suits(problem):
        return admm(problem, max_iter)
    found = active_set(problem, max_iter)
    return carry_on(problem, found, ~found.converged, admm, max_iter)
