import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats

from sepkit.dsp.framing import blur
from sepkit.dsp.ragged import Ragged, Signals

SIZES = st.lists(st.integers(1, 9), min_size=1, max_size=4)


@given(SIZES)
def test_reductions_are_those_of_each_recording_alone(sizes):
    parts = [torch.randn(size) for size in sizes]
    rows, values = Ragged.of([torch.zeros(0), *parts]), torch.cat(parts)
    for name in ("sum", "mean", "median", "max"):
        torch.testing.assert_close(getattr(rows, name)(values)[1:], torch.stack([getattr(x, name)() for x in parts]))
    assert rows.rank(values).tolist() == [rank - 1 for x in parts for rank in stats.rankdata(-x)]
    assert rows.steps(values, 7).tolist() == [step for x in parts for step in (7, *x.diff().tolist())]


@given(SIZES, st.integers(1, 12))
def test_signals_are_cut_within_their_own_ends_and_placing_is_the_adjoint(sizes, size):
    parts = [torch.randn(2, length).double() for length in sizes]
    signals, owner, starts = Signals.of(parts), torch.randint(len(parts), (20,)), torch.randint(-15, 15, (20,))
    cuts = signals.cut(owner, starts, size)
    for cut, k, start in zip(cuts, owner, starts, strict=True):
        assert np.array_equal(cut, np.pad(parts[k], ((0, 0), (30, 30)))[:, 30 + start :][:, :size])
    others = torch.randn_like(cuts)
    placed = signals.placed(others, owner, starts)
    assert (cuts * others).sum() == pytest.approx((placed.samples * signals.samples).sum())
    assert torch.equal(Signals.of(placed.apart()).samples, placed.samples)
    for centred, part in zip(signals.centred().apart(), parts, strict=True):
        torch.testing.assert_close(centred, part - part.mean(-1, keepdim=True))


@given(st.integers(1, 9), st.integers(0, 12), st.sampled_from([-2, -1]))
def test_blur_is_repeated_smoothing_with_the_edges_held(size, passes, dim):
    values = expected = torch.randn(size, 10 - size).double()
    for _ in range(passes):
        expected = ndimage.convolve1d(expected, [0.25, 0.5, 0.25], dim, mode="nearest")
    np.testing.assert_allclose(blur(values, passes, dim), expected, atol=1e-12)
