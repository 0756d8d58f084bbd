import numpy as np
import pytest
import torch

from sepkit.dsp.events import Events
from sepkit.dsp.pulse_table import PulseTable
from sepkit.dsp.recording import Example, Recording
from sepkit.methods import Pulse
from sepkit.methods.protocol import Given
from sepkit.pipeline.streaming import stream
from sepkit.pulses.detect.stage import detect_pulses
from sepkit.pulses.learn.stage import learn_source
from sepkit.pulses.listed.fitting import fit_listed
from sepkit.pulses.remove.stage import remove_pulses
from tests.helpers import RATE, snr, stun


def examples(scene):
    return tuple(Example(name, x, RATE) for name, x in scene.examples.items())


def typed(scene, rows=slice(None)):
    """Times to the millisecond, and kinds."""
    times, kinds = scene.onsets_s.round(decimals=3)[rows], scene.kinds[rows]
    return Events.of(times, kinds, 0 * times, 0 * times, tuple(scene.examples), 0)


@pytest.fixture(scope="module")
def source():
    scene = stun()
    return learn_source(Recording.of(scene.mixture[None], RATE), examples(scene), sensitivity=1)


def test_learning_gives_the_kinds_their_shapes_and_the_period(source):
    assert source.templates.names == ("loaded", "open") and source.period == pytest.approx(1 / 19, rel=0.03)
    for learned, true in zip(source.templates.waves[:, 0], stun().examples.values(), strict=True):
        assert np.correlate(learned, true, "full").max() > 0.99 * learned.norm() * true.norm()


def test_detection_gives_the_times_and_kinds_in_other_audio(source):
    scene = stun(seed=3)
    pulses = detect_pulses(source, scene.mixture[None])
    torch.testing.assert_close(pulses.time / RATE, scene.onsets_s, atol=2e-4, rtol=0)
    assert torch.equal(pulses.kind, scene.kinds) and pulses.confidence.median() > 0.99


def test_confidence_is_about_the_share_that_is_right():
    sure, right = [], []
    for seed in range(4):
        scene = stun(seed=seed, level_db=-20, noise=0.3)
        source = learn_source(Recording.of(scene.mixture[None], RATE), examples(scene), sensitivity=1)
        pulses = detect_pulses(source, scene.mixture[None])
        near = (pulses.time[:, None] / RATE - scene.onsets_s).abs() < 0.001
        sure.append(pulses.confidence)
        right.append((near & (pulses.kind[:, None] == scene.kinds)).any(1).float())
    sure, right = torch.cat(sure), torch.cat(right)
    doubtful = sure < 0.9
    assert doubtful.sum() > 20 and right[doubtful].mean() < right[~doubtful].mean() - 0.1
    assert abs(sure.mean() - right.mean()) < 0.08


def test_removal_takes_out_the_listed_pulses_and_no_others(source):
    scene, middle = stun(seed=3), 4 * RATE
    audio = scene.mixture[None]
    sound = remove_pulses(source, audio, fit_listed(source, audio, typed(scene, scene.onsets_s < 4)))[0][0]
    assert snr(scene.known[:middle], sound[:middle]) > 28 and not sound[middle:].any()


def test_each_block_takes_its_own_part_of_the_list():
    scene = stun()
    recording = Recording.of(scene.mixture[None], RATE)
    fitted = Pulse(block_s=2).fit(recording, Given(examples(scene), events=PulseTable.given(typed(scene))))
    pieces = [piece.parts for piece in stream(fitted, recording)]
    assert len(pieces) == 3 and snr(scene.known, torch.cat([x.stems["known"][0] for x in pieces])) > 28
    assert np.concatenate([x.events.rows["kind"] for x in pieces]).tolist() == scene.kinds.tolist()
