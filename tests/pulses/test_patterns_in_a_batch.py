from collections import Counter

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import sepkit
from sepkit import scenes
from sepkit.dsp.lockstep import in_lockstep
from sepkit.dsp.recording import Example, Recording
from sepkit.pulses.learn import search
from sepkit.pulses.learn.sample import Sample
from sepkit.pulses.series import widest
from tests.helpers import RATE, mistakes, stun, voice


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.counts[function] += 1
        return function(*args, **(kwargs or {}))


def bursts():
    return scenes.drawn_scene(voice(seconds=4), RATE, "burst", seed=5, level_db=10, count=20, period_s=0.25)


@pytest.mark.parametrize("aided", [True, False])
def test_varying_sounds_give_in_a_batch_the_events_that_they_give_alone(aided, device):
    scene = bursts()
    clips = [x.to(device) for x in (scene.mixture, scene.background[:41_000], 0.1 * scene.mixture[777:50_001])]
    known = scene.examples if aided else None
    together = sepkit.separate_many(clips, RATE, known=known)
    assert mistakes(scene.onsets_s, together[0].events, within=0.03) <= 1 and not together[1].events
    for clip, result in zip(clips, together, strict=True):
        alone = sepkit.separate(clip, RATE, known=known)
        for name, tolerance in (("time_s", 1e-4), ("confidence", 1e-2)):
            np.testing.assert_allclose(result.events.rows[name], alone.events.rows[name], atol=tolerance)
        odds = [x.details["decisions"][0]["log_odds"] for x in (result, alone)]
        assert odds[0] == pytest.approx(odds[1], abs=0.05)


@pytest.mark.parametrize("aided", [True, False])
def test_six_recordings_patterns_take_few_more_operations_than_one(aided):
    scene, totals = bursts(), []
    known = (Example("burst", scene.examples["burst"], RATE),) * aided
    (own,) = search.searches(known, RATE, 1.0, by_pattern=True)
    for count in (1, 6):
        clips = [Recording.of(scene.mixture[None, 999 * k : 36_000 + 2500 * k], RATE) for k in range(count)]
        with torch.inference_mode(), Calls() as mode:
            in_lockstep(lambda x: own.pattern_looks(Sample.of(x, [(0, x.length)])), clips)
        totals.append(mode.counts.total())
    assert totals[1] < 2 * totals[0]


def test_each_row_has_its_own_radius():
    values, radii = torch.randn(5, 90), [0, 1, 7, 40, 200]
    for row, radius, found in zip(values, radii, widest(values, radii), strict=True):
        assert torch.equal(found, functional.max_pool1d(row[None], 2 * radius + 1, 1, radius)[0])


def test_clear_clicks_of_named_kinds_need_no_spectrogram(monkeypatch):
    monkeypatch.delattr(Sample, "heard")
    scene = stun(seconds=3)
    assert mistakes(scene.onsets_s, sepkit.separate(scene.mixture, RATE, known=scene.examples).events) == 0


def test_the_windows_chosen_do_not_depend_on_how_many_are_read_at_once(monkeypatch):
    scene, starts = bursts(), []
    audio = torch.cat([scene.mixture, scene.background, scene.mixture, scene.background])
    (own,) = search.searches((Example("burst", scene.examples["burst"], RATE),), RATE, 1.0, by_pattern=True)
    monkeypatch.setattr(search, "WINDOW_S", 2.0)
    monkeypatch.setattr(search, "SAMPLE_S", 4.0)
    for samples in (1, 2**22):
        monkeypatch.setattr(search, "SAMPLES_AT_ONCE", samples)
        looks = own.through(Recording.of(audio[None], RATE))
        starts.append((looks.sample.starts, looks.tries))
    assert starts[0] == starts[1] and all(start // (4 * RATE) in (0, 2) for start, *_ in starts[0][0])
