"""The linear map from a few responses to the sound of a train of pulses, and the background's weights on that sound.

Each class holds several recordings' stretches, pulses and responses, end to end.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from sepkit.dsp.framing import blur, delay, fast_size
from sepkit.dsp.sparse import Sparse
from sepkit.dsp.stretches import Grid, Spacing, Stretches, as_real, doubled
from sepkit.dsp.tensors import add_at, indices, power
from sepkit.pulses.fits import Fits

FRAME_S = 0.032
PULSES_PER_COSINE, MOST_COSINES = 3, 32
ALIKE_ORDERS = 2
"""Cosines within about this many orders of each other share their variance."""
CHANCE, FEW = 1.4, 3.5
"""Agreement among n pulses counts from CHANCE + FEW / n times what the background would give. It is at most n."""


@dataclass(frozen=True)
class Basis:
    """Pulses of one group share a response, from which those of each burst depart along cosines.

    Attributes:
        shares: (n_pulses, n_columns), with columns of norm 1.
        alike: (n_columns, n_columns), which averages each column's variance with its like.
        owner: Each column's recording.
        common: Which columns a whole group shares. They come first in their recording.
    """

    shares: Sparse
    alike: Sparse
    owner: Tensor
    common: Tensor

    @classmethod
    def of(cls, owner: Tensor, group: Tensor, burst: Tensor, like: Tensor) -> Basis:
        count, slots = len(owner), MOST_COSINES + 1
        _, group, in_group = (owner * 2**32 + group).unique(return_inverse=True, return_counts=True)
        _, run, in_run = (group * count + burst).unique(return_inverse=True, return_counts=True)
        place = run.argsort(stable=True).argsort() - (in_run.cumsum(0) - in_run)[run]
        group, run, place, order = group[:, None], run[:, None], place[:, None], indices(slots, owner) - 1
        common, size = order < 0, in_group[group].where(order < 0, in_run[run])
        has = order < size // PULSES_PER_COSINE
        angle = (order.clamp(min=0) * (2 * place + 1)).to(like) * (torch.pi / 2) / size
        values = angle.cos() * ((1 + (order > 0)).to(like) / size).sqrt()
        names = ((2 * owner[:, None] + ~common) * count + group.where(common, run)) * slots + order + 1
        rows, slot = has.nonzero().unbind(1)
        names, columns = names[rows, slot].unique(return_inverse=True)
        shares = Sparse(rows, columns, values[rows, slot], (count, len(names)))
        return cls(
            shares, _alike(names // slots, names % slots - 1, like), names // (2 * count * slots), names % slots == 0
        )

    @cached_property
    def chance(self) -> Tensor:
        """(n_columns, 1, 1) agreement that the background alone may reach."""
        return CHANCE + FEW * (self.shares.transposed.pow(4) @ self.shares.values.new_ones(self.shares.shape[0], 1, 1))

    def agreement(self, evidence: Tensor, certainty: Tensor) -> Tensor:
        """The power of each cell's estimate over that of its error, averaged with its neighbours'."""
        return blur(blur(self.alike @ power(evidence).div_(certainty).add_(1e-6), 4), 4, -2)


def _alike(run: Tensor, order: Tensor, like: Tensor) -> Sparse:
    steps = indices(10 * ALIKE_ORDERS + 1, run) - 5 * ALIKE_ORDERS
    near = indices(len(run), run)[:, None] + steps
    inside = near.clamp(0, len(run) - 1)
    width = (0.5 + order[:, None].to(like) / 4).clamp(max=ALIKE_ORDERS)
    weights = (-(steps / width).square() / 2).exp() * ((inside == near) & (run[inside] == run[:, None]))
    # Weights that are next to nothing would give denormal products, which are slow.
    return Sparse.of(near, weights * (weights > 1e-6) / weights.sum(1, keepdim=True), len(run))


@dataclass(frozen=True)
class Train:
    """The linear map from (n_columns, span) responses to the sound, and its adjoint.

    Attributes:
        excitations: (n_recordings, n_kinds or 1, n) waveforms that start `before` samples ahead of the onset.
        before: (n_recordings,).
    """

    pulses: Fits
    excitations: Tensor
    basis: Sparse
    before: Tensor
    span: int
    stretches: Stretches

    @cached_property
    def size(self) -> int:
        return fast_size(self.span + self.excitations.shape[-1] + 2)

    @cached_property
    def starts(self) -> Tensor:
        return self.pulses.time.floor().long() - self.before[self.pulses.owner]

    @cached_property
    def _spacing(self) -> Spacing:
        return Spacing(self.stretches, (self.size,) * (self.pulses.count + 1))

    @cached_property
    def _places(self) -> Tensor:
        owner = self.pulses.owner
        return self.starts.clamp(min=-self.size).minimum(self.stretches.sizes[owner]) + self._spacing.starts[owner]

    @cached_property
    def _samples(self) -> Tensor:
        return (self._places[:, None] + indices(self.size, self._places)).flatten()

    def of_each(self, values: Tensor, kind: Tensor) -> Tensor:
        """Each pulse's row of (n_recordings, n_kinds or 1, n) values."""
        n_kinds = values.shape[1]
        return values.flatten(0, 1).index_select(0, self.pulses.owner * n_kinds + kind % n_kinds)

    def drive(self, kind: Tensor) -> Tensor:
        moved = delay((self.pulses.time % 1).to(self.excitations), self.size)
        return self.of_each(torch.fft.rfft(self.excitations, self.size), kind).mul_(moved)

    @cached_property
    def drives(self) -> Tensor:
        return self.drive(self.pulses.kind).mul_(self.pulses.gain[:, None])

    @cached_property
    def _reversed(self) -> Tensor:
        return self.drives.conj().resolve_conj()

    def each(self, responses: Tensor) -> Tensor:
        """The spectrum of each pulse's own response."""
        return self.basis @ torch.fft.rfft(responses, self.size)

    def sounds(self, responses: Tensor) -> Tensor:
        return torch.fft.irfft(self.each(responses).mul_(self.drives), self.size)

    def placed(self, sounds: Tensor) -> Tensor:
        return self._spacing.closed(add_at(sounds.new_zeros(self._spacing.length), self._samples, sounds.flatten()))

    def render(self, responses: Tensor) -> Tensor:
        return self.placed(self.sounds(responses))

    def heard(self, signal: Tensor) -> Tensor:
        return torch.fft.rfft(self._spacing.opened(signal).unfold(0, self.size, 1).index_select(0, self._places))

    def matched(self, signal: Tensor) -> Tensor:
        """The spectrum of each pulse's pull on its own response."""
        return self.heard(signal).mul_(self._reversed)

    def gathered(self, pulls: Tensor) -> Tensor:
        return torch.fft.irfft(self.basis.transposed @ pulls, self.size)[:, : self.span]

    def adjoint(self, signal: Tensor) -> Tensor:
        return self.gathered(self.matched(signal))


@dataclass(frozen=True)
class Weights:
    """The background's precision in each cell of the spectrogram, (n_frames, n_bins)."""

    grid: Grid
    precision: Tensor

    @classmethod
    def of(cls, residual: Tensor, grid: Grid, doubt: Tensor | float, floor: Tensor) -> Weights:
        """`floor` is the least variance in each stretch.

        Frames that reach past its ends count as white noise. They hold the click of the cut, which in a quiet band
        every pulse before it would take for its own echo.
        """
        variance, rows = grid.blur(blur(power(grid.stft(residual))), 2), grid.rows
        cut = (rows.place < grid.frames.overlap - 1) | (rows.place >= rows.sizes[rows.owner] - grid.frames.overlap)
        floor = floor[rows.owner] + cut * variance.amax(1)
        return cls(grid, variance.add_(doubt).add_(floor[:, None]).reciprocal_())

    def __call__(self, signal: Tensor) -> Tensor:
        as_real(spectra := self.grid.stft(signal)).mul_(self._doubled)
        return self.grid.istft(spectra)

    @cached_property
    def _doubled(self) -> Tensor:
        return doubled(self.precision)

    def _following(self, train: Train) -> Sparse:
        """Picks the half-overlapped frames from each pulse's start."""
        hop = self.grid.frames.hop
        steps = 2 * indices(-(-train.span // (2 * hop)) + 1, train.starts) + 1
        place, inside = self.grid.at(train.pulses.owner, (train.starts[:, None] / hop).round().long() + steps)
        count = place.numel()
        return Sparse(
            indices(count, place), place.flatten(), inside.flatten().to(self.precision), (count, len(self.precision))
        )

    def under(self, train: Train) -> Tensor:
        """(n_pulses, n, n_bins) precision in the cells of each pulse's response."""
        return (self._following(train) @ self.grid.blur(self.precision)).unflatten(0, (len(train.pulses), -1))

    def spread(self, train: Train, variances: Tensor) -> Tensor:
        """The adjoint of `under`, for variances."""
        return self.grid.blur(self._following(train).transposed @ variances.flatten(0, 1)).mul_(2)
