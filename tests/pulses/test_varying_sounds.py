import numpy as np
import pytest
import torch

import sepkit
from sepkit import scenes
from sepkit.dsp.framing import place_at
from sepkit.dsp.lockstep import in_lockstep
from sepkit.dsp.recording import Example, Recording
from sepkit.pulses.detect.stage import detect_pulses
from sepkit.pulses.learn.stage import learn_source
from sepkit.scenes.sounds import Draw
from tests.helpers import RATE, mistakes, snr, voice


def judged(seed):
    """The confidence of each pulse that is listed for a faint sound among knocks and talk, and whether it is right."""
    speech, sound = voice(), ("burst", "tick", "tone")[seed % 3]
    clutter = Draw(seed, RATE, speech).clutter(len(speech))
    background = speech.roll(9000 * seed) / speech.std() + clutter / clutter.std()
    scene = scenes.drawn_scene(background, RATE, sound, seed=seed, level_db=-5, steady=seed % 2 == 0, count=20)
    audio, known = scene.mixture[None], (Example(sound, scene.examples[sound], RATE),)
    source = learn_source(Recording.of(audio, RATE), known, sensitivity=1.0)
    rows = source.events(detect_pulses(source, audio)).rows
    return np.stack([rows["confidence"], (np.abs(rows["time_s"][:, None] - scene.onsets_s.numpy()) < 0.03).any(1)])


def test_confidence_tells_how_often_a_varying_sounds_pulses_are_right():
    with torch.inference_mode():
        confidence, right = np.concatenate(in_lockstep(judged, range(7000, 7018)), 1)
    sure = confidence > 0.95
    assert sure.sum() > 30 and (~sure).sum() > 30 and right[sure].mean() > right[~sure].mean()
    for own in (sure, ~sure):
        assert right[own].mean() == pytest.approx(confidence[own].mean(), abs=0.1)


@pytest.mark.parametrize("shown", ["both arrivals", "one sound"])
def test_a_pair_is_one_pulse_only_if_the_example_holds_both(shown):
    onsets_s, lag_s, draw = torch.tensor([0.3, 1.2, 2.5, 3.3, 4.4, 5.4]), 0.11, Draw(2, RATE, torch.zeros(0))
    example, *bursts = draw.coloured(draw.normal(7, 480), 3000, 1) * torch.exp(-torch.arange(480) / 120)
    first, second = (place_at(torch.stack(bursts), ((onsets_s + x) * RATE).long(), 6 * RATE) for x in (0, lag_s))
    speech = voice() * (torch.arange(6 * RATE) > 0.6 * RATE) + 0.01 * voice().std() * draw.normal(6 * RATE)
    known = (first + 0.8 * second) * (4 * speech.std() / example.std())
    if shown == "both arrivals":
        result = sepkit.separate(known + speech, RATE, known_span=[0.25, 0.5])
    else:
        result, onsets_s = sepkit.separate(known + speech, RATE, known=example), torch.cat([onsets_s, onsets_s + lag_s])
    assert mistakes(onsets_s, result.events, within=0.02) == 0 and snr(known, result.stems["known"]) > 10
