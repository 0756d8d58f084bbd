import itertools

import pytest
import torch

import sepkit
from sepkit import scenes
from sepkit.dsp.events import Events
from sepkit.dsp.framing import place_at
from sepkit.scenes.sounds import Draw
from tests.helpers import RATE, mistakes, ring, snr, stun, voice


def beeps(onsets_s, seconds, lasts_s=0.12):
    time = torch.arange(round(lasts_s * RATE)) / RATE
    beep = torch.sin(2 * torch.pi * 2100 * time) * (time / 0.005).clamp(max=1) * ((lasts_s - time) / 0.005).clamp(max=1)
    return place_at(beep.expand(len(onsets_s), -1), (onsets_s * RATE).long(), seconds * RATE), beep


@pytest.mark.parametrize(("sound", "aided"), [("tone", True), *itertools.product(["burst", "tick"], [True, False])])
def test_sounds_of_every_sort_are_listed_and_lowered(sound, aided):
    scene = scenes.drawn_scene(voice(seconds=8), RATE, sound, seed=5, level_db=10, count=20)
    result = sepkit.separate(scene.mixture, RATE, known=scene.examples if aided else None)
    assert mistakes(scene.onsets_s, result.events, within=0.03) <= 1
    assert snr(scene.background, result.stems["background"]) > snr(scene.background, scene.mixture) + 6


@pytest.mark.parametrize(("period_s", "lasts_s"), [(0.45, 0.12), (2.2, 1.5)])
def test_beeps_in_silence_are_found_without_a_warning(period_s, lasts_s, device):
    onsets_s = torch.arange(0.2, 9 - period_s, period_s)
    known, beep = beeps(onsets_s, 9, lasts_s)
    result = sepkit.separate(known.to(device), RATE, known=beep)
    assert mistakes(onsets_s, result.events, within=0.02) == 0 and not result.warnings
    assert snr(known, result.stems["known"]) > 20


@pytest.mark.parametrize(("seed", "period_s"), [(8, 0.34), (12, 0.21), (36, 0.24)])
def test_a_dense_alarm_under_speech_is_listed_beyond_the_talkers_pauses(seed, period_s):
    scene = scenes.drawn_scene(voice(seconds=8), RATE, "tone", seed=seed, level_db=-3, period_s=period_s)
    assert mistakes(scene.onsets_s, sepkit.separate(scene.mixture, RATE, known=scene.examples).events, within=0.03) <= 2


def test_beeps_over_speech_need_no_example():
    onsets_s, speech = torch.arange(0.3, 5.5, 0.6), voice()
    result = sepkit.separate(3 * speech.std() * beeps(onsets_s, 6)[0] + speech, RATE)
    assert mistakes(onsets_s, result.events, within=0.02) == 0 and snr(speech, result.stems["background"]) > 15


def test_a_mark_finds_the_other_pulses_and_leaves_no_hole():
    onsets_s, background = torch.arange(0.3, 5.5, 0.6), 0.02 * torch.randn(6 * RATE)
    result = sepkit.separate(beeps(onsets_s, 6)[0] + background, RATE, known_span=[0.85, 1.1])
    assert mistakes(onsets_s, result.events, within=0.02) == 0
    assert result.stems["background"].view(-1, 800).std(1).min() > 0.7 * background.std()


def test_a_marked_sound_that_never_recurs_is_left_with_a_warning():
    audio = beeps(torch.tensor([1.0]), 4)[0] + 0.02 * torch.randn(4 * RATE)
    result = sepkit.separate(audio, RATE, known_span=[0.95, 1.2])
    assert not result.events and "anywhere else" in result.warnings[0]
    assert torch.equal(result.stems["background"], audio)


def hum(seconds):
    turn = 2 * torch.pi * 50 * torch.arange(seconds * RATE).double() / RATE
    return sum(torch.sin(k * turn + k * k) / k for k in range(1, 8)).float()


def test_a_hum_is_removed_and_the_result_says_so():
    speech = voice(seconds=6)
    result = sepkit.separate(speech + 3 * speech.std() * hum(6), RATE)
    assert not result.events and "steady sound" in result.warnings[0]
    assert snr(speech, result.stems["background"]) > 12


def test_a_hum_that_is_not_there_is_not_removed():
    assert not sepkit.separate(voice(seconds=5), RATE, known=hum(4)).stems["known"].any()


@pytest.mark.parametrize("seed", range(900, 904))
def test_knocks_and_yelps_at_random_are_no_source(seed):
    audio = Draw(seed, RATE, torch.zeros(0)).clutter(6 * RATE)
    result = sepkit.separate(audio, RATE)
    assert not result.events and result.warnings and not result.details["decisions"][0]["present"]


def test_a_click_that_sounds_in_one_corner_of_a_long_recording_is_found():
    onsets_s, click = 66 + torch.arange(12) / 4, ring(1800, 0.002, 0.02)
    audio = 0.02 * torch.randn(72 * RATE) + place_at(click.expand(12, -1), (onsets_s * RATE).long(), 72 * RATE)
    assert mistakes(onsets_s, sepkit.separate(audio, RATE, known=click).events) == 0


def test_a_rhythm_with_many_beats_missing_carries_a_warning():
    events = sepkit.separate(stun().mixture, RATE, known=stun().examples).events
    assert not events.doubts() and "beats" in events[torch.arange(len(events)).numpy() % 4 > 0].doubts()[0]


def test_a_sound_that_is_held_past_the_limit_is_refused():
    known, beep = beeps(torch.tensor([0.5, 5.0, 9.5]), 14, 3.0)
    with pytest.raises(sepkit.InputError, match=r"one sound of 3\.0 s"):
        sepkit.separate(known + 0.01 * torch.randn(len(known)), RATE, known=beep)


@pytest.mark.parametrize("accented", [False, True])
def test_a_mark_with_speech_or_an_accent_in_it_still_gives_the_exact_click(accented):
    onsets_s, speech = torch.arange(0.5, 8, 0.5), voice(seconds=8) * (torch.arange(8 * RATE) > 2.4 * RATE * accented)
    clicks = torch.stack([ring(3100 if accented and k % 4 == 0 else 1800, 0.002, 0.02) for k in range(len(onsets_s))])
    known = 4 * speech.std() * place_at(clicks / clicks.abs().max(), (onsets_s * RATE).long(), 8 * RATE)
    result = sepkit.separate(known + speech, RATE, known_span=[0.4, 2.4] if accented else [1.45, 1.7])
    assert mistakes(onsets_s, result.events, within=0.005) == 0 and snr(known, result.stems["known"]) > 20


def test_an_engine_is_not_taken_out_of_a_recording_without_it():
    draw = Draw(3, RATE, torch.zeros(0))
    engine = 0.02 * draw.coloured(draw.normal(9 * RATE), 200, 1) + 0.01 * hum(9)
    example, heard, speech = engine[: 3 * RATE], engine[3 * RATE :], voice(seconds=6)
    speech = speech * heard.std() / speech.std()
    assert snr(speech, sepkit.separate(speech + heard, RATE, known=example).stems["background"]) > 5
    assert not sepkit.separate(speech + heard.std() * draw.clutter(6 * RATE), RATE, known=example).stems["known"].any()


def test_a_burst_tells_how_many_of_its_seconds_are_in_doubt():
    times, sure = torch.arange(10) / 10, torch.tensor([1.0] * 7 + [0.55] * 3)
    (burst,) = Events.of(times, (times > 0.45).long(), sure, sure, ("open", "loaded"), 0.1).bursts()
    assert burst.doubtful_s == pytest.approx(0.3) and burst.seconds["loaded"] == pytest.approx(0.5)
