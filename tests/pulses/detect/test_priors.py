import pytest
import torch
from scipy import signal

from sepkit.dsp.ragged import Ragged, Signals
from sepkit.pulses.detect.fitting import Fitter
from sepkit.pulses.detect.neighbours import gain_odds, gain_priors
from sepkit.pulses.fits import Fits
from sepkit.pulses.rhythm import Rhythm, rhythm_odds
from sepkit.pulses.templates import Bank, Templates
from tests.helpers import RATE, ring


def test_a_rhythm_favours_candidates_on_the_beat_and_chance_times_have_none():
    beats = torch.arange(40).double() * 0.31 + 0.001 * torch.randn(40)
    rhythm = Rhythm.of(beats, 13)
    assert (
        rhythm.period == pytest.approx(0.31, rel=0.01)
        and not Rhythm.of(torch.rand(40).double().sort().values * 13, 13).period
    )
    times = torch.cat([beats[:20], beats[19, None] + 0.12, beats[20:]])
    odds = rhythm_odds(
        [rhythm], times, Ragged.of([times]), torch.full((41,), 9.0).index_fill(0, torch.tensor([10, 20]), -1.0)
    )
    assert odds[20] < -2 and odds[10] > 2


def test_the_gain_prior_learns_each_kinds_level_and_doubts_a_tenth_of_it():
    kind = torch.arange(200) % 2
    gain = torch.tensor([1.0, 5.0])[kind] * (0.2 * torch.randn(200)).exp()
    (prior,) = gain_priors(Fits.at(torch.arange(200), kind, gain), 2)
    assert [*prior.usual, prior.spread] == pytest.approx([1, 5, 0.2], rel=0.2)
    usual, faint = gain_odds(torch.tensor([5.0, 0.5]), torch.zeros(2), *torch.tensor([prior.usual[1], prior.spread]))
    assert usual > 0 > faint + 4


def test_the_fitters_errors_are_about_what_it_says_under_coloured_noise():
    templates = Templates(torch.nn.functional.pad(ring(2000, 0.001, 0.01), (32, 0))[None, None], ("ring",), RATE)
    true = Fits.at(1000 * torch.arange(1, 101) + torch.rand(100), torch.zeros(100).long(), 0.5 + torch.rand(100))
    noise = torch.tensor(signal.lfilter([0.02], [1, -0.95], torch.randn(102_000))).float()
    start = Fits.at(true.time.round(), true.kind, torch.ones(100))
    found = Fitter(Bank([templates])).refit(
        Signals.of([templates.render(true, 102_000) + noise]), None, start, removed=False, prior=lambda *_: 0
    )
    assert 0.5 < ((found.gain - true.gain) / found.gain_variance.sqrt()).std() < 2
    assert 0.5 < ((found.time - true.time) / found.time_variance.sqrt()).std() < 2 and found.evidence.min() > 50
