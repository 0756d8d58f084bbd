"""The choice between the lasso's solvers."""

from collections.abc import Callable
from functools import partial

from sepkit.solvers.l1.active_set import MOST_ATOMS, MOST_STEPS, active_set, circled
from sepkit.solvers.l1.admm import admm
from sepkit.solvers.l1.problem import Problem, Retry, Stage


def fastest(problem: Problem, max_iter: int) -> list[Callable[[Problem], Stage]]:
    """The solvers to run in turn: an active set for the frames with sparse codes, and ADMM for the others."""
    few_steps = problem.initial is not None or problem.tol > 0.01 or max_iter < 4 * MOST_STEPS
    if few_steps or problem.layout.atoms.shape[1] > MOST_ATOMS:
        return [partial(admm, max_iter=max_iter)]
    sparse = partial(active_set, max_iter=MOST_STEPS)
    exact = Retry(circled, partial(sparse, second_try=True))
    return [sparse, exact, partial(admm, max_iter=max_iter - 2 * MOST_STEPS)]
