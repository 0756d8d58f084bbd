"""The linear map from a few responses to the sound of a train of pulses, and the background's weights on that sound."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import Frames, blur, cut_at, delay, fast_size, place_at
from sepkit.dsp.tensors import indices, power, ramp
from sepkit.pulses.fits import Fits

PULSES_PER_COSINE, MOST_COSINES = 3, 32
ALIKE_ORDERS = 2
"""Cosines within about this many orders of each other share their variance."""


def cosines(group: Tensor, burst: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """The (n_pulses, n_columns) basis, and a matrix that averages each column's variance with its like.

    Pulses of one group share a response, from which those of each burst depart along cosines.
    """
    run = (group * (int(burst.max()) + 1) + burst).unique(return_inverse=True)[1]
    member = functional.one_hot(run).T.to(like)
    counts, place = member.sum(1, keepdim=True), member.cumsum(1) - 0.5
    order = ramp(MOST_COSINES, like)
    columns = torch.cos(torch.pi * order[:, None] * (place / counts)[:, None]) * member[:, None]
    groups = functional.one_hot(group.unique(return_inverse=True)[1]).T.to(like)
    alone = (member @ groups.T @ groups).sum(1, keepdim=True) == counts
    owner, order = ((order < (counts / PULSES_PER_COSINE).floor()) & ~(alone & (order == 0))).nonzero().unbind(1)
    basis = functional.normalize(torch.cat([groups, columns[owner, order]]), dim=1).T
    order = order.to(like)
    alike = (owner[:, None] == owner) * torch.exp(
        -((order[:, None] - order) / (0.5 + order[:, None] / 4).clamp(max=ALIKE_ORDERS)).square() / 2
    )
    alike = torch.block_diag(torch.eye(len(groups), dtype=like.dtype, device=like.device), alike)
    return basis, alike / alike.sum(1, keepdim=True)


@dataclass(frozen=True)
class Train:
    """The linear map from the responses z to the sound, and its adjoint.

    Attributes:
        excitations: (n_kinds, n) waveforms that start `before` samples ahead of the onset.
        span: Samples in a response.
    """

    pulses: Fits
    excitations: Tensor
    basis: Tensor
    before: int
    span: int
    length: int

    @cached_property
    def size(self) -> int:
        return fast_size(self.span + self.excitations.shape[1] + 2)

    @cached_property
    def starts(self) -> Tensor:
        return self.pulses.time.floor().long() - self.before

    def drive(self, kind: Tensor) -> Tensor:
        moved = delay((self.pulses.time - self.pulses.time.floor()).to(self.basis), self.size)
        return moved.mul_(torch.fft.rfft(self.excitations, self.size)[kind])

    @cached_property
    def drives(self) -> Tensor:
        return self.drive(self.pulses.kind).mul_(self.pulses.gain[:, None])

    def each(self, responses: Tensor) -> Tensor:
        """The spectrum of each pulse's own response."""
        return _mixed(self.basis, torch.fft.rfft(responses, self.size))

    def sounds(self, responses: Tensor) -> Tensor:
        return torch.fft.irfft(self.each(responses).mul_(self.drives), self.size)

    def render(self, responses: Tensor) -> Tensor:
        return place_at(self.sounds(responses), self.starts, self.length)

    def heard(self, signal: Tensor) -> Tensor:
        return torch.fft.rfft(cut_at(signal, self.starts, self.size))

    def adjoint(self, signal: Tensor) -> Tensor:
        return torch.fft.irfft(_mixed(self.basis.T, self.heard(signal).mul_(self.drives.conj())), self.size)[
            :, : self.span
        ]


def _mixed(matrix: Tensor, spectra: Tensor) -> Tensor:
    return torch.view_as_complex((matrix @ torch.view_as_real(spectra).flatten(1)).unflatten(1, (-1, 2)))


@dataclass(frozen=True)
class Weights:
    """The background's precision in each cell of the recording's spectrogram, (n_frames, n_bins)."""

    frames: Frames
    precision: Tensor

    @classmethod
    def of(cls, residual: Tensor, frames: Frames, doubt: Tensor | float, floor: Tensor) -> "Weights":
        variance = blur(blur(power(frames.stft(residual))), 2, -2)
        return cls(frames, variance.add_(doubt).add_(floor).reciprocal_())

    def __call__(self, signal: Tensor) -> Tensor:
        return self.frames.istft(self.frames.stft(signal).mul_(self.precision), len(signal))

    def first_frames(self, train: Train) -> Tensor:
        return (train.starts / self.frames.hop).round().long() + 1

    def under(self, train: Train, count: int) -> Tensor:
        """(n_pulses, count, n_bins) precision at half-overlapped frames from each pulse's start."""
        place = self.first_frames(train)[:, None] + 2 * indices(count, self.precision)
        padded = functional.pad(blur(self.precision, 1, -2), (0, 0, 1, 1))
        return padded[(place + 1).clamp(0, len(padded) - 1)]

    def spread(self, train: Train, variances: Tensor) -> Tensor:
        """The adjoint of `under`, for variances."""
        place = (self.first_frames(train)[:, None] + 2 * indices(variances.shape[1], variances) + 1).flatten()
        total = functional.pad(torch.zeros_like(self.precision), (0, 0, 1, 1))
        total.index_put_((place.clamp(0, len(total) - 1),), variances.flatten(0, 1), accumulate=True)
        return 2 * blur(total[1:-1], 1, -2)
