"""`lasso` and `omp` beside SPAMS and scikit-learn."""

import spams
from common import music, speech, timed
from sklearn.decomposition import sparse_encode
from sklearn.linear_model import orthogonal_mp_gram

from races import (
    HEADER,
    THREADS,
    aim,
    columns,
    learned_problem,
    median_and_worst,
    objective,
    pulse_problem,
    race,
    spams_lasso,
    voices,
)
from sepkit.solvers import lasso, omp

__all__ = ["HEADER", "rows"]


def lasso_races(name, frames, atoms, penalty, targets):
    """Against SPAMS; and against scikit-learn, if there is a second target."""
    given = columns(frames), columns(atoms)
    theirs, exact = timed(lambda: spams_lasso(*given, penalty), 3)
    ours, result = timed(lambda: lasso(frames, atoms, penalty=penalty), 3)
    exact = exact.toarray().T
    excess = objective(frames, atoms, result.codes, penalty) / objective(frames, atoms, exact, penalty) - 1
    work = f"`lasso`, {name}, {len(frames)} frames, {(exact != 0).sum(1).mean():.0f} non-zeros"
    found = [race(work, ours, "SPAMS", theirs, targets[0], f"objective {excess:+.0e}")]
    if targets[1:]:
        theirs = 10 * descent_time(frames[::10], atoms, penalty, exact[::10])
        found.append(race(work, ours, "scikit-learn", theirs, targets[1], "both within 1e-3"))
    return found


def descent_time(frames, atoms, penalty, exact):
    """Coordinate descent, with the fewest sweeps that come within 1e-3."""
    best, given = objective(frames, atoms, exact, penalty), (frames.cpu().numpy(), atoms.cpu().numpy())
    for sweeps in (8 * 2**k for k in range(9)):
        seconds, codes = timed(lambda: sparse_encode(*given, algorithm="lasso_cd", alpha=penalty, max_iter=sweeps))
        if objective(frames, atoms, codes, penalty) <= 1.001 * best:
            break
    return seconds


def omp_races(name, frames, atoms, count, targets):
    given, gram = (columns(frames), columns(atoms)), (atoms @ atoms.T).cpu().numpy()
    ours, result = timed(lambda: omp(frames, atoms, n_nonzero=count), 3)
    reached = objective(frames, atoms, result.codes, 0)
    peers = {
        "SPAMS": lambda: spams.omp(*given, L=count, eps=0.0, lambda1=0.0, numThreads=THREADS),
        "scikit-learn": lambda: orthogonal_mp_gram(gram, given[1].T @ given[0], n_nonzero_coefs=count),
    }
    for (peer, solve), target in zip(peers.items(), targets, strict=False):
        theirs, codes = timed(solve, 3 if peer == "SPAMS" else 1)
        excess = reached / objective(frames, atoms, (codes.toarray() if peer == "SPAMS" else codes).T, 0) - 1
        yield race(
            f"`omp`, {name}, {len(frames)} frames, {count} atoms", ours, peer, theirs, target, f"misfit {excess:+.0e}"
        )


def rows(options):
    scale = aim(options, 1, 10)  # a GPU's target is for large batches
    pulses = pulse_problem(options, 2000 * scale)
    slow = aim(options, [10], [])  # scikit-learn would take minutes over those
    spoken = [learned_problem(speech(options, k, 8000, 40 * scale)) for k in voices(options)]
    tune = learned_problem(music(options, 1, 16_000, 40), 128, 384)
    for penalty, lead in ((0.03, 5), (0.3, 2)):
        yield from lasso_races("pulses + DCT", *pulses, penalty, [aim(options, lead, 50), *slow])
    for penalty, lead in ((0.05, 2.5), (0.5, 4)):
        targets = [aim(options, lead, 50), *slow]
        for own in zip(*(lasso_races("learned atoms", *x, penalty, targets) for x in spoken), strict=True):
            yield from median_and_worst(own)
    for penalty in (0.1, 1.0):
        yield from lasso_races("music, 384 atoms of 128", *tune, penalty, [aim(options, 2)])
    for name, (frames, atoms), penalty in (("pulses + DCT", pulses, 0.03), ("learned atoms", spoken[0], 0.05)):
        yield from lasso_races(name, frames[:: 40 * scale].contiguous(), atoms, penalty, [aim(options, 2)])
    for name, problem in (("pulses + DCT", pulses), ("learned atoms", spoken[0])):
        yield from omp_races(name, *problem, 8, [aim(options, 1), *slow])
    yield from omp_races("music, 384 atoms of 128", *tune, 24, [None])
    yield from omp_races("learned atoms", spoken[0][0][:: 40 * scale].contiguous(), spoken[0][1], 8, [None])
