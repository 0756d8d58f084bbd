"""The atoms that each frame uses, and the inverse of their Gram matrix, kept up as atoms come and go.

Every operation here divides among threads by frames. So a slot is picked by a mask and not by `scatter_`, which
would run on one thread and pull the other cores' frames into its cache.
"""

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.tensors import dot, indices, ramp, tiny, weighted_rows
from sepkit.solvers.rounds import State

FIRST_SLOTS = 8
MORE_SLOTS = 16
"""Slots come in multiples of this, since a row that ends within a vector register is several times slower."""
LEAST_NOVELTY = 1e4
"""In roundings: the part of an atom's energy that is taken to lie outside the others' span."""


class Support:
    """A view of a solver's state, with the groups' frames in one axis. A new atom takes the first empty slot.

    Attributes:
        atom: (n, n_slots) rows of the groups' stacked Gram matrices.
        sign: (n, n_slots) of each code; 0 in an empty slot.
        value: (n, n_slots) the codes that minimise the objective if their signs are taken to be those.
        inverse: (n, n_slots, n_slots) of the atoms' Gram matrix.
        reach: No frame uses a slot from this one on.
    """

    def __init__(self, state: State, room: int) -> None:
        """Widen the state, if need be, so that every frame can take `room` more atoms."""
        names, self.reach = ("atom", "sign", "value", "inverse"), int(state["reach"].max())
        if self.reach + room > (had := state["sign"].shape[-1]):
            more = -(-(self.reach + room) // MORE_SLOTS) * MORE_SLOTS - had
            state.update({name: functional.pad(state[name], (0, more) * (state[name].ndim - 2)) for name in names})
        self.atom, self.sign, self.value, self.inverse = (state[name].flatten(0, 1) for name in names)
        self._rows, self._diagonal = self.inverse.flatten(0, 1), self.inverse.diagonal(dim1=1, dim2=2)
        self._own_rows = indices(len(self._rows), self.sign).view_as(self.atom)
        self._masks = torch.eye(self.sign.shape[1], dtype=self.sign.dtype, device=self.sign.device)

    @staticmethod
    def empty(like: Tensor) -> State:
        """The state of (n_groups, n_frames, ...) frames that use no atom."""
        shape = (*like.shape[:2], FIRST_SLOTS)
        return {
            "atom": like.new_zeros(shape, dtype=torch.long),
            "sign": like.new_zeros(shape),
            "value": like.new_zeros(shape),
            "inverse": like.new_zeros(*shape, FIRST_SLOTS),
            "reach": like.new_zeros(shape[:2]),
        }

    def explained(self, gram: Tensor) -> Tensor:
        """`codes @ gram`."""
        return weighted_rows(gram, self.atom[:, : self.reach or 1], self.value[:, : self.reach or 1])

    def solve(self, right: Tensor) -> Tensor:
        return weighted_rows(self._rows, self._own_rows, right)

    def add(self, atom: Tensor, sign: Tensor, gain: Tensor, energy: Tensor, overlaps: Tensor) -> None:
        """Take in an atom that pulls `gain` harder than its penalty, wherever its `sign` is not 0.

        `energy` and `overlaps` are its inner products with itself and with the atom in each slot.
        """
        slot, along = self._masks.index_select(0, self.sign.abs().min(1).indices), self.solve(overlaps)
        # An atom that the others span gets a little of its own, and so a large code that soon ousts one of them.
        novelty = (energy - dot(along, overlaps)).maximum(energy * (LEAST_NOVELTY * torch.finfo(gain.dtype).eps))
        scaled = along.sub_(slot) * sign.abs().div_(novelty)
        self.inverse.addcmul_(along[:, None], scaled[..., None])
        self.value.addcmul_(scaled, gain, value=-1)
        self.sign.addcmul_(slot, sign)
        torch.where(slot.bool(), atom, self.atom, out=self.atom)
        self.reach += 1

    def drop(self) -> None:
        """Of the codes that have lost their sign, let go the one that the objective leans on most."""
        diagonal = self._diagonal.contiguous().clamp_(min=tiny(self.value))
        worst, place = diagonal.rsqrt().mul_(self.value).mul_(self.sign).min(1, keepdim=True)
        slot = self._masks.index_select(0, place[:, 0]).mul_(worst.lt_(0))
        row = self._rows.index_select(0, place.add_(self._own_rows[:, :1])[:, 0])
        self.sign.addcmul_(self.sign, slot, value=-1)
        self.inverse.addcmul_(row[:, None], (row * slot.div_(diagonal).sum(1, keepdim=True))[..., None], value=-1)
        self.value.addcmul_(row, dot(slot, self.value), value=-1)

    def settle(self) -> tuple[Tensor, Tensor]:
        """Clear what rounding left in the empty slots' values, and return each frame's count of atoms and its reach."""
        used = self.sign.abs()
        self.value.mul_(used)
        return used.sum(1), used.mul_(ramp(used.shape[1], used) + 1).amax(1)
