import torch

import sepkit
from sepkit import scenes
from sepkit.dsp.recording import Example, Recording
from sepkit.dsp.resampling import resample
from sepkit.pulses.detect.stage import detect_pulses
from sepkit.pulses.learn.stage import learn_source
from tests.helpers import RATE, mistakes, voice


def spliced(seed):
    """Telephone speech at a higher rate, whose pieces are joined in another order."""
    speech = resample(voice("high", 8000, 4, seed), 8000, RATE)
    loud = (speech.abs() > 2 * speech.std()).nonzero()[:, 0]
    return torch.cat(speech.tensor_split(loud[len(loud) // 12 :: len(loud) // 6].tolist())[::-1])


def test_edits_are_not_taken_for_pulses_and_do_not_hide_a_few_true_ones():
    clean, known = [spliced(seed) for seed in range(6)], scenes.discharges(RATE, torch.zeros(0))
    assert not any(x.events for x in sepkit.separate_many(clean, RATE, known=known))
    onsets_s = torch.tensor([0.4, 1.1, 2.9, 3.3]).double()
    scene = scenes.pulses_over(clean[0], RATE, known, onsets_s, torch.zeros(4).long(), level_db=-15)
    assert mistakes(onsets_s, sepkit.separate(scene.mixture, RATE, known=known).events) == 0


def test_a_source_that_sounds_once_in_a_long_recording_is_expected_less_elsewhere():
    scene = scenes.drawn_scene(voice(seconds=4), RATE, "burst", seed=5, level_db=10, count=12, period_s=0.25)
    long = torch.cat([scene.mixture, 0.01 * scene.background.std() * torch.randn(68 * RATE)])
    known = (Example("burst", scene.examples["burst"], RATE),)
    brief, rare = (learn_source(Recording.of(x[None], RATE), known, sensitivity=1) for x in (scene.mixture, long))
    assert rare.parts[0].detector.rhythm.stray_rate < brief.parts[0].detector.rhythm.stray_rate / 3
    assert mistakes(scene.onsets_s, rare.events(detect_pulses(rare, long[None])), within=0.03) == 0
