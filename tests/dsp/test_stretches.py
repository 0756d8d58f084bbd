import pytest
import torch

from sepkit.dsp.framing import Frames, blur
from sepkit.dsp.sparse import Sparse
from sepkit.dsp.stretches import Grid, Stretches, bounded


@pytest.mark.parametrize("overlap", [2, 4])
def test_each_stretch_has_the_frames_that_it_has_alone(overlap, device):
    signals, frames = [torch.randn(length, device=device) for length in (100, 3, 64)], Frames(16, overlap)
    stretches, joined = Stretches.of(signals)
    grid = Grid(frames, stretches)
    torch.testing.assert_close(spectra := grid.stft(joined), torch.cat([frames.stft(x) for x in signals]))
    torch.testing.assert_close(grid.istft(spectra), joined)
    torch.testing.assert_close(
        grid.blur(spectra.abs(), 4), torch.cat([blur(frames.stft(x).abs(), 4, 0) for x in signals])
    )


def test_a_sparse_matrix_multiplies_as_its_dense_form(device):
    dense = torch.randn(6, 5, device=device).relu().index_fill(0, torch.tensor([2, 5], device=device), 0)
    sparse = Sparse.of(torch.arange(5, device=device).expand(6, 5), dense, 5)
    table, some = torch.randn(6, 3, dtype=torch.complex64, device=device), torch.tensor([1, 4], device=device)
    torch.testing.assert_close(sparse.transposed @ table, dense.T.to(table) @ table)
    torch.testing.assert_close(sparse.only(some) @ table[:2], dense[:, some].to(table) @ table[:2])


def test_a_batch_that_would_not_fit_is_done_in_pieces():
    sizes = bounded(lambda _, cost: cost)(lambda audios, _: [len(audios)] * len(audios))
    assert sizes([torch.zeros(1)] * 4, [1, 1, 2**30, 1]) == [2, 2, 1, 1]
