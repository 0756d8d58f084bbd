import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sepkit
from sepkit.dictionaries import pruning
from sepkit.dictionaries.finetuning import Finetuning, Tuner
from sepkit.dictionaries.library import Library, Training
from sepkit.dsp.tensors import unit
from tests.helpers import voice


@given(seed=st.integers(0, 99), count=st.integers(3, 45))
def test_pruning_follows_the_papers_rule_step_by_step(seed, count):
    torch.manual_seed(seed)
    atoms = unit(torch.randn(count, 5, dtype=torch.float64))
    left, expected = list(range(count)), []
    while len(left) > 2:
        table = (atoms[left] @ atoms[left].T).abs().fill_diagonal_(0)
        pair = divmod(int(table.argmax()), len(left))
        expected.append(left.pop(max(pair, key=lambda row: table[row].topk(2).values[1])))
    assert pruning.removal_order(atoms, keep=2).tolist() == expected


def test_the_knee_is_where_the_curve_bends():
    sizes = list(range(10, 400, 10))
    assert pruning.knee(sizes, [max(0.1, 1.6 - size / 100) - size / 1e4 for size in sizes]) == 150


@pytest.mark.parametrize("learner", ["online", "lewicki"])
def test_learning_lowers_the_held_out_error_and_more_atoms_lower_it_further(learner):
    settings = Training(learner=learner, n_atoms=40, frame_s=0.004, steps=40, n_exemplars=50, n_bases=3)
    library = Library.of(list(voice("low", 8000).chunk(6)), 8000, settings)
    state = library.first_state()
    before = library.reduce(state.atoms)
    list(library.learn(state))
    after = library.reduce(state.atoms)
    assert after.errors[-1] < before.errors[-1] and after.errors[-1] < after.errors[0] / 2
    assert library.model(after).atoms.shape == (40, 32)


@pytest.mark.parametrize("audio", [torch.zeros(16_000), torch.randn(100)])
def test_silent_or_tiny_training_audio_is_refused(audio):
    with pytest.raises(sepkit.InputError, match="silent or too short"):
        sepkit.train(audio, 8000)


def test_finetuning_raises_the_snr_on_unheard_speech_and_can_resume():
    voices = [voice(name, 8000, 14) / voice(name, 8000, 14).std() for name in ("low", "high")]
    heard, unheard = [x[:88_000] for x in voices], torch.stack([x[88_000:] for x in voices])
    models = [sepkit.train(x, 8000, frame_s=0.008, steps=10, n_exemplars=10) for x in heard]
    tuner, resumed = (Tuner(models, torch.ones(1, 2), Finetuning(steps=40)) for _ in range(2))
    before = tuner.score(unheard)
    for progress in tuner.learn(heard):
        if progress.step == 37:
            resumed.restore({name: x.detach().clone() for name, x in tuner.state().items()}, 37)
    assert tuner.score(unheard) > before + 0.2
    assert len(list(resumed.learn(heard))) == 3
    torch.testing.assert_close(resumed.models()[0].atoms, tuner.models()[0].atoms)
