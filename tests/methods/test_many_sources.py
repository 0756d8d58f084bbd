import numpy as np
import pytest
import torch

import sepkit
from sepkit.methods import BasisPursuit, Wiener
from sepkit.mixtures.filtering import Mixing
from tests.helpers import snr, voice


def panned(*degrees):
    angles = torch.tensor(degrees).deg2rad()
    return torch.stack([angles.cos(), angles.sin()])


def three(seconds=3):
    voices = torch.stack([voice("low", 8000, seconds), voice("high", 8000, seconds), voice("high", 8000, seconds, 7)])
    return voices / voices.std(1, keepdim=True)


def stacked(result):
    return torch.stack([x for name, x in result.stems.items() if name != "residual"]).cpu()


@pytest.mark.parametrize(("n_channels", "n_sources"), [(1, 3), (2, 3), (3, 5)])
def test_the_filter_is_the_textbook_wiener_filter(n_channels, n_sources):
    matrix, variances = torch.randn(n_channels, n_sources).double(), 0.1 + torch.rand(n_sources, 1, 1).double()
    sources = torch.randn(n_sources, 1, 1, dtype=torch.complex128)
    a, v = matrix.numpy(), np.diag(variances.flatten())
    expected = v @ a.T @ np.linalg.solve(a @ v @ a.T, a @ sources.flatten().numpy())
    np.testing.assert_allclose(Mixing.of(matrix).filter(sources, variances).flatten(), expected, atol=1e-4)


def test_dictionaries_separate_two_voices_on_one_channel(talkers, device):
    models, truth = talkers
    result = sepkit.separate(truth.sum(0).to(device), 8000, dictionaries=models)
    assert list(result.stems) == ["low", "high"] and snr(truth, stacked(result)) > 9
    torch.testing.assert_close(stacked(result).sum(0), truth.sum(0))


def tune(notes, seconds, rate=8000, seed=0):
    """Three of these notes at a time, changing four times a second."""
    stream, time = torch.Generator().manual_seed(seed), torch.arange(rate // 4) / rate
    hertz = torch.tensor(notes)[torch.randint(len(notes), (4 * seconds, 3, 1), generator=stream)]
    return (0.03 * torch.sin(2 * torch.pi * hertz * time).sum(1) * torch.hann_window(len(time)) ** 0.3).flatten()


BASS, TREBLE = [220.0, 330, 440, 590, 700], [1500.0, 1900, 2300, 2750, 3300]


@pytest.fixture(scope="module")
def instruments():
    notes = {"bass": BASS, "treble": TREBLE}
    return {name: sepkit.train(tune(x, 8, seed=1), 8000, steps=8, n_exemplars=200) for name, x in notes.items()}


@pytest.mark.parametrize("method", ["wiener", "basis_pursuit"])
def test_dictionaries_of_unlike_sounds_separate_one_channel_and_keep_what_lies_above_their_band(instruments, method):
    truth = torch.stack([tune(BASS, 1, 22_050), tune(TREBLE, 1, 22_050, 2)])
    # The treble has overtones that its model, at 8 kHz, never heard.
    truth[1] += tune([2.5 * x for x in TREBLE], 1, 22_050, 2) / 2
    stems = stacked(sepkit.separate(truth.sum(0), 22_050, dictionaries=instruments, method=method))
    torch.testing.assert_close(stems.sum(0), truth.sum(0))
    assert snr(truth, stems) > 12  # halving the mixture gives 3


@pytest.mark.parametrize("method", ["wiener", "basis_pursuit"])
def test_two_channels_separate_with_no_dictionaries_or_some_and_wiener_gains_by_them(talkers, method):
    models, truth = talkers
    scales = torch.tensor([1, 3, 0.5])  # the columns need not have norm 1
    truth = torch.cat([truth, 0.04 * torch.randn(1, truth.shape[1])]) / scales[:, None]
    mixing = panned(15.0, 75, 135) * scales
    results = [
        sepkit.separate(mixing @ truth, 8000, mixing=mixing, dictionaries=x, method=method) for x in (None, models)
    ]
    without, with_two = (snr(truth[:2], stacked(result)[:2]) for result in results)
    assert min(without, with_two) > 9 and (with_two > without + 1 or method != "wiener")
    torch.testing.assert_close(mixing @ stacked(results[1]), mixing @ truth)


def test_with_one_channel_a_source_without_a_dictionary_is_learned_from_the_mixture(instruments):
    bass, other = tune(BASS, 3), tune(TREBLE, 3, seed=2)
    result = sepkit.separate(bass + other, 8000, dictionaries={"bass": instruments["bass"]})
    assert snr(other, result.stems["source2"]) > 12


@pytest.mark.parametrize(
    "mixing",
    [panned(-30.0, 20, 70), panned(35.0, 45, 55), torch.randn(4, 3, generator=torch.Generator().manual_seed(1))],
)
def test_the_mixing_matrix_and_the_number_of_sources_are_estimated(mixing):
    result = sepkit.separate(mixing @ three(6), 8000, n_sources="auto")
    cosines = torch.nn.functional.normalize(mixing, dim=0).T @ torch.tensor(result.details["mixing"])
    assert cosines.shape == (3, 3) and cosines.abs().amax(1).min() > np.cos(np.radians(1)) and not result.warnings


@pytest.mark.parametrize("degrees", [(10.0, 60), (60.0, 10)])
@pytest.mark.parametrize("names", [("low", "high"), ("low",)])
def test_estimated_columns_are_matched_to_the_dictionaries(talkers, degrees, names):
    models, truth = talkers
    result = sepkit.separate(panned(*degrees) @ truth, 8000, dictionaries={name: models[name] for name in names})
    assert snr(truth, stacked(result)) > 25


def test_a_source_stays_in_its_stem_across_blocks():
    audio = panned(15.0, 45, 75) @ three(9)
    whole, streamed = (stacked(sepkit.separate(audio, 8000, n_sources=3, method=Wiener(block_s=x))) for x in (60, 2))
    assert abs(snr(three(9), whole) - snr(three(9), streamed)) < 0.5 < 12 < snr(three(9), streamed)


def test_what_the_sources_cannot_explain_is_the_residual(talkers):
    models, truth = talkers
    mixing, noise = torch.randn(3, 2), 0.005 * torch.randn(3, truth.shape[1])
    for method in (Wiener(), BasisPursuit(noise=0.005, feedback=1, overlap=2)):
        result = sepkit.separate(mixing @ truth + noise, 8000, dictionaries=models, mixing=mixing, method=method)
        torch.testing.assert_close(mixing @ stacked(result) + result.stems["residual"], mixing @ truth + noise)
        assert snr(truth, stacked(result)) > 12


@pytest.mark.parametrize("options", [{"method": Wiener(spatial="instantaneous")}, {"mixing": panned(15.0, 45, 75)}])
def test_spaced_microphones_are_reported_where_the_model_must_be_instantaneous(options):
    sources = three()
    audio = torch.stack([sources.sum(0), sum(x.roll(lag) for x, lag in zip(sources, (5, -7, 12), strict=True))])
    assert any("instantaneous" in warning for warning in sepkit.separate(audio, 8000, n_sources=3, **options).warnings)


@pytest.mark.parametrize(
    ("channels", "options", "words"),
    [
        (1, {"n_sources": 2}, "one channel.*dictionaries"),
        (2, {"n_sources": 2}, "identical.*dictionaries"),
        (2, {"mixing": np.ones((3, 4)), "n_sources": 4}, "3 × 4.*2 × 4"),
        (2, {"mixing": [[1, 0], [1, 0]]}, "zeros"),
        (2, {"n_sources": 2, "method": Wiener(spatial="room")}, "channels that differ"),
        (2, {"mixing": np.eye(2), "method": Wiener(spatial="room")}, "instantaneous"),
        (2, {"n_sources": 2, "method": "pulse"}, "method=wiener"),
    ],
)
def test_what_cannot_work_is_refused(channels, options, words):
    with pytest.raises(sepkit.InputError, match=words):
        sepkit.separate(voice(rate=8000).repeat(channels, 1), 8000, **options)


@pytest.mark.parametrize("degrees", [(20.0, 70), (70.0, 20)])
def test_talkers_who_start_late_get_their_own_names(talkers, degrees):
    models, speech = talkers
    truth = torch.nn.functional.pad(speech, (7 * 8000, 0))
    result = sepkit.separate(panned(*degrees) @ truth, 8000, dictionaries=models)
    assert snr(truth, stacked(result)) > 20


def test_a_talker_who_speaks_only_outside_the_fitting_sample_is_found():
    truth = three(12).repeat(1, 8)
    truth[2, : 27 * 8000] = truth[2, 35 * 8000 :] = 0  # the sample has 3 s of every 12
    result = sepkit.separate(panned(15.0, 75, 45) @ truth, 8000, n_sources="auto", method=Wiener(passes=0))
    heard = slice(27 * 8000, 35 * 8000)
    assert len(result.stems) == 3 and snr(truth[2, heard], result.stems["source2"][heard]) > 8 and not result.warnings


def test_the_images_of_a_panned_mix_are_its_sources_times_their_columns():
    mixing = panned(15.0, 45, 75)
    result = sepkit.separate(mixing @ three(), 8000, n_sources=3, images=True)
    assert result.details["spatial_model"] == "instantaneous"
    assert snr(mixing.T[..., None] * three()[:, None], stacked(result)) > 12
    torch.testing.assert_close(stacked(result).sum(0), mixing @ three(), atol=1e-4, rtol=0)


def test_silence_gives_silent_stems():
    assert torch.equal(stacked(sepkit.separate(torch.zeros(2, 8000), 8000, n_sources=2)), torch.zeros(2, 8000))
