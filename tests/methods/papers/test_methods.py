import pytest
import torch

import sepkit
from sepkit import scenes
from sepkit.methods import METHODS, LowrankSparse, McaDct, McaIdentity, Nnsc, Rpca, Sbmca, Svd
from tests.helpers import RATE, mistakes, scene_at, share_labelled_right, snr, stun, voice

GRID = {"grid": True, "first_shift": 3}


def paper(noise=0.0):
    return scenes.paper_scene(voice(rate=14_700, seconds=3), noise=noise)


def score(scene, method, **options):
    result = sepkit.separate(scene.mixture, scene.rate, known=scene.examples, method=method, **options)
    torch.testing.assert_close(sum(result.stems.values()), scene.mixture)
    return snr(scene.known, result.stems["known"]), result


def test_sbmca_on_its_defaults_beats_table_one_without_a_grid(device):
    scene = stun(seconds=3)
    known_db, result = score(scene, "sbmca", device=device)
    assert known_db > 23.84 and not mistakes(scene.onsets_s, result.events)
    assert share_labelled_right(scene, result.events) == 1


def test_the_papers_methods_rank_as_printed_on_its_grid():
    scene = paper()
    scores = [score(scene, kind(**GRID))[0] for kind in (Sbmca, McaDct, McaIdentity, Nnsc)]
    assert scores == sorted(scores, reverse=True) and scores[-1] > 0
    events = score(scene, McaDct(**GRID))[1].events
    assert mistakes(scene.onsets_s, events) <= 2 and share_labelled_right(scene, events) > 0.9


def test_the_default_start_is_the_best():
    scores = [score(paper(), Sbmca(start=start, max_iter=2))[0] for start in ("whitened", "omp", "lasso")]
    assert scores == sorted(scores, reverse=True) and scores[-1] > 3


@pytest.mark.parametrize("solver", ["ista", "fista"])
def test_every_solver_gives_the_same_separation(solver):
    assert score(paper(), McaDct(**GRID), solver=solver)[0] == pytest.approx(score(paper(), McaDct(**GRID))[0], abs=0.3)


def test_the_dictionary_denoises_and_the_wiener_filter_adds_to_it():
    scene = paper(noise=0.1)
    plain, filtered = (
        snr(scene.background, score(scene, Sbmca(wiener=x), denoise=True)[1].stems["background"]) for x in (False, True)
    )
    assert snr(scene.background, scene.background + scene.noise) + 1 < plain < filtered


@pytest.mark.parametrize("kind", [Svd, Rpca, LowrankSparse])
def test_low_rank_methods_recover_loud_pulses_cut_at_their_onsets(kind):
    scene = scene_at(torch.arange(0.1, 2.9, 0.03), seconds=3, level_db=6)
    assert score(scene, kind())[0] > 12


@pytest.mark.parametrize("length", [1, 399, 3000])
@pytest.mark.parametrize("name", [name for name in METHODS if name not in ("wiener", "basis_pursuit")])
def test_tiny_stereo_inputs_keep_their_shape_and_sum(name, length):
    scene = stun()
    audio = scene.mixture[8000 : 8000 + length].repeat(2, 1).numpy()
    stems = sepkit.separate(audio, RATE, known=scene.examples, method=name, denoise=True).stems
    assert list(stems) == ["known", "background", "residual"]
    torch.testing.assert_close(sum(stems.values()), audio)
