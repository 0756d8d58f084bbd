import pytest
import torch

import sepkit
from sepkit.dsp.framing import place_at
from tests.helpers import RATE, mistakes, ring, snr, voice


def arcs(seconds, period_s, seed, repeating=0.0):
    """Bursts of fresh noise under one envelope, to which a fixed ring may be added."""
    stream, onsets_s = torch.Generator().manual_seed(seed), torch.arange(0.1, seconds - 0.1, period_s)
    noise = torch.randn(len(onsets_s), 1281, generator=stream).diff() * torch.exp(-torch.arange(1280) / 160)
    return place_at(noise + repeating * ring(310, 0.03, 0.08), (onsets_s * RATE).long(), seconds * RATE), onsets_s


def over_speech(known):
    speech = voice(seconds=len(known) // RATE)
    return speech * known.std() / speech.std()


@pytest.mark.parametrize(("period_s", "repeating"), [(0.25, 0.0), (0.09, 1.0)])
def test_a_sound_that_never_repeats_exactly_is_found_and_reduced(period_s, repeating, device):
    (known, onsets_s), example = arcs(4, period_s, 0, repeating), 0.01 * arcs(3, period_s, 1, repeating)[0]
    speech = over_speech(known)
    result = sepkit.separate((known + speech).to(device), RATE, known=example)
    assert mistakes(onsets_s, result.events, within=0.01) <= 1
    assert snr(speech, result.stems["background"]) > 10


@pytest.mark.parametrize("example", ["one pulse", "none"])
def test_the_recording_supplies_the_variation_when_no_example_shows_it(example):
    known, onsets_s = arcs(6, 0.25, 0)
    speech = over_speech(known)
    result = sepkit.separate(known + speech, RATE, known=arcs(1, 1, 1)[0] if example == "one pulse" else None)
    assert mistakes(onsets_s, result.events, within=0.01) <= 2
    assert snr(speech, result.stems["background"]) > 7


def test_rests_between_pulses_dead_channels_and_plain_speech_are_untouched():
    known, example = arcs(6, 1, 0)[0], arcs(4, 1, 1)[0]
    audio = torch.stack([known + over_speech(known), 0 * known])
    found = sepkit.separate(audio, RATE, known=example).stems["known"]
    resting = ((torch.arange(len(known)) / RATE + 0.05) % 1) > 0.45
    assert found[0].any() and found[0, resting].abs().max() < 1e-6 * found.abs().max() and not found[1].any()
    assert not sepkit.separate(voice(), RATE, known=example).stems["known"].any()
