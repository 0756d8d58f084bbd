import numpy as np
import pytest
import torch

import sepkit
from sepkit.methods import METHODS, BasisPursuit, McaDct, Rpca
from sepkit.solvers import CODERS, basis_pursuit, lasso
from tests.helpers import RATE, mistakes, stun, voice
from tests.pulses.test_incoherent import arcs


def unmoved(work):
    usual = work()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu", torch.bfloat16):
            unusual = work()
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(unusual, usual, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", METHODS)
def test_autocast_and_a_float64_default_change_nothing(name, talkers):
    scene = stun(seconds=1)
    given = {"audio": scene.mixture, "sample_rate": RATE, "known": scene.examples}
    if name in ("wiener", "basis_pursuit"):
        audio = torch.tensor([[1.0, 0.3], [0.2, 1]]) @ talkers[1][:, :4000]
        given = {"audio": audio, "sample_rate": 8000, "dictionaries": talkers[0], "n_sources": 3}
    unmoved(lambda: sepkit.separate(**given, method=name, denoise=True).stems)


def test_nor_in_discovery_variation_or_training():
    mixture, varying, speech = stun(seconds=3).mixture, arcs(3, 0.1, 0, 1.0)[0], voice(rate=8000)
    unmoved(lambda: sepkit.separate(mixture, RATE).stems)
    unmoved(lambda: sepkit.separate(varying, RATE, known=varying).stems)
    unmoved(lambda: sepkit.train(speech, 8000, steps=2, frame_s=0.004, n_exemplars=50).atoms)


def test_numpy_integers_spans_and_big_endian_audio_are_accepted():
    scene = stun(seconds=3)
    audio = (scene.known + 0.01 * scene.background).numpy().astype(">f4")
    result = sepkit.separate(audio, np.int32(RATE), known_span=np.array([0.5, 1.5], "f4"), seed=np.int64(1))
    assert not mistakes(scene.onsets_s, result.events)
    stereo = np.array([[1, 0.3, -0.5], [0.2, 1, 0.8]]) @ np.stack([voice("low", 8000, 1, k) for k in range(3)])
    assert len(sepkit.separate(stereo, 8000, n_sources=np.int64(3)).stems) == 3
    small = {"n_atoms": np.int64(5), "steps": np.int64(1), "frame_s": 0.004, "n_exemplars": 10}
    assert len(sepkit.train(audio, np.int64(RATE), seed=np.int64(1), **small).atoms) == 5


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: sepkit.separate(x, RATE), "is time last"),
        (lambda x: sepkit.separate(x.T, RATE, known=x), "is time last"),
        (lambda x: sepkit.separate(x.T, RATE, known=x[:40]), "is time last"),
        (lambda x: sepkit.train(x, RATE), "is time last"),
        (lambda x: sepkit.train(x.T, 10), "sample rate"),
        (lambda x: sepkit.separate(x.T, RATE, known=(x.T, 0)), "sample rate"),
        (lambda x: sepkit.separate(x.T, RATE, mixing=np.array([[1, 1j], [1, 2]])), "mixing must be real"),
        (lambda x: sepkit.separate(x.T, RATE, n_sources=0), "n_sources is 0"),
    ],
)
def test_mistakes_are_named(call, words):
    with pytest.raises(sepkit.InputError, match=words):
        call(np.random.default_rng(0).standard_normal((RATE, 2)))


def test_a_method_whose_frames_did_not_converge_says_so(talkers, monkeypatch):
    scene = stun(seconds=1)

    def warnings(**options):
        return " ".join(sepkit.separate(scene.mixture, RATE, known=scene.examples, **options).warnings)

    def hurried(solve):
        return lambda *given, **options: solve(*given, **options, max_iter=2)

    assert not warnings(method=McaDct()) and "did not converge" in warnings(method=Rpca(max_iter=10))
    monkeypatch.setitem(CODERS, "auto", hurried(lasso))
    assert "did not converge" in warnings(method="mca_dct") and "did not converge" in warnings(method="sbmca")
    monkeypatch.setattr("sepkit.dictionaries.programme.basis_pursuit", hurried(basis_pursuit))
    result = sepkit.separate(talkers[1].sum(0)[:1000], 8000, dictionaries=talkers[0], method=BasisPursuit())
    assert "did not converge" in " ".join(result.warnings)
