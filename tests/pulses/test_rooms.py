import pytest
import torch

import sepkit
from sepkit import scenes
from tests.helpers import RATE, mistakes, share_labelled_right, snr, stun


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
    assert min(map(snr, known, found)) > 20


def test_echoes_cross_the_edges_of_blocks():
    scene = scenes.with_a_room(stun(seconds=4, level_db=0), 0.3)
    result = sepkit.separate(scene.mixture, RATE, known=scene.examples, method=sepkit.methods.Pulse(block_s=2))
    assert mistakes(scene.onsets_s, result.events) <= 1 and snr(scene.known, result.stems["known"]) > 20
