"""Recordings that share their tensor operations keep their own results."""

import numpy as np
import pytest
import torch

import sepkit
from sepkit.methods import Pulse
from tests.helpers import RATE, mistakes, stun
from tests.second_device import FAR, SecondDevice
from tests.test_devices import Launches

EXACT = Pulse(variation=False)


def assert_same(result, alone):
    torch.testing.assert_close(result.stems, alone.stems, atol=1e-3, rtol=0)
    assert [x.template for x in result.events] == [x.template for x in alone.events]
    np.testing.assert_allclose(result.events.rows["time_s"], alone.events.rows["time_s"], atol=1e-6)
    assert result.warnings == alone.warnings


def test_many_recordings_get_the_results_that_each_gets_alone(device):
    scene = stun(seconds=2)
    clips = [x.to(device) for x in (scene.mixture, scene.background[:19_000], scene.mixture[4000:])]
    for clip, result in zip(clips, sepkit.separate_many(clips, RATE, known=scene.examples), strict=True):
        assert_same(result, sepkit.separate(clip, RATE, known=scene.examples))


@pytest.mark.parametrize("aided", [True, False])
def test_nor_do_clipping_polarity_level_channels_or_silence_carry_over(aided, device):
    one, other = stun(seconds=2), stun(seconds=3, seed=1).mixture
    stereo = torch.stack([one.mixture, 0.5 * one.mixture.roll(3) + 0.1 * other[: len(one.mixture)]])
    clips = [one.mixture, -1e-3 * other, other.clamp(-2, 2), stereo, stereo.flip(0)[:, 3000:], 0 * other, other[:9]]
    options = {"known": one.examples if aided else None, "method": EXACT, "device": device}
    results = sepkit.separate_many(clips, RATE, **options)
    assert [bool(x.events) for x in results] == [True] * 5 + [False] * 2
    for clip, result in zip(clips, results, strict=True):
        assert_same(result, sepkit.separate(clip, RATE, **options))


def test_sixteen_clips_take_few_more_launches_and_waits_than_one():
    scenes, counts = [stun(seconds=2 + k / 50, seed=k) for k in range(16)], []
    for some in (scenes[:1], scenes):
        with Launches() as mode:
            results = sepkit.separate_many([x.mixture for x in some], RATE, known=scenes[0].examples, method=EXACT)
        counts.append(mode.counts)
    assert sum(mistakes(x.onsets_s, result.events) for x, result in zip(scenes, results, strict=True)) <= 2
    assert counts[1]["launches"] < 3 * counts[0]["launches"] and counts[1]["waits"] < 3 * counts[0]["waits"]


def test_a_long_list_is_taken_in_several_batches(monkeypatch):
    monkeypatch.setattr("sepkit.api.batch_samples", lambda _: 20_000)
    click = np.sin(np.arange(80)) * 0.9 ** np.arange(80)
    clips = (np.tile(np.pad(click, 1000), count) for count in (3, 5, 12, 4, 3))
    assert [len(x.events) for x in sepkit.separate_many(clips, 8000, known=click, method=EXACT)] == [3, 5, 12, 4, 3]
    assert sepkit.separate_many([], 8000) == []


def test_off_the_cpu_a_recordings_blocks_share_their_operations():
    scene, method = stun(seconds=9), Pulse(variation=False, block_s=3)
    result = sepkit.separate(scene.mixture, RATE, known=scene.examples, method=method)
    with SecondDevice():
        far = sepkit.separate(scene.mixture.to(FAR), RATE, known=scene.examples, method=method)
    assert len(far.events) == len(result.events) > 50
    np.testing.assert_allclose(far.events.rows["gain"], result.events.rows["gain"], rtol=1e-3)
