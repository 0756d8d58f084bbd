"""What can be known about the CUDA path without a card."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import sepkit
from sepkit.dictionaries.online import OnlineState, learn_online
from sepkit.dsp.recording import Example, Recording
from sepkit.methods import METHODS
from sepkit.mixtures.filtering import Mixing
from sepkit.pulses.detect.stage import detect_pulses
from sepkit.pulses.learn.stage import learn_source
from sepkit.solvers import Prepared, basis_pursuit, fista, ista, lasso, omp
from tests.helpers import RATE, stun, voice
from tests.pulses.test_incoherent import arcs
from tests.second_device import FAR, SecondDevice, is_far
from tests.solvers.l1.test_active_set import hum
from tests.solvers.l1.test_lasso import objective

WAITS = {"_local_scalar_dense", "nonzero", "equal", "bincount", "masked_select", "_unique2", "repeat_interleave"}


class Launches(TorchDispatchMode):
    """Counts the operations that would launch a kernel, make the host wait, or decompose a matrix."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        with self:  # in inference mode, composite operations arrive whole, and `item` would hide its wait
            if (result := function.decompose(*args, **(kwargs or {}))) is not NotImplemented:
                return result
        self.counts["launches"] += not function.is_view
        name = function.overloadpacket.__name__
        self.counts["decompositions"] += any(word in name for word in ("eigh", "svd", "pinv"))
        masked = name.startswith(("index", "_index_put")) and isinstance(args[1], list | tuple)
        self.counts["waits"] += name in WAITS or (
            masked and any(x is not None and x.dtype == torch.bool for x in args[1])
        )
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", METHODS)
def test_no_method_mixes_the_hosts_tensors_with_a_devices(name, talkers):
    scene = stun(seconds=2)
    if name in ("wiener", "basis_pursuit"):
        audio, rate = torch.tensor([[1.0, 0.3], [0.2, 1]]) @ talkers[1], 8000
        audio, options = (
            audio + torch.tensor([[0.4], [-0.4]]) * voice("high", 8000, 3, 7),
            {"dictionaries": talkers[0], "n_sources": 3},
        )
    else:
        audio, rate, options = (
            torch.stack([scene.mixture, scene.mixture.roll(3)]).clamp(-2, 2),
            RATE,
            {"known": scene.examples},
        )
    with SecondDevice():
        result = sepkit.separate(audio.to(FAR), rate, method=name, denoise=True, **options)
    assert all(is_far(x) and x.isfinite().all() and x.any() for x in result.stems.values())


def test_nor_do_discovery_variation_training_and_the_solvers():
    mixture, varying, speech = stun(seconds=4).mixture, arcs(3, 0.1, 0, 1.0)[0], voice(rate=8000)
    with SecondDevice():
        assert sepkit.separate(mixture.to(FAR), RATE).events
        assert sepkit.separate(varying.to(FAR), RATE, known=varying).events
        for learner in ("online", "lewicki"):
            model = sepkit.train(speech.to(FAR), 8000, learner=learner, steps=2, frame_s=0.004, n_exemplars=50)
            assert model.atoms.device == FAR
        frames, atoms = torch.randn(6, 8).to(FAR).requires_grad_(), torch.randn(20, 8).to(FAR)
        results = [solve(frames, atoms, penalty=0.5) for solve in (ista, fista)] + [lasso(frames, atoms, bound=1.0)]
        (exact := basis_pursuit(frames, atoms)).codes.sum().backward()
        assert all(x.codes.any() and x.codes.device == FAR for x in (*results, exact)) and frames.grad.any()


@pytest.mark.parametrize(
    "mistake",
    [lambda x: x + torch.ones(3), lambda x: torch.cat([x[:1], x.cpu()]), lambda x: torch.ones(3)[x > 0], np.asarray],
)
def test_the_second_device_refuses_what_cuda_does(mistake):
    with SecondDevice(), pytest.raises(RuntimeError, match="device"):
        mistake(torch.ones(3).to(FAR) * 2)


def test_a_mask_counts_as_a_wait():
    values = torch.ones(3)
    with Launches() as mode:
        values[values > 0] = values[values > 0]
    assert mode.counts["waits"] == 2


@pytest.mark.parametrize(
    ("solve", "steps", "most_launches", "most_waits"),
    [
        (lambda f, a, n: ista(f, a, penalty=1e-3, tol=0, max_iter=n), 40, 18, 0.15),
        (lambda f, a, n: fista(f, a, penalty=1e-3, tol=0, max_iter=n), 40, 30, 0.15),
        (lambda f, a, n: lasso(f, a, penalty=1e-3, tol=0, max_iter=n), 48, 24, 0.2),
        (lambda f, a, n: omp(f, a, n_nonzero=n), 8, 40, 0),
        (lambda f, a, n: basis_pursuit(f, a, tol=1e-3, max_iter=n), 20, 14, 0.2),
        (lambda f, a, n: basis_pursuit(f, a, max_iter=n), 3, 130, 2),
    ],
    ids=["ista", "fista", "admm", "omp", "loose programme", "exact programme"],
)
def test_an_iteration_launches_few_kernels_and_seldom_waits(solve, steps, most_launches, most_waits, monkeypatch):
    monkeypatch.setattr("sepkit.solvers.l1.choice.suits", lambda _: False)
    frames, atoms, totals = torch.randn(20, 32).double(), torch.randn(90, 32).double(), []
    for count in (steps, 2 * steps):
        with Launches() as mode:
            solve(frames, atoms, count)
        totals.append(mode.counts)
    more = totals[1] - totals[0]
    assert 0 < more["launches"] / steps <= most_launches and more["waits"] / steps <= most_waits


@pytest.mark.parametrize("n_atoms", [100, 180])
@pytest.mark.parametrize("penalty", [0.01, 0.2])
def test_off_the_cpu_lasso_meets_its_tolerance_on_sparse_frames_of_nearly_dependent_atoms(n_atoms, penalty):
    frames, atoms = hum(60)
    atoms = atoms[:n_atoms]
    with SecondDevice():
        result = lasso(frames.to(FAR), atoms.to(FAR), penalty=penalty)
    best = objective(frames, atoms, lasso(frames.double(), atoms, penalty=penalty, tol=1e-9).codes, penalty)
    assert result.converged.all() and (objective(frames, atoms, result.codes, penalty) <= 1.001 * best).all()


def test_the_pulse_detectors_launches_hardly_grow_with_the_number_of_pulses():
    scene, counts = stun(seconds=24), []
    examples = tuple(Example(name, x, RATE) for name, x in scene.examples.items())
    sources = learn_source(Recording.of(scene.mixture[None, : 6 * RATE], RATE), examples, sensitivity=1)
    for seconds in (6, 24):
        with Launches() as mode:
            detect_pulses(sources, scene.mixture[None, -seconds * RATE :])
        counts.append(mode.counts)
    assert counts[1]["launches"] < 2 * counts[0]["launches"] and counts[1]["waits"] < 150


def test_the_learners_own_update_never_waits():
    frames, state = torch.randn(20, 8), OnlineState.of(torch.randn(12, 8))
    codes = lasso(frames, state.atoms, penalty=0.1)
    with Launches() as mode:
        list(learn_online([frames] * 7, state, penalty=0.1, solver=lambda *_, **__: codes))
    assert mode.counts["waits"] == 0 < mode.counts["launches"]


def decompositions(work):
    with Launches() as mode:
        work()
    return mode.counts["decompositions"]


@pytest.mark.parametrize(
    "solve", [partial(lasso, penalty=0.5), partial(fista, penalty=0.5), partial(basis_pursuit, tol=0.01)]
)
def test_prepared_atoms_are_decomposed_once_and_give_the_same_codes_in_either_dtype(solve, monkeypatch):
    monkeypatch.setattr("sepkit.solvers.l1.choice.suits", lambda _: False)
    frames, atoms = torch.randn(6, 8), Prepared(torch.randn(20, 8).double())
    assert decompositions(lambda: solve(frames, atoms)) > decompositions(lambda: solve(2 * frames[:3], atoms)) == 0
    for given in (frames, frames.double()):
        assert torch.equal(solve(given, atoms).codes, solve(given, atoms.atoms).codes)


def test_a_bounds_search_and_a_mixtures_later_blocks_repeat_no_decomposition(monkeypatch):
    monkeypatch.setattr("sepkit.solvers.l1.choice.suits", lambda _: False)
    assert decompositions(lambda: lasso(torch.randn(6, 8), torch.randn(20, 8), bound=1.0)) == 1
    guess = partial(Mixing.of(torch.randn(2, 4)).sparse_guess, torch.randn(4, 5, 6, dtype=torch.complex64))
    assert decompositions(guess) > decompositions(guess) == 0
