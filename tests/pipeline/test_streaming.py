import threading

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_limits

import sepkit
from sepkit.dsp.recording import Recording
from sepkit.methods import McaDct, Pulse
from sepkit.pipeline.abreast import two_abreast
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


def test_two_abreast_keeps_the_order_reads_little_ahead_and_leaves_the_callers_threads_alone():
    drawn, both = [], threading.Barrier(2, timeout=20)

    def work(block):
        if block < 2:
            both.wait()
        return 12 // (3 - int(block)), torch.get_num_threads()

    with thread_count(4):
        done = two_abreast(work, (drawn.append(k) or torch.tensor(k) for k in range(100)))
        assert [next(done) for _ in range(3)] == [(4, 2), (6, 2), (12, 2)] and len(drawn) == 5
        assert torch.get_num_threads() == 4
        with pytest.raises(ZeroDivisionError):
            next(done)
        assert torch.get_num_threads() == 4


def test_one_burst_late_in_a_long_recording_is_found():
    scene, audio = stun(seconds=4), voice(seconds=100).clone()
    audio[83 * RATE : 87 * RATE] += scene.known * audio.std() / scene.background.std()
    assert not mistakes(scene.onsets_s + 83, sepkit.separate(audio, RATE, known=scene.examples).events)


def test_a_sample_reads_a_bounded_amount_spread_over_the_recording():
    starts = []
    recording = Recording(100, 1, 10**6, lambda start, stop: starts.append(start) or torch.randn(1, stop - start))
    assert recording.sample(40).shape == (1, 4000) and len(starts) == 4 and np.diff(sorted(starts)).min() > 200_000
