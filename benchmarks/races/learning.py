"""Dictionary learning to a peer's held-out objective, and `sbmca` beside the same algorithm on SPAMS."""

import time
from contextlib import contextmanager
from unittest import mock

import spams
import torch
from common import mean_snr, music, speech, timed
from sklearn.decomposition import MiniBatchDictionaryLearning

import sepkit
from races import (
    HEADER,
    THREADS,
    aim,
    columns,
    median_and_worst,
    objective,
    race,
    spams_atoms,
    spams_lasso,
    unit_frames,
    voices,
)
from sepkit import scenes
from sepkit.dictionaries.learner import first_atoms, minibatches
from sepkit.dictionaries.online import OnlineState, learn_online
from sepkit.methods import Sbmca
from sepkit.solvers import CODERS, Prepared, SparseCode, lasso

__all__ = ["HEADER", "rows"]
PENALTY = 0.1


def by_spams(frames, n_atoms, batch):
    return spams_atoms(frames, n_atoms, PENALTY, 100, batch)


def by_scikit_learn(frames, n_atoms, batch):
    model = MiniBatchDictionaryLearning(n_atoms, alpha=PENALTY, batch_size=batch, fit_algorithm="cd", random_state=0)
    for some in minibatches(frames.cpu(), batch, range(30)):
        model.partial_fit(some.numpy())
    return torch.tensor(model.components_).to(frames)


def learning_race(name, frames, n_atoms, peer, target, batch=512):
    """sepkit's clock runs only while it learns, and stops at the first of every four steps that does as well."""
    frames, held_out = frames[: len(frames) * 7 // 8], frames[len(frames) * 7 // 8 :: 4]

    def loss(atoms):
        return objective(held_out, atoms, lasso(held_out, atoms, penalty=PENALTY).codes, PENALTY)

    theirs, atoms = timed(lambda: {"SPAMS": by_spams, "scikit-learn": by_scikit_learn}[peer](frames, n_atoms, batch))
    goal, began = loss(atoms), time.perf_counter()
    state = OnlineState.of(first_atoms(frames, n_atoms))
    ours = time.perf_counter() - began
    for first in range(0, 400, 4):
        ours += timed(
            lambda: list(learn_online(minibatches(frames, batch, range(first, first + 4)), state, penalty=PENALTY))
        )[0]
        if (reached := loss(state.atoms)) <= goal:
            break
    work = f"learning {n_atoms} atoms of {frames.shape[1]}, {name}"
    return race(work, ours, peer, theirs, target, f"held-out objective {reached / goal - 1:+.0e}")


@contextmanager
def on_spams():
    """Hand `sbmca`'s coding and learning to SPAMS, which keeps its own moments from stage to stage."""

    def code(frames, atoms, *, penalty, **_):
        codes = torch.tensor(spams_lasso(columns(frames), columns(Prepared.of(atoms).atoms), penalty).toarray().T).to(
            frames
        )
        return SparseCode(codes, torch.ones(len(codes), dtype=torch.bool), None)

    def learn(batches, state, *, penalty, **_):
        batches = list(batches)
        atoms, state.model = spams.trainDL(
            columns(torch.cat(batches)),
            return_model=True,
            model=getattr(state, "model", None),
            D=columns(state.atoms),
            lambda1=penalty,
            iter=len(batches),
            batchsize=len(batches[0]),
            numThreads=THREADS,
            verbose=False,
        )
        state.atoms, state.step = torch.tensor(atoms.T).to(state.atoms), state.step + len(batches)
        return []

    with mock.patch.dict(CODERS, auto=code), mock.patch("sepkit.methods.papers.sbmca.learn_online", learn):
        yield


def sbmca_race(name, scene, method, target):
    def run():
        return sepkit.separate(scene.mixture, scene.rate, known=scene.examples, method=method).stems["known"]

    ours, own = timed(run, 2)
    with on_spams():
        theirs, other = timed(run)
    accuracy = f"{mean_snr(scene.known, own):.1f} dB against {mean_snr(scene.known, other):.1f}"
    return race(f"`sbmca`, {name}", ours, "the same on SPAMS", theirs, target, accuracy)


def rows(options):
    lasso(*[torch.eye(2)] * 2, penalty=0.1)  # the kernel is loaded before any clock starts
    spoken = [unit_frames(speech(options, k, 8000, 40)) for k in voices(options)]
    yield from median_and_worst([learning_race("speech", x, 256, "SPAMS", aim(options, 2)) for x in spoken])
    if aim(options, True):
        yield learning_race("speech", spoken[0], 256, "scikit-learn", 10)
    else:
        yield learning_race("speech, batches of 8192", spoken[0], 256, "SPAMS", 50, 8192)
    yield learning_race("music", unit_frames(music(options, 1, 16_000, 40), 128), 384, "SPAMS", aim(options, 2))
    yield learning_race("music", unit_frames(music(options, 0, 8000, 20), 32), 64, "SPAMS", aim(options, 2))
    paper, target = scenes.paper_scene(speech(options, 1, scenes.PAPER_RATE, 7.5)), aim(options, 1.5)
    yield sbmca_race("the paper's scene, grid and start", paper, Sbmca(grid=True, first_shift=3, start="omp"), target)
    yield sbmca_race("the paper's scene, defaults", paper, Sbmca(), None)
    yield sbmca_race(
        "a minute of bursts over music", scenes.stun_scene(music(options, 0, 16_000, 60), 16_000), Sbmca(), None
    )
