"""The atoms that one frame uses, and the inverse of their Gram matrix, kept up as atoms come and go.

`count` is the number in use. They fill the first slots, and the rest of their last `NARROW` slots is zero.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray as Array

from sepkit.solvers.l1.kernel.compilation import inlined
from sepkit.solvers.l1.kernel.lanes import largest, load, maximum, store

NARROW = 16
WIDE = 64
"""Numbers taken at once. Slots are padded to a multiple of the first, and atoms to one of the second."""


class Work(NamedTuple):
    """One thread's memory.

    Attributes:
        pull, penalty: (width,) the frame's inner product with each atom, and each atom's penalty.
        allowed: (width,) the most pull that still counts as the penalty.
        limit: (width,) the same, but infinite for the atoms in use.
        left, excess: (width,) the residual's pull, and by how much that is over the limit.
        atom, sign, value: (n_slots,) the codes.
        overlap: (n_slots,) a right-hand side for the inverse.
        row, weight: (n_slots,) the places and values of its entries that matter.
        heading: (n_slots,) the direction in which the codes move next.
        inverse: (n_slots, n_slots) of the Gram matrix of the atoms in use.
        zeros: (NARROW,).
    """

    pull: Array
    penalty: Array
    allowed: Array
    limit: Array
    left: Array
    excess: Array
    atom: Array
    row: Array
    sign: Array
    value: Array
    overlap: Array
    weight: Array
    heading: Array
    inverse: Array
    zeros: Array


def new_work(width: int, most_atoms: int, like: torch.Tensor) -> Work:
    """By torch, whose memory starts on a cache line."""
    n_slots = (most_atoms // NARROW + 1) * NARROW
    by_atom, by_slot = like.new_zeros(7, width).numpy(), like.new_zeros(5, n_slots).numpy()
    places, inverse = np.zeros((2, n_slots), np.intp), like.new_empty(n_slots, n_slots).numpy()
    return Work._make([*by_atom[:6], *places, *by_slot, inverse, by_atom[6, :NARROW]])


@inlined
def subtract_rows(out: Array, width: int, table: Array, rows: Array, weights: Array, count: int) -> None:
    """`out[:width] -= weights[:count] @ table[rows[:count], :width]`."""
    whole = (width + NARROW - 1) // WIDE * WIDE
    for at in range(0, whole, WIDE):
        wide = load(out, at, WIDE)
        for i in range(count):
            wide = wide - load(table, (rows[i], at), WIDE) * weights[i]
        store(out, at, wide)
    for at in range(whole, width, NARROW):
        narrow = load(out, at, NARROW)
        for i in range(count):
            narrow = narrow - load(table, (rows[i], at), NARROW) * weights[i]
        store(out, at, narrow)


@inlined
def _add_outer(table: Array, vector: Array, count: int, scale: float) -> None:
    """`table[:count, :count] += scale * outer(vector, vector)`."""
    for at in range(0, count, NARROW):
        part = load(vector, at, NARROW) * scale
        for i in range(count):
            store(table, (i, at), load(table, (i, at), NARROW) + part * vector[i])


@inlined
def pull_on(work: Work, gram: Array, count: int, atom: int) -> float:
    """The residual's pull on one atom, whose `overlap` with those in use is filled in."""
    explained = work.zeros[0]
    for i in range(count):
        work.overlap[i] = overlap = gram[atom, np.uintp(work.atom[i])]
        explained += overlap * work.value[i]
    return work.pull[atom] - explained


@inlined
def aim(work: Work, count: int, negligible: float) -> float:
    """Set `heading = -inverse @ overlap`, and return `heading @ overlap`.

    Negligible overlaps, which are most of them where a dictionary holds an orthogonal basis, are skipped.
    """
    used = 0
    for i in range(count):
        work.row[used], work.weight[used] = i, work.overlap[i]
        used += abs(work.overlap[i]) > negligible
    for at in range(0, count + 1, NARROW):
        store(work.heading, at, load(work.zeros, 0, NARROW))
    subtract_rows(work.heading, count, work.inverse, work.row, work.weight, used)
    product = work.zeros[0]
    for i in range(count):
        product += work.heading[i] * work.overlap[i]
    return product


@inlined
def append(work: Work, count: int, atom: int, sign: float, value: float, novelty: float) -> None:
    """Give the next slot to the atom for which `heading` makes way. `novelty` is its energy that others lack."""
    zeros = load(work.zeros, 0, NARROW)
    if count % NARROW == 0:
        store(work.sign, count, zeros)
        store(work.value, count, zeros)
        for i in range(count):
            store(work.inverse, (i, count), zeros)
    for at in range(0, count + 1, NARROW):
        store(work.inverse, (count, at), zeros)
    work.atom[count], work.sign[count], work.value[count] = atom, sign, value
    work.heading[count], work.limit[atom] = 1, np.inf
    _add_outer(work.inverse, work.heading, count + 1, 1 / novelty)


@inlined
def _drop(work: Work, count: int, slot: int) -> float:
    """Let an atom go, and turn the heading to leave it out. Returns what that adds to a joining atom's novelty."""
    inverse, last = work.inverse, count - 1
    scale, share = -1 / inverse[slot, slot], work.heading[slot]
    for at in range(0, count, NARROW):
        own = load(inverse, (slot, at), NARROW)
        store(work.overlap, at, own)
        store(work.heading, at, load(work.heading, at, NARROW) + own * (scale * share))
    _add_outer(inverse, work.overlap, count, scale)
    for at in range(0, count, NARROW):
        store(inverse, (slot, at), load(inverse, (last, at), NARROW))
    for i in range(last):
        inverse[i, slot] = inverse[i, last]
        inverse[i, last] = 0
    work.limit[work.atom[slot]] = work.allowed[work.atom[slot]]
    work.atom[slot], work.sign[slot] = work.atom[last], work.sign[last]
    work.value[slot], work.heading[slot] = work.value[last], work.heading[last]
    work.sign[last] = work.value[last] = work.heading[last] = 0
    return -scale * share * share


@inlined
def _step(work: Work, count: int, way: float) -> tuple[float, int]:
    """Add `way * heading` to the codes, but stop where one reaches zero. Returns the way gone, and its slot or -1."""
    turned = zeros = load(work.zeros, 0, NARROW)
    for at in range(0, count, NARROW):
        target = load(work.value, at, NARROW) + load(work.heading, at, NARROW) * way
        turned = maximum(zeros - target * load(work.sign, at, NARROW), turned)
    first = -1
    if largest(turned) > 0:
        for i in range(count):
            if (work.value[i] + way * work.heading[i]) * work.sign[i] < 0:
                first, way = i, -work.value[i] / work.heading[i]
    for at in range(0, count, NARROW):
        sign, target = load(work.sign, at, NARROW), load(work.value, at, NARROW) + load(work.heading, at, NARROW) * way
        store(work.value, at, maximum(target * sign, zeros) * sign)
    return way, first


@inlined
def join(work: Work, count: int, atom: int, sign: float, gain: float, novelty: float, least: float) -> int:
    """Grow a new atom's code until its pull has fallen by `gain`, dropping those in its way. Returns the count.

    An atom that the others span thus ousts one of them before it enters the inverse. `least` is the least novelty.
    """
    value = 0.0
    while True:
        way, first = _step(work, count, sign * gain / max(novelty, least))
        value += way
        if first < 0:
            break
        gain = max(gain - abs(way) * novelty, 0)
        novelty += _drop(work, count, first)
        count -= 1
    append(work, count, atom, sign, value, max(novelty, least))
    return count + 1


@inlined
def rebalance(work: Work, count: int) -> int:
    """Raise the pull on the atoms in use by `overlap`, dropping those whose codes reach zero. Returns the count."""
    aim(work, count, work.zeros[0])
    remaining = 1.0
    while True:
        way, first = _step(work, count, remaining)
        if first < 0:
            return count
        _drop(work, count, first)
        count, remaining = count - 1, remaining - way
