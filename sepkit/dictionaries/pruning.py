"""Reduce a library by removing its most correlated atoms, one at a time (the reduced-dictionary paper, §3)."""

import heapq
import math

import torch
from torch import Tensor

from sepkit.dsp.products import inner
from sepkit.dsp.tensors import indices, unit
from sepkit.errors import require

TABLE_WIDTH = 16


def _table(atoms: Tensor, rows: Tensor, alive: Tensor) -> list[list[tuple[float, int]]]:
    """For some atoms, their highest absolute correlations with living others, and with which; highest last."""
    lists = []
    for part in rows.split(1024):
        correlation = inner(atoms[part], atoms).abs_().masked_fill_(~alive, -1)
        correlation[indices(len(part), part), part] = -1
        values, others = correlation.topk(min(TABLE_WIDTH, len(atoms)))
        lists += [
            list(zip(*pair, strict=True)) for pair in zip(values.flip(1).tolist(), others.flip(1).tolist(), strict=True)
        ]
    return [[entry for entry in row if entry[0] >= 0] for row in lists]


def removal_order(atoms: Tensor, keep: int = 1) -> Tensor:
    """Indices of (n_atoms, size) atoms in the order in which they are removed, until `keep` remain.

    The highest correlation always belongs to two atoms. Of those, the one whose second-highest
    correlation is greater goes. The work is a table lookup per atom, after one matrix product.
    """
    require(keep >= 1, f"at least one atom must be kept, not {keep}")
    atoms, count = unit(atoms), len(atoms)
    alive, order = [True] * count, list[int]()
    table = _table(atoms, indices(count, atoms), torch.ones(count, dtype=torch.bool, device=atoms.device))

    def nearest(atom: int) -> list[tuple[float, int]]:
        table[atom] = [entry for entry in table[atom] if alive[entry[1]]]
        if len(table[atom]) < min(2, count - len(order) - 1):
            table[atom] = _table(
                atoms, torch.tensor([atom], device=atoms.device), torch.tensor(alive, device=atoms.device)
            )[0]
        return [(0.0, atom), (0.0, atom), *table[atom]]

    queue = [(-row[-1][0], atom) for atom, row in enumerate(table) if row]
    heapq.heapify(queue)
    while count - len(order) > keep:
        recorded, atom = heapq.heappop(queue)
        if not alive[atom]:
            continue
        (second, _), (highest, partner) = nearest(atom)[-2:]
        if highest >= -recorded - 1e-7:
            loser = atom if second >= nearest(partner)[-2][0] else partner
            alive[loser] = False
            order.append(loser)
        heapq.heappush(queue, (-highest, atom))
    return torch.tensor(order, dtype=torch.long, device=atoms.device)


def reduced(atoms: Tensor, order: Tensor, size: int) -> Tensor:
    """The atoms that remain when `removal_order` is followed down to `size`."""
    gone = order[: max(0, len(atoms) - size)]
    return atoms[torch.ones(len(atoms), dtype=torch.bool, device=atoms.device).index_fill_(0, gone, False)]


def knee(sizes: list[int], errors: list[float]) -> int:
    """The size whose error, in decibels, lies furthest below the line from the smallest library's to the largest's."""
    errors = [math.log(max(error, 1e-12)) for error in errors]
    slope = (errors[-1] - errors[0]) / max(sizes[-1] - sizes[0], 1)
    return min(zip(sizes, errors, strict=True), key=lambda point: point[1] - slope * point[0])[0]
