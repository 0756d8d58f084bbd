"""The linear programme beside HiGHS, SPAMS's homotopy and cvxpylayers. Times are per frame."""

from importlib.util import find_spec

import numpy as np
import torch
from common import MIXING, cast, timed
from scipy.optimize import linprog

from races import HEADER, aim, columns, duration, race, spams_atoms, spams_lasso, unit_frames
from sepkit.solvers import basis_pursuit

__all__ = ["HEADER", "problems", "rows"]


def problems(options):
    """Frames and atoms of each scenario, in float64. For a GPU the frames overlap, to make a large batch."""
    heard, tests = cast(options, 0, 8000, 6)
    dictionaries = [spams_atoms(unit_frames(x), 150).double() for x in heard]
    for scenario, mixing in MIXING.items():
        mixing = mixing.to(dictionaries[0])
        atoms = torch.cat(
            [torch.kron(x[None].contiguous(), own) for x, own in zip(mixing.T, dictionaries, strict=False)]
        )
        frames = (20 * mixing @ tests[: mixing.shape[1]].double()).unfold(1, 64, aim(options, 64, 8))
        yield scenario, (frames.transpose(0, 1).flatten(1), atoms)


def some(frames, count):
    return frames[:: len(frames) // count][:count]


def described(frames, atoms):
    return f"{atoms.shape[1]} × {len(atoms)}, {len(frames)} frames"


def forward_races(frames, atoms, exact_target, loose_target):
    split, few = columns(torch.cat([atoms, -atoms])), slice(None, None, max(1, len(frames) // 10))
    right = frames[few].cpu().numpy()
    theirs, optima = timed(lambda: [linprog(np.ones(split.shape[1]), A_eq=split, b_eq=x).fun for x in right])

    def excess(result):
        return f"objective {float(result.codes[few].abs().sum()) / sum(optima) - 1:+.0e}"

    ours, result = timed(lambda: basis_pursuit(frames, atoms), 2)
    yield race(
        f"exact, {described(frames, atoms)}",
        ours / len(frames),
        "HiGHS",
        theirs / len(right),
        exact_target,
        excess(result),
    )
    given = columns(frames[::5]), columns(atoms)
    theirs = timed(lambda: spams_lasso(*given, 1e-5))[0] / given[0].shape[1]
    ours, result = timed(lambda: basis_pursuit(frames.float(), atoms.float(), tol=0.01), 2)
    yield race(
        f"`tol=0.01`, {described(frames, atoms)}", ours / len(frames), "SPAMS", theirs, loose_target, excess(result)
    )


def energies(codes, atoms):
    """The first source's energy in each frame."""
    return (codes[:, :150] @ atoms[:150]).square().sum(-1)


def differences(frames, atoms, count=6, step=1e-8):
    """Random moves of the frames and the atoms together, and the central difference of each frame's energy.

    The energy jumps where the optimum changes vertex, so the step is small. A frame's differences are valid only
    if every one of its solves ends on the same vertex.
    """
    stream, directions, slopes = torch.Generator().manual_seed(0), [], []
    support = basis_pursuit(frames, atoms).codes != 0
    valid = support.sum(-1) <= frames.shape[-1]
    for _ in range(count):
        moves = [torch.randn(x.shape, generator=stream, dtype=x.dtype).to(x) * x.std() for x in (frames, atoms)]
        ends = []
        for h in (step, -step):
            codes = basis_pursuit(frames + h * moves[0], moved := atoms + h * moves[1]).codes
            valid &= ((codes != 0) == support).all(-1)
            ends.append(energies(codes, moved))
        directions.append(torch.cat([x.flatten() for x in moves]))
        slopes.append((ends[0] - ends[1]) / (2 * step))
    return torch.stack(directions).cpu(), torch.stack(slopes)[:, valid].sum(1).cpu(), valid


def peer_layer(atoms):
    import cvxpy
    from cvxpylayers.torch import CvxpyLayer

    codes, frame = cvxpy.Variable(len(atoms)), cvxpy.Parameter(atoms.shape[1])
    matrix = cvxpy.Parameter(tuple(atoms.shape))
    problem = cvxpy.Problem(cvxpy.Minimize(cvxpy.norm1(codes)), [codes @ matrix == frame])
    return CvxpyLayer(problem, [frame, matrix], [codes])


def gradient_race(frames, atoms, target):
    """The gradient of the first source's energy, with respect to both the frames and the atoms."""
    directions, slopes, valid = differences(frames, atoms)

    def gradients(solve, device):
        given = [x.detach().to(device).requires_grad_() for x in (frames, atoms)]
        found = torch.autograd.grad(energies(solve(*given), given[1])[valid.to(device)].sum(), given)
        return torch.cat([x.flatten().cpu() for x in found])

    def error(found):
        return f"{(directions @ found - slopes).norm() / slopes.norm():.0e}"

    ours, own = timed(lambda: gradients(lambda *given: basis_pursuit(*given).codes, frames.device), 2)
    work, count = f"forward and backward, {described(frames, atoms)}", f"on {int(valid.sum())} frames"
    if not find_spec("cvxpylayers"):
        return work, duration(ours / len(frames)), "", "", "", "", f"gradient error {error(own)}, {count}"
    layer = peer_layer(atoms)
    theirs, other = timed(lambda: gradients(lambda *given: layer(*given)[0], "cpu"), 2 if len(atoms) <= 300 else 1)
    accuracy = f"gradient error {error(own)} against {error(other)}, {count}"
    return race(work, ours / len(frames), "cvxpylayers", theirs / len(frames), target, accuracy)


def rows(options):
    given = dict(problems(options))
    large, middle, small = (given[x] for x in ("4 from 3", "3 from 2", "2 from 1"))
    yield from forward_races(*large, aim(options, 50, 1000), aim(options, 5))
    yield from forward_races(*middle, None, None)
    yield from forward_races(*small, aim(options, 20, 1000), None)
    yield from forward_races(some(small[0], 10), small[1], None, None)
    for (frames, atoms), count, target in ((large, 30, 20), (small, 150, 20), (small, 10, None)):
        yield gradient_race(some(frames, count), atoms, target and aim(options, target))
