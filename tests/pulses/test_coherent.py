import io

import numpy as np
import pytest
import soundfile
import torch
from scipy import signal

import sepkit
from sepkit import scenes
from sepkit.cli import demo
from sepkit.dsp.ragged import Signals
from sepkit.dsp.recording import Example
from sepkit.methods import Pulse
from sepkit.pulses.detect.scan import scan
from sepkit.pulses.examples.reading import read
from sepkit.pulses.templates import Bank, together
from tests.helpers import RATE, mistakes, ring, scene_at, share_labelled_right, snr, stun, voice


def check(scene, least_db, known=None, audio=None, most_mistakes=0, within=0.001, **options):
    known = scene.examples if known is None else known
    result = sepkit.separate(scene.mixture if audio is None else audio, scene.rate, known=known, **options)
    assert mistakes(scene.onsets_s, result.events, within) <= most_mistakes
    assert least_db is None or snr(scene.known, result.stems["known"]) > least_db
    return result


def test_drifting_bursts_are_removed_labelled_and_timed(device):
    scene = stun()
    result = check(scene, 28, audio=scene.mixture.to(device), within=0.0002)
    assert share_labelled_right(scene, result.events) == 1
    torch.testing.assert_close(sum(result.stems.values()).cpu(), scene.mixture)
    first, second = result.events.bursts()
    assert (first.duration_s, first.rate_hz, second.start_s) == pytest.approx((3, 19, 4.5), rel=0.03)
    assert (
        sum(first.seconds.values()) == pytest.approx(first.duration_s) == sum(x.end_s - x.start_s for x in first.runs)
    )
    assert np.median(result.events.rows["gain"]) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    "onsets_s",
    [
        pytest.param([0.4, 3.1, 5.8], id="one in seconds"),
        pytest.param(1 + np.arange(700) / 330, id="hundreds a second, with overlapping tails"),
        pytest.param([0.3 + k / 11 for k in range(60) if k % 7 not in (3, 4)], id="skipped beats"),
        pytest.param(
            0.2 + np.random.default_rng(0).exponential(0.09, 45).cumsum() + 0.02 * np.arange(45), id="no rhythm"
        ),
    ],
)
def test_any_timing(onsets_s):
    check(scene_at(onsets_s, gain_spread=0.1), 22)


def test_two_interleaved_sources_keep_their_own_labels():
    times = torch.cat([0.2 + torch.arange(60) / 11.3, 0.31 + torch.arange(38) / 7.1])
    examples = {"low": ring(900, 0.002, 0.02), "high": ring(3100, 0.001, 0.02)}
    scene = scene_at(times, examples, (torch.arange(98) >= 60).long())
    assert share_labelled_right(scene, check(scene, 22, most_mistakes=1).events) > 0.98


def test_examples_may_differ_in_level_polarity_rate_and_leading_silence():
    scene, fine = stun(), scenes.discharges(44_100, torch.zeros(0))
    known = {
        "loaded": (-300 * fine["loaded"], 44_100),
        "open": (torch.nn.functional.pad(1e-3 * fine["open"], (30_000, 9000)), 44_100),
    }
    assert share_labelled_right(scene, check(scene, 24, known).events) == 1


def test_templates_adapt_to_a_room_that_the_examples_lack():
    scene, room = stun(), np.zeros(150)
    room[[0, 37, 81, 149]] = 1, 0.45, -0.3, 0.2
    heard = torch.tensor(signal.lfilter(room, 1, scene.known)).float()
    assert snr(heard, check(scene, None, audio=heard + scene.background).stems["known"]) > 22


def test_kinds_are_clustered_from_a_stretch_of_the_source():
    result = check(stun(), 25, {"zap": stun(seed=1).known[:50_000]})
    assert result.events.names == ("zap_1", "zap_2")


def test_the_example_may_be_a_span_of_the_recording():
    scene = stun()
    audio = scene.known + scene.background * (torch.arange(len(scene.known)) > 2.1 * RATE)
    check(scene, 24, {}, audio, known_span=[0.4, 2.0])


def test_a_source_is_discovered_without_an_example():
    assert len(check(stun(), 22, {}).events.names) == 2


def test_channels_share_events_and_dead_or_inverted_ones_do_no_harm():
    scene = stun()
    known = torch.stack([0 * scene.known, -scene.known, 0.5 * scene.known.roll(7)])
    other = voice("high") * scene.background.std() / voice("high").std()
    audio = known + torch.stack([0 * other, scene.background, other])
    found = check(scene, None, audio=audio).stems["known"]
    assert found[0].abs().max() < 1e-6 and snr(known[1], found[1]) > 25 and snr(known[2], found[2]) > 25


def test_an_offset_and_digital_silence_do_no_harm():
    scene = stun()
    # Cutting the speech off makes clicks, one of which may pass for a pulse.
    check(
        scene,
        20,
        audio=scene.known + scene.background * (torch.arange(len(scene.known)) // 20_000 % 2) + 3,
        most_mistakes=1,
    )


def test_the_built_in_example_with_its_digital_silence_has_no_false_pulses():
    check(scenes.paper_scene(demo.speech("low", 14_700, 7.5)), 35)


def test_clipped_pulses_are_labelled_and_leave_no_inverted_tops_behind():
    scene = stun()
    rail = scene.mixture.abs().quantile(0.985)
    result = check(scene, None, audio=scene.mixture.clamp(-rail, rail), most_mistakes=2)
    assert share_labelled_right(scene, result.events) > 0.95
    assert snr(scene.background.clamp(-rail, rail), result.stems["background"]) > 15


@pytest.mark.parametrize("damage", ["vorbis", "telephone"])
def test_lossy_and_narrow_recordings(damage):
    scene = stun()
    if damage == "vorbis":
        soundfile.write(coded := io.BytesIO(), 0.1 * scene.mixture.numpy(), RATE, format="OGG")
        audio = soundfile.read(io.BytesIO(coded.getvalue()))[0]
    else:
        audio = signal.sosfiltfilt(signal.butter(12, 3400, fs=RATE, output="sos"), scene.mixture)
    assert share_labelled_right(scene, check(scene, None, audio=audio, most_mistakes=2).events) > 0.95


def crackle():
    clicks = torch.randn(6 * RATE) ** 3 * (torch.rand(6 * RATE) < 1e-3)
    shapes = torch.randn(8, 1, 24) * torch.exp(-torch.arange(24) / 4)
    owners = torch.nn.functional.one_hot(torch.randint(8, (6 * RATE,))).T
    return torch.nn.functional.conv1d(clicks * owners, shapes, groups=8).sum(0) + 0.02 * torch.randn(6 * RATE - 23)


@pytest.mark.parametrize("with_example", [True, False])
@pytest.mark.parametrize("sound", ["low", "high", "noise", "crackle", "silence"])
def test_audio_without_the_source_comes_back_unchanged(sound, with_example):
    audio = {"noise": torch.randn(3 * RATE), "crackle": crackle(), "silence": torch.zeros(RATE)}.get(sound)
    audio = voice(sound) if audio is None else audio
    result = sepkit.separate(audio, RATE, known=stun().examples if with_example else None)
    assert not result.events and torch.equal(result.stems["background"], audio) and result.warnings


def test_audio_between_pulses_is_untouched():
    scene = scene_at(0.5 + np.arange(10) / 2)
    between = ((torch.arange(len(scene.known)) / RATE - 0.45) % 0.5) > 0.1
    assert torch.equal(check(scene, 25).stems["background"][between], scene.mixture[between])


def test_sensitivity_trades_misses_for_false_alarms():
    scene = stun(level_db=-22, noise=0.45)
    counts = [
        len(sepkit.separate(scene.mixture, RATE, known=scene.examples, method=Pulse(sensitivity=x)).events)
        for x in (1e-3, 1, 1e3)
    ]
    assert counts[0] < counts[1] < counts[2]


def test_denoising_moves_hiss_to_the_residual():
    scene = scenes.paper_scene(voice(rate=14_700), noise=0.1)
    stems = sepkit.separate(scene.mixture, 14_700, known=scene.examples, denoise=True).stems
    assert snr(scene.background, stems["background"]) > snr(scene.background, scene.background + scene.noise) + 3
    torch.testing.assert_close(sum(stems.values()), scene.mixture)


def test_scanning_in_pieces_proposes_what_one_scan_does(monkeypatch):
    scene = stun(seconds=6, noise=0.01)
    templates = together([read(Example(name, x, RATE)).templates for name, x in scene.examples.items()])
    whole = scan(Signals.of([scene.mixture[None]]), Bank([templates]), spacing=18, least_z=4)
    monkeypatch.setattr("sepkit.pulses.detect.scan.threaded_rows", lambda *_: 64)
    pieces = scan(Signals.of([scene.mixture[None]]), Bank([templates]), spacing=18, least_z=4)
    assert len(whole) >= len(scene.kinds)
    torch.testing.assert_close(pieces.time, whole.time, atol=1e-2, rtol=0)
