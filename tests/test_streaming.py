import threading
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_limits

import sepkit
from sepkit.abreast import two_abreast
from sepkit.convoy import in_convoy, shared
from sepkit.methods import McaDct, Pulse
from sepkit.pulses.examples import read
from sepkit.pulses.source import learn_sources
from sepkit.recording import Recording
from tests.helpers import RATE, mistakes, scene_at, snr, stun, voice


@pytest.mark.parametrize("kind", [Pulse, McaDct])
def test_pulses_on_a_blocks_edge_are_listed_once_and_streaming_costs_under_half_a_decibel(kind):
    scene = scene_at(np.arange(1, 120) / 20 - 1 / RATE, gain_spread=0.1, noise=0.02)
    whole, streamed = (
        sepkit.separate(scene.mixture, RATE, known=scene.examples, method=kind(block_s=x)) for x in (60, 2)
    )
    assert not mistakes(scene.onsets_s, streamed.events) and len(list(streamed.events.bursts())) == 1
    assert snr(scene.known, streamed.stems["known"]) > snr(scene.known, whole.stems["known"]) - 0.5
    torch.testing.assert_close(sum(streamed.stems.values()), scene.mixture)


def thread_count(count):
    torch.get_num_threads()  # torch's first use would undo the limit
    return threadpool_limits(count, "openmp")


def test_blocks_taken_two_at_once_give_what_they_give_one_by_one():
    scene, results = stun(seconds=8), []
    for threads in (1, 2):
        with thread_count(threads):
            results.append(sepkit.separate(scene.mixture, RATE, known=scene.examples, method=Pulse(block_s=2)))
    assert snr(*(x.stems["known"] for x in results)) > 60 and len(results[0].events) == len(results[1].events)


def test_two_abreast_keeps_the_order_reads_little_ahead_and_gives_the_threads_back():
    drawn, both = [], threading.Barrier(2, timeout=20)

    def work(block):
        if block < 2:
            both.wait()
        return 12 // (3 - int(block)), torch.get_num_threads()

    with thread_count(4):
        done = two_abreast(work, (drawn.append(k) or torch.tensor(k) for k in range(100)))
        assert [next(done) for _ in range(3)] == [(4, 2), (6, 2), (12, 2)] and len(drawn) == 5
        with pytest.raises(ZeroDivisionError):
            next(done)
        assert torch.get_num_threads() == 4


def test_a_short_recording_is_not_searched_again_and_other_audio_is():
    scene = stun(seconds=3)
    audio, examples = scene.mixture[None], tuple(read(name, x[None], RATE) for name, x in scene.examples.items())
    (source,) = learn_sources(Recording.of(audio, RATE), examples, sensitivity=1).parts
    assert source.find(audio.clone())[1] is source.find(audio)[1]
    for given in (audio, audio.roll(100)):
        assert torch.equal(source.find(given)[1], replace(source, searched=None).find(given)[1])


def test_one_burst_late_in_a_long_recording_is_found():
    scene, audio = stun(seconds=4), voice(seconds=100).clone()
    audio[83 * RATE : 87 * RATE] += scene.known * audio.std() / scene.background.std()
    assert not mistakes(scene.onsets_s + 83, sepkit.separate(audio, RATE, known=scene.examples).events)


def test_a_sample_reads_a_bounded_amount_spread_over_the_recording():
    starts = []
    recording = Recording(100, 1, 10**6, lambda start, stop: starts.append(start) or torch.randn(1, stop - start))
    assert recording.sample(40).shape == (1, 4000) and len(starts) == 4 and np.diff(sorted(starts)).min() > 200_000


def test_a_convoy_joins_like_calls_and_keeps_failures_apart():
    sizes = []

    @shared
    def scaled(rows, factor):
        sizes.append(len(rows))
        return rows * factor

    def work(count, factor):
        return scaled(scaled(torch.ones(count), factor), 1 / factor)

    futures = in_convoy([partial(work, 1, 2), partial(work, 2, 2), partial(work, 4, 4), partial(work, 8, 0)])
    assert [x.result().sum() for x in futures[:3]] == [1, 2, 4] and isinstance(
        futures[3].exception(), ZeroDivisionError
    )
    assert sizes == [3, 4, 8, 3, 4]
