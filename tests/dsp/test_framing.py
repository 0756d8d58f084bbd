import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg

from sepkit.dsp.framing import Frames, cut_at, cut_between, place_at
from sepkit.dsp.metrics import Tally
from sepkit.dsp.resampling import resample
from sepkit.dsp.tensors import power
from sepkit.pulses.background import DYNAMIC_RANGE, predictor


@given(length=st.integers(1, 700), size=st.sampled_from([16, 96]), overlap=st.sampled_from([2, 4, 8]))
def test_the_stft_has_an_exact_inverse(length, size, overlap):
    signal, frames = torch.randn(2, length), Frames(size, overlap)
    torch.testing.assert_close(frames.istft(frames.stft(signal), length), signal)


@given(starts=st.lists(st.integers(-40, 90), min_size=1, max_size=9))
def test_placing_is_the_adjoint_of_cutting(starts):
    signal, excerpts, starts = (
        torch.randn(2, 50).double(),
        torch.randn(len(starts), 2, 12).double(),
        torch.tensor(starts),
    )
    torch.testing.assert_close(
        (cut_at(signal, starts, 12) * excerpts).sum(), (place_at(excerpts, starts, 50) * signal).sum()
    )


def test_cutting_between_samples_and_resampling_follow_a_sine():
    time = torch.arange(4000.0)
    excerpt = cut_between(torch.sin(0.3 * time), torch.tensor([100.4]).double(), 50)[0]
    torch.testing.assert_close(excerpt, torch.sin(0.3 * (time[:50] + 100.4)), atol=0.02, rtol=0)
    torch.testing.assert_close(
        resample(torch.sin(0.3 * time), 8000, 12_000)[500:4000], torch.sin(0.2 * time[500:]), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("count", [1, 1000])
def test_the_predictor_solves_the_yule_walker_equations(count):
    periodogram = power(torch.fft.rfft(torch.randn(256, dtype=torch.float64).cumsum(0)))
    lags, taps = np.fft.irfft(periodogram.numpy()), predictor(periodogram.expand(count, -1), 8)[-1].numpy()
    lags[0] *= 1 + DYNAMIC_RANGE
    np.testing.assert_allclose(-taps[1:] / taps[0], linalg.solve_toeplitz(lags[:8], lags[1:9]), atol=1e-8)
    np.testing.assert_allclose(taps @ linalg.toeplitz(lags[:9]) @ taps, 1)


def test_scores_summed_over_pieces_match_their_definitions():
    truth, noise = torch.randn(1, 1, 9000), torch.randn(1, 1, 9000)
    noise -= truth * (truth * noise).sum() / truth.square().sum()
    estimate, tally = 0.5 * truth + 0.05 * noise * truth.norm() / noise.norm(), Tally(8000, 9000)
    for pair in zip(truth.chunk(3, -1), estimate.chunk(3, -1), strict=True):
        tally.add(*pair)
    assert float(tally.si_sdr) == pytest.approx(20, abs=1e-3)
    assert float(tally.snr) == pytest.approx(-10 * np.log10(0.25 + 0.0025), abs=1e-3)
