import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from sepkit.dsp.resampling import resample


@given(rate=st.integers(1000, 100_000), new_rate=st.integers(1000, 100_000), share=st.floats(0.01, 0.93))
def test_a_tone_in_the_band_keeps_its_level_and_time_and_one_above_it_goes(rate, new_rate, share):
    def tone(hertz, rate):
        return torch.sin(2 * torch.pi * hertz / rate * torch.arange(2 * rate, dtype=torch.float64)).float()

    hertz, inside = share * min(rate, new_rate) / 2, slice(new_rate // 4, -new_rate // 4)
    audio = tone(hertz, rate) + (tone((rate + new_rate) / 4, rate) if rate > 1.1 * new_rate else 0)
    expected = tone(hertz, new_rate)
    torch.testing.assert_close(resample(audio, rate, new_rate)[inside], expected[inside], atol=2e-4, rtol=0)


@pytest.mark.parametrize("shape", [(44_101,), (3, 2, 100)])
def test_an_odd_rate_needs_no_larger_tensors_than_its_neighbour(shape):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    sizes = []
    for rate in (44_100, 44_101):
        with Largest() as mode:
            assert resample(torch.ones(shape), rate, 48_000).shape[:-1] == shape[:-1]
        sizes.append(mode.size)
    assert sizes[1] < 1.1 * sizes[0]
