"""The solvers and the learner beside SPAMS, scikit-learn and HiGHS, at equal accuracy and with the same threads."""

import warnings

import numpy as np
import spams
import torch
from common import MIXING, arguments, cast, speech, table, timed
from scipy.optimize import linprog
from sklearn.decomposition import MiniBatchDictionaryLearning, sparse_encode
from sklearn.linear_model import orthogonal_mp_gram

from sepkit import scenes
from sepkit.dictionaries import fixed
from sepkit.dictionaries.learner import first_atoms, minibatches
from sepkit.dictionaries.online import OnlineState, learn_online
from sepkit.kernels import unit
from sepkit.solvers import basis_pursuit, lasso, omp

OPTIONS = arguments(__doc__, ("lasso", "omp", "learning", "lp"))
THREADS = torch.get_num_threads()
PENALTY = 0.1


def columns(rows):
    return np.asfortranarray(rows.cpu().numpy().T)


def objective(frames, atoms, codes, penalty):
    codes = torch.as_tensor(codes).to(frames.device, torch.float64)
    return float((frames - codes @ atoms.double()).square().sum() / 2 + penalty * codes.abs().sum())


def spams_lasso(frames, atoms, penalty):
    return spams.lasso(frames, D=atoms, lambda1=penalty, mode=2, numThreads=THREADS)


def unit_frames(audio):
    frames = audio.unfold(0, 64, 8)
    return unit(frames[frames.norm(dim=1) > 0.1 * frames.norm(dim=1).mean()])


def learned(frames, n_atoms, steps=40):
    state = OnlineState.of(first_atoms(frames, n_atoms))
    for _ in learn_online(minibatches(frames, 512, range(steps)), state, penalty=PENALTY):
        pass
    return state.atoms


def problems():
    scene = scenes.paper_scene(speech(OPTIONS, 0, 14_700, 2000 * 400 / 14_700))
    waves = torch.stack(list(scene.examples.values()))[:, None]
    shifted = unit(fixed.shifts(waves, torch.arange(2, 22, device=waves.device), 400).flatten(0, 1))
    voice = speech(OPTIONS, 1, 8000, 40)
    yield "pulses + DCT", scene.mixture.view(-1, 400), torch.cat([shifted, fixed.dct(400, waves)]), (0.03, 0.3)
    yield "learned atoms", voice.unfold(0, 64, 32).contiguous(), unit(learned(unit_frames(voice), 256)), (0.05, 0.5)


def row(work, ours, peer, theirs, note):
    return work, f"{1000 * ours:.3g}", peer, f"{1000 * theirs:.5g}", f"{theirs / ours:.2f}×", note


def lasso_rows():
    for name, all_frames, atoms, penalties in problems():
        for penalty, frames in [(x, all_frames) for x in penalties] + [(penalties[0], all_frames[::40].contiguous())]:
            given = columns(frames), columns(atoms)
            theirs, exact = timed(lambda: spams_lasso(*given, penalty), 3)
            ours, result = timed(lambda: lasso(frames, atoms, penalty=penalty), 3)
            excess = objective(frames, atoms, result.codes, penalty) / objective(
                frames, atoms, exact.toarray().T, penalty
            )
            work = f"lasso, {name}, {len(frames)} frames, {exact.nnz / len(frames):.0f} non-zeros"
            yield row(work, ours, "SPAMS", theirs, f"objective {excess - 1:+.0e}")
            if frames is all_frames:
                yield row(work, ours, "scikit-learn", 10 * descent_time(frames[::10], atoms, penalty), "to 1e-3")


def descent_time(frames, atoms, penalty):
    """Coordinate descent, with the fewest sweeps that come within 1e-3."""
    best = objective(frames, atoms, spams_lasso(columns(frames), columns(atoms), penalty).toarray().T, penalty)
    given = frames.cpu().numpy(), atoms.cpu().numpy()
    for sweeps in (8 * 2**k for k in range(9)):
        seconds, codes = timed(lambda: sparse_encode(*given, algorithm="lasso_cd", alpha=penalty, max_iter=sweeps))
        if objective(frames, atoms, codes, penalty) <= 1.001 * best:
            break
    return seconds


def omp_rows():
    for name, frames, atoms, _ in problems():
        given, gram = (columns(frames), columns(atoms)), (atoms @ atoms.T).cpu().numpy()
        ours, result = timed(lambda: omp(frames, atoms, n_nonzero=8), 3)
        work, reached = f"omp, {name}, {len(frames)} frames, 8 atoms", objective(frames, atoms, result.codes, 0)
        theirs, codes = timed(lambda: spams.omp(*given, L=8, eps=0.0, lambda1=0.0, numThreads=THREADS), 3)
        yield row(
            work, ours, "SPAMS", theirs, f"misfit {reached / objective(frames, atoms, codes.toarray().T, 0) - 1:+.0e}"
        )
        theirs, codes = timed(lambda: orthogonal_mp_gram(gram, given[1].T @ given[0], n_nonzero_coefs=8))
        yield row(
            work, ours, "scikit-learn", theirs, f"misfit {reached / objective(frames, atoms, codes.T, 0) - 1:+.0e}"
        )


def learning_rows():
    frames = unit_frames(speech(OPTIONS, 2, 8000, 40))
    frames, held_out = frames[: len(frames) * 7 // 8], frames[len(frames) * 7 // 8 :: 2]
    given, array = columns(frames), frames.cpu().numpy()

    def loss(atoms):
        atoms = torch.as_tensor(np.array(torch.as_tensor(atoms).cpu())).to(frames)
        return objective(held_out, atoms, lasso(held_out, atoms, penalty=PENALTY).codes, PENALTY)

    def by_spams(steps):
        return spams.trainDL(
            given, K=256, lambda1=PENALTY, iter=steps, batchsize=512, numThreads=THREADS, verbose=False
        ).T

    def by_scikit_learn(steps):
        model = MiniBatchDictionaryLearning(256, alpha=PENALTY, batch_size=512, fit_algorithm="cd", random_state=0)
        for batch in minibatches(torch.tensor(array), 512, range(steps)):
            model.partial_fit(batch.numpy())
        return model.components_

    for peer, learn, peer_steps in (("SPAMS", by_spams, 100), ("scikit-learn", by_scikit_learn, 30)):
        theirs, atoms = timed(lambda: learn(peer_steps))
        goal = loss(atoms)
        for steps in (5, 7, 10, 14, 20, 28, 40, 56, 80, 112, 160):
            ours, atoms = timed(lambda: learned(frames, 256, steps))
            if (reached := loss(atoms)) <= goal:
                break
        yield row(
            "learning 256 atoms of 64 samples", ours, peer, theirs, f"held-out objective {reached / goal - 1:+.0e}"
        )


def lp_rows():
    heard, tests = cast(OPTIONS, 0, 8000, 3)
    dictionaries = [learned(unit_frames(x), 150, 20).double() for x in heard]
    for scenario in ("4 from 3", "2 from 1"):
        mixing = MIXING[scenario].to(dictionaries[0])
        atoms = torch.cat(
            [torch.kron(x[None].contiguous(), own) for x, own in zip(mixing.T, dictionaries, strict=False)]
        )
        frames = (20 * mixing @ tests[: mixing.shape[1]].double()).unflatten(1, (-1, 64)).transpose(0, 1).flatten(1)
        split, few, shape = (
            columns(torch.cat([atoms, -atoms])),
            frames[::75].cpu().numpy(),
            "{1} × {0}".format(*atoms.shape),
        )
        theirs, optima = timed(lambda: [linprog(np.ones(split.shape[1]), A_eq=split, b_eq=x).fun for x in few])
        ours, result = timed(lambda: basis_pursuit(frames, atoms))
        error = float(result.codes[::75].abs().sum()) / sum(optima) - 1
        yield row(
            f"exact LP, {shape}, per frame", ours / len(frames), "HiGHS", theirs / len(few), f"objective {error:+.0e}"
        )
        theirs, _ = timed(lambda: spams_lasso(columns(frames[::5]), columns(atoms), 1e-5))
        ours, result = timed(lambda: basis_pursuit(frames.float(), atoms.float(), tol=0.01), 2)
        error = float(result.codes[::75].abs().sum()) / sum(optima) - 1
        yield row(
            f"LP at tol=0.01, {shape}, per frame",
            ours / len(frames),
            "SPAMS",
            5 * theirs / len(frames),
            f"objective {error:+.0e}",
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # scikit-learn warns of every capped run
    rows = (row for part in OPTIONS.only for row in globals()[f"{part}_rows"]())
    table(
        f"Speed on {OPTIONS.device}",
        ("work", "sepkit, ms", "peer", "peer, ms", "lead", "sepkit against the peer"),
        rows,
    )
