"""The lasso by adding and dropping one atom at a time (Osborne, Presnell and Turlach 2000; Lee et al. 2007).

It is exact, and indifferent to how alike the atoms are, but a frame's cost grows with the cube of the atoms in
use, so it gives up on very dense codes. It runs on the CPU only, in the compiled `kernel`.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.products import inner
from sepkit.solvers.l1.problem import Problem
from sepkit.solvers.result import SparseCode
lazy from sepkit.solvers.l1.kernel.compilation import compiled
lazy from sepkit.solvers.l1.kernel.search import SOLVED, STUCK, Rules, code_frames
lazy from sepkit.solvers.l1.kernel.support import WIDE, new_work

LARGEST_DICTIONARY = 4096
"""Atoms. The Gram matrix of this many takes 64 MB."""
MOST_FORESEEN = 256
MOST_ATOMS = 384
"""ADMM is faster for a frame with more atoms than the first. One that was not seen to need them may use the second."""
SPARE_ATOMS = 8
"""Beyond the frame's size, for dependent atoms that rounding lets in."""
SLACK = 0.45
"""Of the tolerance. Optimality conditions that hold to a share of the penalty put the duality gap within twice that."""
ROUNDING = {torch.float32: 2.0**-23, torch.float64: 2.0**-48}
"""Of a sum. Float32's is a bare rounding, since a frame that fails by it is solved again in float64."""
WORK_PER_THREAD = 2**20
"""Frames times atoms times samples that repay starting a thread."""

_kernels: dict[torch.dtype, Callable] = {}


def suits(problem: Problem) -> bool:
    return problem.layout.atoms.is_cpu and problem.layout.atoms.shape[1] <= LARGEST_DICTIONARY


def active_set(problem: Problem, max_iter: int, foreseen: int = MOST_FORESEEN) -> SparseCode:
    """A frame that converges has a duality gap within the tolerance. The others have codes on the way there.

    A frame is given up as soon as it is seen to need more than `foreseen` atoms.
    """
    codes, steps, ends = _run_kernel(problem, max_iter, foreseen)
    found = SparseCode(codes, ends == SOLVED, steps)
    if codes.dtype == torch.float64:
        return found
    return carry_on(
        problem, found, ends == STUCK, lambda rest, steps: active_set(rest.in_float64(), steps, foreseen), max_iter
    )


def carry_on(
    problem: Problem, found: SparseCode, wanted: Tensor, solver: Callable[[Problem, int], SparseCode], max_iter: int
) -> SparseCode:
    """Hand the wanted frames to another solver, with the steps that they have left."""
    if not (wanted := wanted & (found.iterations < max_iter)).any():
        return found
    return problem.retried(found, wanted, lambda rest: solver(rest, max_iter - int(found.iterations[wanted].max())))


def _padded_grams(atoms: Tensor) -> Tensor:
    grams, spare = inner(atoms, atoms), -atoms.shape[1] % WIDE
    return (functional.pad(grams, (0, spare)) if spare else grams).contiguous()


def _run_kernel(problem: Problem, max_iter: int, foreseen: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each frame's codes, its steps and how it ended, on as many threads as torch uses."""
    frames, atoms = problem.layout.frames, problem.layout.atoms
    n_atoms, size = atoms.shape[1:]
    codes, grams = inner(frames, atoms).contiguous(), problem.form(_padded_grams)
    initial = codes[..., :0] if problem.initial is None else problem.initial
    rows, penalties, starts = (x.flatten(0, 1).contiguous().numpy() for x in (codes, problem.penalty, initial))
    most = min(n_atoms, size + SPARE_ATOMS, MOST_ATOMS)
    numbers = map(rows.dtype.type, (SLACK * min(problem.tol, 1), ROUNDING[codes.dtype], problem.nonnegative - 1))
    rules = Rules._make([*numbers, most, foreseen if most >= foreseen else n_atoms, max_iter])
    ends = np.zeros((2, len(rows)), np.int64)
    shared = rows, grams.numpy(), penalties, starts, rules, ends, np.zeros(1, np.intp)
    n_threads = max(1, min(torch.get_num_threads(), len(rows), rows.size * size // WORK_PER_THREAD))
    works = [new_work(grams.shape[-1], most, codes) for _ in range(n_threads)]
    if codes.dtype not in _kernels:
        _kernels[codes.dtype] = compiled(code_frames, *shared, works[0])
    run = partial(_kernels[codes.dtype], *shared)
    with ThreadPoolExecutor(n_threads) as pool:  # no thread outlives the call, so a process may fork afterwards
        others = pool.map(run, works[1:])
        run(works[0])
        list(others)
    steps, how = torch.from_numpy(ends).view(2, *codes.shape[:2])
    return codes, steps, how
