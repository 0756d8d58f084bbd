import pytest
import torch

import sepkit
from sepkit import scenes
from sepkit.dsp.framing import place_at
from sepkit.dsp.resampling import resample
from sepkit.pulses.detect.neighbours import without_reflections
from sepkit.pulses.fits import Fits
from sepkit.pulses.remove.revision import on_every_beat
from sepkit.scenes.sounds import Draw
from tests.helpers import RATE, mistakes, ring, scene_at, share_labelled_right, snr, stun, voice


@pytest.mark.parametrize(("echo_s", "speed", "least_db"), [(0.5, 0.0, 22), (0.3, 0.2, 10)])
def test_dry_examples_remove_a_source_in_a_room_and_tell_how_far(echo_s, speed, least_db, device):
    scene = scenes.with_a_room(stun(level_db=0), echo_s, speed, seed=2)
    result = sepkit.separate(scene.mixture.to(device), RATE, known=scene.examples)
    lowered_db = snr(scene.known, result.stems["known"])
    assert mistakes(scene.onsets_s, result.events) <= 2 and share_labelled_right(scene, result.events) > 0.9
    assert lowered_db > least_db
    assert next(result.events.bursts()).lowered_db == pytest.approx(lowered_db, abs=7)
    torch.testing.assert_close(sum(result.stems.values()).cpu(), scene.mixture)


def test_every_channel_has_its_own_echo():
    dry = stun(seconds=4, level_db=0)
    known = torch.stack([scenes.with_a_room(dry, 0.3, seed=seed).known for seed in (0, 1)])
    found = sepkit.separate(known + dry.background, RATE, known=dry.examples).stems["known"]
    assert min(map(snr, known, found, strict=True)) > 20


def test_echoes_cross_the_edges_of_blocks():
    scene = scenes.with_a_room(stun(seconds=4, level_db=0), 0.3)
    result = sepkit.separate(scene.mixture, RATE, known=scene.examples, method=sepkit.methods.Pulse(block_s=2))
    assert mistakes(scene.onsets_s, result.events) <= 1 and snr(scene.known, result.stems["known"]) > 20


@pytest.mark.parametrize("seed", [11, 12])
def test_a_slowly_moving_source_keeps_its_kinds_and_an_honest_confidence(seed):
    scene = scenes.with_a_room(stun(seconds=4, level_db=0), 0.3, 0.05, seed=seed)
    events = sepkit.separate(scene.mixture, RATE, known=scene.examples).events
    right = share_labelled_right(scene, events)
    assert right > 0.95 and events.rows["confidence"].mean() < right + 0.04


@pytest.mark.parametrize("seed", [0, 1])
def test_a_recording_may_end_within_a_burst_over_a_voice_that_lacks_the_highs(seed):
    speech = resample(voice(rate=8000, seconds=3, seed=seed), 8000, RATE)
    scene = scenes.with_a_room(scenes.stun_scene(speech, RATE, seed=seed), 0.5, seed=seed)
    assert snr(scene.known, sepkit.separate(scene.mixture, RATE, known=scene.examples).stems["known"]) > 22


@pytest.mark.parametrize("seed", [0, 1])
def test_a_strictly_regular_train_in_a_room_keeps_its_kinds_and_its_silent_pause(seed):
    times = 0.3 + torch.arange(50).double() / 12
    times = times[(times < 2.5) | (times > 3)]
    scene = scene_at(times, scenes.discharges(RATE, torch.zeros(0)), (1.3 * times).long() % 2, seconds=5)
    scene.background[round(2.4 * RATE) : round(3.1 * RATE)] *= 0.01
    scene = scenes.with_a_room(scene, 0.5, seed=seed)
    result = sepkit.separate(scene.mixture, RATE, known=scene.examples)
    assert not mistakes(times, result.events) and share_labelled_right(scene, result.events) == 1
    assert snr(scene.known, result.stems["known"]) > 22


def test_a_steady_train_gets_its_missed_beats_and_doubts_its_strays():
    beats = torch.arange(40) * 800.0
    times = torch.cat([beats[:10], beats[13:], torch.tensor([20_300.0])]).sort().values
    found = Fits.at(times, torch.zeros(len(times), dtype=torch.long), torch.ones(len(times)))
    revised = on_every_beat(found, torch.randn(2 * RATE), 810, rate=RATE)
    stray = revised.time == 20_300
    torch.testing.assert_close(revised.time[~stray], beats.double())
    assert revised.gain[stray] < 0.5 and (revised.confidence < 1).nonzero()[:, 0].tolist() == [10, 11, 12, 26]


def test_strong_reflections_are_not_counted_as_pulses_but_a_fast_train_is():
    def kept(times):
        return without_reflections(Fits.at(times, torch.zeros(len(times), dtype=torch.long), 1 + 0 * times), RATE).time

    beats = torch.arange(30) * 840.0
    torch.testing.assert_close(kept(torch.cat([beats, beats[::2] + 64]).sort().values), beats.double())
    assert len(kept(torch.arange(200) * 74.0)) == 200


def test_held_notes_are_not_taken_for_an_echo():
    draw, time = Draw(4, RATE, torch.zeros(0)), torch.arange(8 * RATE) / RATE
    music = sum(torch.sin(2 * torch.pi * draw.scale(200, 3000) * time) for _ in range(12)) + 0.01 * draw.normal(
        len(time)
    )
    starts = (torch.arange(0.3, 7.8, 0.5) * RATE).long()
    known = 4 * place_at(ring(1800, 0.002, 0.02).expand(len(starts), -1), starts, len(time))
    assert snr(known, sepkit.separate(known + music, RATE, known=ring(1800, 0.002, 0.02)).stems["known"]) > 25
