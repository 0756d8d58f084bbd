"""The choice between the lasso's solvers."""

from functools import partial

from sepkit.solvers.l1.active_set import MOST_ATOMS, active_set, carry_on, suits
from sepkit.solvers.l1.admm import admm
from sepkit.solvers.l1.problem import Problem
from sepkit.solvers.result import SparseCode

FEW_DENSE = 32
"""Frames. The active set solves this many very dense ones in the time that ADMM takes to set up and run at all."""


def fastest(problem: Problem, max_iter: int) -> SparseCode:
    """On the CPU an active set, and ADMM for the frames on which that gives up. On other devices, ADMM."""
    if not suits(problem):
        return admm(problem, max_iter)
    found = active_set(problem, max_iter)
    if 0 < (~found.converged).sum() <= FEW_DENSE:
        found = carry_on(problem, found, ~found.converged, partial(active_set, foreseen=MOST_ATOMS), max_iter)
    return carry_on(problem, found, ~found.converged, admm, max_iter)
