"""Take late echo out of a mixture by weighted prediction (Nakatani et al. 2010), and give it back to each source.

Left in, the tails of all talkers look alike, and a spatial model takes them for a talker of their own.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import Frames, fast_size
from sepkit.dsp.tensors import chunk_rows, power
from sepkit.mixtures.room import hermitian
from sepkit.mixtures.room.cells import FAINTEST, Cells, Memory, planes, shared_out

FRAME_S = 0.064
DELAY = 2
"""Frames that are left alone: over so short a time a voice predicts itself."""
COEFFICIENTS, FEWEST_TAPS = 32, 6
"""Past values from which a channel is predicted, over all channels. More microphones need a shorter past."""
FRAMES_PER_COEFFICIENT = 5
"""With fewer, the prediction takes out the voices themselves."""
QUIETEST = 1e-3
"""Cells below this share of their frequency's mean power get no more weight for being quieter."""
DAMPING = 1e-3
"""Bounds the gain of the inverse filter, which a steady tone would make infinite."""
TAIL_FRAMES = 48
"""Room for the echo of the last frames to die away, so that it does not wrap around to the first."""


@dataclass(frozen=True)
class Echo:
    """A mixture, the (n_bins, n_channels, n_channels, n_taps) filter that predicts its echo, and what that leaves."""

    cells: Cells
    filters: Tensor
    dry: Tensor

    @classmethod
    def of(cls, audio: Tensor, rate: int, memory: Memory) -> Echo:
        """Minimise Σ |present − filter · past|² / variance, with the variance from the previous round's result."""
        cells = Cells.of(audio, Frames.lasting(FRAME_S, rate), memory, "echo")
        _, size, n_frames = cells.spectra.shape
        most = min(max(COEFFICIENTS // size, FEWEST_TAPS), max(1, n_frames // (FRAMES_PER_COEFFICIENT * size)))
        taps, rows = memory.fixed("echo sizes", lambda: (most, chunk_rows(most * size * n_frames, audio)))
        filters, dry = [], []
        for k, spectra in enumerate(cells.spectra.split(rows)):
            past = functional.pad(spectra, (DELAY + taps - 1, 0)).unfold(-1, n_frames, 1)[:, :, :taps].flatten(1, 2)
            both, left = torch.cat([past, spectra], 1).mH.resolve_conj(), spectra
            for _ in range(2):
                variances = power(left).mean(1, keepdim=True)
                variances += QUIETEST * variances.mean(-1, keepdim=True) + FAINTEST
                sums = memory.pooled(("echo", k), (past * variances.reciprocal_()) @ both)
                own = _solved(*sums.split([taps * size, size], -1)).mH
                left = spectra - own @ past
            filters.append(own.unflatten(-1, (size, taps)).flip(-1))
            dry.append(left)
        return cls(cells, torch.cat(filters), cells.audio(cells.colouring @ torch.cat(dry)))

    def restored(self, images: Tensor) -> Tensor:
        """(n_sources, n_channels, length) parts of `dry`, each with its own echo again. They sum to the mixture.

        The filter is linear, so its inverse turns each part of its output into that part of its input. The inverse is
        a recursion over frames, which a transform along them makes a division.
        """
        cells, size = self.cells, self.cells.n_channels
        n_frames = cells.spectra.shape[-1]
        padded, identity = fast_size(n_frames + TAIL_FRAMES), hermitian.identity(size**2, images)
        filters = functional.pad(-self.filters, (DELAY, 0))
        filters[..., 0] += identity.view(size, size)
        rows, parts = chunk_rows(size**2 * padded, images), []
        for own, spectra in zip(filters.split(rows), cells.analysed(images).split(rows), strict=True):
            adjoint, spectra = torch.fft.fft(own, padded).conj().resolve_conj(), torch.fft.fft(spectra, padded)
            gram = DAMPING * identity[:, None] + hermitian.outer(planes(adjoint[:, 0]))
            pulled = adjoint[:, None, 0] * spectra[:, :, :1]
            for k in range(1, size):
                gram += hermitian.outer(planes(adjoint[:, k]))
                pulled.addcmul_(adjoint[:, None, k], spectra[:, :, k, None])
            hermitian.invert_(gram)
            solved = torch.stack([hermitian.times(gram, planes(x)) for x in pulled.unbind(1)], 2)
            parts.append(torch.fft.ifft(torch.complex(*solved.unbind(1)))[..., :n_frames])
        return cells.audio(cells.colouring[:, None] @ shared_out(cells.spectra, torch.cat(parts)))


def _solved(gram: Tensor, targets: Tensor) -> Tensor:
    """Regularised least squares from its normal equations. Where they cannot be factored, nothing is predicted."""
    diagonal = gram.diagonal(dim1=1, dim2=2).real
    factor, failed = torch.linalg.cholesky_ex(gram + torch.diag_embed(1e-4 * diagonal + 1e-6))
    return torch.cholesky_solve(targets, factor).masked_fill(failed[:, None, None] > 0, 0)
