"""A list of pulses is obeyed, whatever the search makes of the recording."""

import numpy as np
import pytest
import torch

import sepkit
from sepkit.methods import Pulse
from tests.helpers import RATE, ring, scene_at, snr, stun
from tests.second_device import FAR, SecondDevice, is_far

DEAF = Pulse(sensitivity=1e-200)
BEEP = {"beep": ring(1500, 0.06, 0.24)}


def rows_of(scene, off_s=0.0):
    moves, names = np.random.default_rng(0).uniform(-off_s, off_s, len(scene.kinds)), list(scene.examples)
    return [(round(t, 3), names[k]) for t, k in zip(scene.onsets_s.numpy() + moves, scene.kinds, strict=True)]


def cleaned(scene, rows, **options):
    result = sepkit.separate(scene.mixture, RATE, events=rows, **options)
    return result, snr(scene.background, result.stems["background"])


@pytest.mark.parametrize("method", [Pulse(), DEAF, Pulse(block_s=1)], ids=["found", "not found", "in blocks"])
def test_marks_placed_by_hand_are_refined_and_keep_their_kinds(method):
    scene = stun(4)
    rows = rows_of(scene, 0.005)
    result, quality = cleaned(scene, rows[::-1], known=scene.examples, method=method)
    assert quality > 35 and [(x.template, x.given) for x in result.events] == [(name, True) for _, name in rows]
    np.testing.assert_allclose(result.events.rows["time_s"], scene.onsets_s, atol=2e-4)
    assert ["learned from its" in x for x in result.warnings] == [True, True] * (method is DEAF)


def test_a_wrong_kind_and_a_pulse_that_is_not_there_are_kept_as_given():
    scene = stun(3)
    rows = [(0.05, "open"), *rows_of(scene)]
    rows[9] = rows[9][0], "OPEN" if rows[9][1] == "loaded" else "Loaded"
    result, quality = cleaned(scene, rows, known=scene.examples)
    assert quality > 15 and [x.template for x in result.events] == [name.lower() for _, name in rows]


def test_a_results_own_events_can_be_cut_and_given_back():
    scene = stun(3)
    found = sepkit.separate(scene.mixture, RATE, known=scene.examples).events
    known = sepkit.separate(scene.mixture, RATE, known=scene.examples, events=found[:10]).stems["known"]
    rest = round(found[10].time_s * RATE) - 40
    assert snr(scene.known[:rest], known[:rest]) > 28 and snr(scene.mixture[rest:], (scene.mixture - known)[rest:]) > 60
    assert not found.rows["given"].any()
    assert not sepkit.separate(scene.mixture, RATE, known=scene.examples, events=[]).stems["known"].any()


def test_without_examples_the_kinds_are_the_users_own():
    scene = stun(3)
    result, quality = cleaned(scene, rows_of(scene, 0.003))
    assert quality > 25 and set(result.events.names) == {"open", "loaded"}


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("aided", [False, True])
@pytest.mark.parametrize("sound", [None, BEEP], ids=["tick", "beep"])
def test_pulses_too_few_for_the_search_are_removed(sound, aided, count):
    scene = scene_at([0.5, 1.4, 2.4][:count], sound, seconds=3, level_db=0)
    result, quality = cleaned(scene, scene.onsets_s, known=scene.examples if aided else None, method=DEAF)
    assert len(result.events) == count and quality > (20 if aided else 15 if count > 1 else 6)


def test_a_kind_that_the_search_missed_is_removed_beside_one_that_it_found():
    examples = {"tick": ring(3000, 0.001, 0.01)} | BEEP
    scene = scene_at(torch.arange(12) * 0.2 + 0.3, {"tick": examples["tick"]}, seconds=3)
    scene.mixture[RATE // 10 :][: len(BEEP["beep"])] += 0.02 * scene.background.std() * BEEP["beep"]
    result, quality = cleaned(scene, [*rows_of(scene), {"Time_s": 0.1, "template": "beep"}], known=examples)
    assert quality > 25 and [x.template for x in result.events] == ["beep"] + 12 * ["tick"]


def test_sounds_that_never_repeat_exactly_are_timed_by_their_pattern():
    scene, starts = scene_at([1.0], seconds=5), torch.arange(11) * 6400 + 4000
    audio, hisses = scene.background.clone(), torch.randn(12, 1600).diff() * torch.exp(-torch.arange(1599) / 400)
    for start, hiss in zip(starts, hisses, strict=False):
        audio[start : start + 1599] += 4 * scene.background.std() * hiss
    marks = starts / RATE + torch.linspace(-0.012, 0.012, 11)
    result = sepkit.separate(audio, RATE, known={"hiss": hisses[-1]}, events=marks)
    assert np.std(result.events.rows["time_s"] - starts.numpy() / RATE) < 0.003
    assert snr(scene.background, result.stems["background"]) > snr(scene.background, audio) + 8


@pytest.mark.parametrize("aided", [False, True])
def test_a_list_is_obeyed_on_another_device(aided):
    scene = stun(1.5)
    audio, known = torch.stack([scene.mixture, scene.mixture.roll(3)]), scene.examples if aided else None
    with SecondDevice():
        result = sepkit.separate(audio.to(FAR), RATE, known=known, events=rows_of(scene), method=DEAF)
    assert len(result.events) == len(scene.kinds) and is_far(result.stems["known"])


def test_silence_and_the_recordings_very_ends_may_be_listed():
    scene = stun(2)
    for audio, known in ((0 * scene.mixture, None), (0 * scene.mixture, scene.examples), (scene.mixture, None)):
        result = sepkit.separate(audio, RATE, known=known, events=[(0, "open"), (1, "open"), (2, "open")])
        assert len(result.events) == 3 and result.stems["background"].isfinite().all()


@pytest.mark.parametrize(
    ("events", "options", "message"),
    [
        ([(0.5, "open"), (0.7, "opne")], {}, "row 2: opne is not a kind.*loaded, open"),
        ([(0.5, "open"), 0.7], {}, "row 2: there are several kinds"),
        ([(1.5, "open"), (0.5, "open")], {}, "row 1: 1.5 s is outside the recording"),
        ([(0.5, "open"), (-0.1, "open")], {}, "row 2: -0.1 s is outside"),
        ([(0.5, "open"), (0.2, "open"), (0.5, "Open")], {}, "rows 1 and 3 list the same pulse"),
        ([("soon", "open")], {}, "row 1: 'soon' is not a time"),
        (0.5, {}, "events must be"),
        ([(0.5, "open")], {"method": "sbmca"}, "events needs method=pulse"),
    ],
)
def test_a_mistake_is_named_with_its_row(events, options, message):
    scene = stun(1)
    with pytest.raises(sepkit.InputError, match=message):
        sepkit.separate(scene.mixture, RATE, known=scene.examples, events=events, **options)
