import functools

import pytest
import torch

import sepkit
from sepkit.dsp.metrics import Tally, best_pairs
from sepkit.dsp.recording import Recording
from sepkit.methods import Wiener
from sepkit.mixtures.room.survey import N_PIECES, everyones_sample
from sepkit.scenes.rooms import Room, conversation, heard_through, talkers_in_a_room
from tests.helpers import read, run, snr, summary, voice, write
from tests.second_device import FAR, SecondDevice, is_far
from tests.test_api import unmoved
from tests.test_devices import Launches

CAST = [("low", 0), ("high", 0), ("high", 7), ("low", 5)]


def voices(count, seconds, rate=8000):
    said = torch.stack([voice(name, rate, seconds, seed) for name, seed in CAST[:count]])
    return 0.05 * said / said.std(1, keepdim=True)


@functools.cache
def scene(setup="array", n_sources=2, n_channels=2, seconds=6, rate=8000):
    return talkers_in_a_room(voices(n_sources, seconds, rate), rate, setup, n_channels, 0.25)


def stacked(result):
    return torch.stack([x for name, x in result.stems.items() if name != "residual"]).cpu()


def paired(truth, result):
    """The stems in the order of the true images."""
    (tally := Tally(8000, truth.shape[-1])).add(truth, stacked(result))
    return stacked(result)[[k for _, k in best_pairs(tally.si_sdr)]]


@pytest.mark.parametrize(
    ("setup", "n_sources", "n_channels", "least_db"),
    [("array", 2, 2, 15), ("array", 3, 2, 9), ("desk", 2, 3, 15), ("lavalier", 3, 3, 18)],
)
def test_talkers_are_counted_and_separated_and_their_images_sum_to_the_input(
    setup, n_sources, n_channels, least_db, device
):
    truth = scene(setup, n_sources, n_channels, 10)
    result = sepkit.separate(truth.sum(0).to(device), 8000, n_sources="auto", images=True)
    assert result.details["spatial_model"] == "room" and len(result.stems) == n_sources and not result.warnings
    assert snr(truth, paired(truth, result)) > least_db
    torch.testing.assert_close(stacked(result).sum(0), truth.sum(0))


def test_a_mono_stem_is_its_source_at_the_nearest_microphone_whatever_other_channels_there_are():
    truth = scene("lavalier")
    truth = torch.stack([0 * truth[:, 0], truth[:, 1], 0.5 * truth[:, 1], truth[:, 0]], 1)  # one dead, one a copy
    mono, images = (sepkit.separate(truth.sum(0), 8000, n_sources=2, images=x) for x in (False, True))
    assert mono.details["microphones"] == {"source1": 2, "source2": 4}
    assert snr(truth[[1, 0], [1, 3]], stacked(mono)) > 20 and snr(truth[[1, 0], 2], stacked(images)[:, 2]) > 18
    torch.testing.assert_close(stacked(images)[[0, 1], [1, 3]], stacked(mono))
    torch.testing.assert_close(stacked(images).sum(0), truth.sum(0))


def test_the_band_above_the_low_one_is_separated_too():
    truth = scene(seconds=8, rate=22_050)
    stems = paired(truth, sepkit.separate(truth.sum(0), 22_050, n_sources=2, images=True))
    highs = [torch.view_as_real(torch.fft.rfft(x)[..., 8 * 4000 :]) for x in (truth, stems)]
    assert snr(truth, stems) > 12 and snr(*highs) > 9  # halving the mixture gives 3


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_dictionaries_name_the_stems(talkers, order):
    models, speech = talkers
    truth = talkers_in_a_room(speech[order], 8000, "array", 2, 0.25)[order]
    result = sepkit.separate(truth.sum(0), 8000, dictionaries=models, images=True)
    assert list(result.stems) == ["low", "high"] and snr(truth, stacked(result)) > 10


def test_dictionaries_help_where_there_are_more_sources_than_microphones(talkers):
    models, speech = talkers
    truth = talkers_in_a_room(torch.cat([speech, voices(3, 3)[2:]]), 8000, "array", 2, 0.25)
    results = [sepkit.separate(truth.sum(0), 8000, n_sources=3, dictionaries=x, images=True) for x in (None, models)]
    without, with_two = (snr(truth, paired(truth, result)) for result in results)
    assert with_two > without + 0.2


def test_talkers_keep_their_stems_through_silences_and_moves_and_a_rare_one_is_found():
    turns = [0, 1, 0, -1, 1, 0, 1, 1, 1, 1, 1, 1, 2, 0, 1, 0, -1, 0]
    truth = conversation(voices(3, 54), 8000, turns, "array", 2, 0.25, sway=0.04)
    audio = truth.sum(0) + 1e-4 * torch.randn(truth.shape[1:])
    result = sepkit.separate(audio, 8000, n_sources="auto", images=True, method=Wiener(passes=0, block_s=9))
    assert len(result.stems) == 3
    stems, size = paired(truth, result), 3 * 8000
    assert min(snr(*(x[k, :, j * size :][:, :size] for x in (truth, stems))) for j, k in enumerate(turns) if k >= 0) > 9
    torch.testing.assert_close(stems.sum(0), audio)


def test_talkers_in_one_place_are_reported_and_left_as_they_are():
    room = Room.drawn(0.25)
    responses = room.response(room.around(1.0, torch.tensor(50.0)), room.around(0.06, torch.tensor([0.0, 180])), 8000)
    audio = heard_through(voices(2, 6).sum(0), responses)
    result = sepkit.separate(audio, 8000, n_sources=2, images=True)
    assert "cannot be told apart" in result.warnings[0]
    torch.testing.assert_close(stacked(result), audio.expand(2, -1, -1) / 2)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x[:, :900],
        lambda x: x[:, :4000] * 1e-20,
        lambda x: torch.nn.functional.pad(x[:, :8000], (16_000, 0)),
        lambda x: x[:, :16_000] + 0.3 + torch.sin(torch.arange(16_000.0) + torch.tensor([[0], [1]])),
        lambda x: torch.randn(3, 8000),
    ],
    ids=["brief", "faint", "digital silence", "offset and tone", "noise"],
)
def test_odd_recordings_still_sum_to_the_input(change):
    audio = change(scene().sum(0))
    stems = stacked(sepkit.separate(audio, 8000, n_sources=2, images=True, method=Wiener(spatial="room")))
    level = float(audio.abs().max())
    torch.testing.assert_close(stems.sum(0), audio, atol=1e-4 * level, rtol=0)
    assert stems.abs().max() < 2 * level


def test_the_command_scores_mono_stems_and_images_against_the_same_true_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    truth = scene("lavalier", seconds=3)
    for name, samples in {"truth/a": truth[1], "truth/b": truth[0], "truth/mix": truth.sum(0)}.items():
        write(f"{name}.wav", samples, 8000)
    for images in (False, True):
        keys = f"images={images}", f"output={images}", "reference=truth"
        assert not run("separate", "input=truth/mix.wav", "n_sources=2", *keys)
        facts, stem = summary(f"{images}/mix"), read(f"{images}/mix/source2.wav")
        scores = facts["scores"]["stems"]["source2"]
        assert facts["details"]["microphones"]["source2"] == 2 and scores["reference"] == "a" and "sir_db" in scores
        assert 15 < scores["snr_db"] == pytest.approx(snr(truth[1] if images else truth[1, 1], stem), abs=0.01)


def test_the_same_seed_gives_the_same_stems_under_any_defaults_of_torch():
    audio = scene(seconds=2, rate=16_000).sum(0)
    first, second = (sepkit.separate(audio, 16_000, n_sources=2, seed=3).stems for _ in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    unmoved(lambda: sepkit.separate(audio, 16_000, n_sources=2, denoise=True).stems)


def test_no_stage_mixes_the_hosts_tensors_with_a_devices(talkers, monkeypatch):
    monkeypatch.setattr("sepkit.mixtures.room.survey.N_PIECES", 2)  # so that this is a long recording
    audio = scene("array", 3, 2, 5, 16_000).sum(0)
    with SecondDevice():
        options = {"dictionaries": talkers[0], "n_sources": 3, "images": True, "method": Wiener(passes=1)}
        result = sepkit.separate(audio[[0, 1, 1]].to(FAR), 16_000, **options)
    assert all(is_far(x) and x.isfinite().all() and x.any() for x in result.stems.values())


def test_the_number_of_operations_does_not_grow_with_frames_or_frequencies():
    counts = []
    for seconds, rate in ((2, 16_000), (4, 32_000)):
        audio = scene(seconds=seconds, rate=rate).sum(0)
        with Launches() as mode:
            sepkit.separate(audio, rate, n_sources=2)
        counts.append(mode.counts)
    assert counts[1]["launches"] < 1.3 * counts[0]["launches"] and counts[1]["waits"] < 100


def test_the_sample_of_a_long_talk_holds_someone_who_hardly_speaks():
    turns = [0, 1, 0, 1, 1, 0, 0, 1] * 5
    turns[21] = turns[24] = turns[27] = 2
    truth = conversation(voices(3, 120), 8000, turns, "desk", 3, 0.2, sway=0.05)
    # A further channel, which the survey does not look at, marks the rare talker's turns.
    audio = torch.cat([truth.sum(0), truth[2, :1]])
    marked = everyones_sample(Recording.of(audio, 8000), [0, 1, 2])[3].view(N_PIECES, -1).std(1)
    assert (marked > 0.5 * marked.max()).sum() >= 2 and marked.max() > truth[2, 0].std()
