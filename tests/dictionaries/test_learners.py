import copy

import numpy as np
import pytest
import torch
from scipy import fft
from sklearn.decomposition import NMF

from sepkit.dictionaries import fixed
from sepkit.dictionaries.learner import first_atoms, minibatches
from sepkit.dictionaries.lewicki import LewickiState, learn_lewicki
from sepkit.dictionaries.nonnegative import nnsc
from sepkit.dictionaries.online import OnlineState, learn_online
from sepkit.dsp.tensors import unit
from sepkit.solvers import fista, lasso, rough_lasso


def planted(n_atoms=24, size=16, density=0.1):
    atoms = unit(torch.randn(n_atoms, size))
    return atoms, torch.randn(4000, n_atoms) * (torch.rand(4000, n_atoms) < density) @ atoms


def recovered(truth, atoms):
    return ((truth @ unit(atoms.cpu()).T).abs().amax(1) > 0.97).float().mean()


def test_the_dct_is_scipys():
    np.testing.assert_allclose(fixed.dct(12, torch.zeros(0)), fft.dct(np.eye(12), norm="ortho", axis=0), atol=1e-6)


@pytest.mark.parametrize("solver", [rough_lasso, fista])
def test_the_online_learner_recovers_a_planted_dictionary(solver, device):
    truth, frames = planted()
    frames = frames.to(device)
    state = OnlineState.of(first_atoms(frames, 30))
    losses = [x.loss for x in learn_online(minibatches(frames, 256, range(120)), state, penalty=0.2, solver=solver)]
    assert recovered(truth, state.atoms) >= 0.95 and losses[-1] < losses[0]
    assert state.atoms.norm(dim=1).max() <= 1 + 1e-6


def test_resuming_gives_the_uninterrupted_result():
    frames = planted()[1]
    whole = OnlineState.of(first_atoms(frames, 30))
    halves = copy.deepcopy(whole)
    list(learn_online(minibatches(frames, 64, range(10)), whole, penalty=0.2))
    for steps in (range(4), range(4, 10)):
        halves = copy.deepcopy(halves)
        list(learn_online(minibatches(frames, 64, steps), halves, penalty=0.2))
    assert torch.equal(whole.atoms, halves.atoms)


def test_dead_atoms_are_redrawn_from_badly_coded_frames():
    frames = torch.nn.functional.pad(torch.randn(200, 4), (0, 4))
    state = OnlineState.of(torch.eye(8)[4:])
    errors = [x.errors.mean() for x in learn_online([frames] * 12, state, penalty=0.05)]
    assert errors[-1] < 0.2 * errors[0]


@pytest.mark.parametrize("gain", [0.0, 1.0])
def test_more_atoms_than_frames_and_silence_are_fine(gain):
    frames = gain * torch.randn(2, 5, 16)
    state = OnlineState.of(first_atoms(frames, 40))
    *_, last = learn_online([frames] * 10, state, penalty=0.01)
    assert state.atoms.isfinite().all() and last.errors.max() < 0.05


def test_the_lewicki_rule_finds_more_directions_than_there_are_dimensions(device):
    angles = torch.tensor([0.2, 1.2, 2.3])
    truth = torch.stack([angles.cos(), angles.sin()], 1)
    frames = (3 * torch.randn(4000, 3) ** 3 @ truth).to(device) / 6
    state = LewickiState(torch.stack([(angles + 0.35).cos(), (angles + 0.35).sin()], 1).to(device))
    list(learn_lewicki(minibatches(frames, 500, range(150)), state))
    assert (truth @ unit(state.atoms.cpu()).T).abs().amax(1).min() > 0.99


def test_nnsc_without_a_penalty_is_nmf_and_with_one_is_sparser():
    sizes = torch.rand(80, 4) ** 3 @ torch.rand(4, 30) + 0.05 * torch.rand(80, 30)
    codes, atoms, objectives = nnsc(sizes, 4, steps=1500)
    expected = NMF(4, max_iter=3000, init="nndsvda").fit(sizes.numpy()).reconstruction_err_
    assert (sizes - codes @ atoms).norm() < 1.03 * expected and objectives[-1] < objectives[0]
    assert (nnsc(sizes, 4, penalty=0.5, steps=500)[0] < 1e-3).sum() > (codes < 1e-3).sum() + 20


def test_rough_codes_teach_as_well_as_exact_ones_on_tonal_sound():
    time = torch.arange(16_000) / 8000
    notes = sum(torch.sin(2 * torch.pi * hertz * time) * (time * hertz / 50 % 1) for hertz in (55, 110, 196, 247))
    frames, losses = unit((notes + 0.03 * torch.randn(16_000)).unfold(0, 48, 5)), []
    for solver in (rough_lasso, lambda *given, penalty, tol: lasso(*given, penalty=penalty)):
        state = OnlineState.of(first_atoms(frames, 128))
        list(learn_online(minibatches(frames, 256, range(25)), state, penalty=0.1, solver=solver))
        codes = lasso(frames, state.atoms, penalty=0.1).codes
        losses.append((frames - codes @ state.atoms).square().sum() / 2 + 0.1 * codes.abs().sum())
    assert losses[0] < 1.01 * losses[1]


def test_skipping_atoms_that_were_never_used_together_learns_the_same_atoms():
    frames = unit(torch.randn(60, 48))
    states = [OnlineState.of(first_atoms(frames, 80)) for _ in range(2)]
    for state, sparse in zip(states, (False, True), strict=True):
        list(learn_online([frames] * 3, state, penalty=0.3, sparse=sparse))
    assert 0 < (states[1].code_moments != 0).float().mean() < 0.1
    torch.testing.assert_close(states[0].atoms, states[1].atoms, atol=1e-4, rtol=0)
