"""The search for each frame's atoms: one frame at a time, in cache, with nothing allocated.

A step finds the pull on every atom, and lets the strongest join. Others follow in the same step for as long as
those before them leave their pull much as it was, which in an orthogonal basis is all of them.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from sepkit.solvers.l1.kernel.compilation import inlined
from sepkit.solvers.l1.kernel.lanes import find, largest, load, maximum, next_ticket, store
from sepkit.solvers.l1.kernel.support import NARROW, WIDE, Work, aim, append, join, pull_on, rebalance

SOLVED, DENSE, STUCK, TIRED = range(4)
"""How a frame ended: optimal, with too many atoms, defeated by rounding, or out of steps."""
KEPT_SHARE = 0.5
"""Of its excess, which a further atom must have kept to join in the same step."""
ATOMS_PER_MISS = 8
"""Trying an atom costs a small part of a step, so a step may try one in vain for each so many atoms in use."""
LONG_RUN = 16
"""Atoms that join in one step, which show that the others with an excess will join too."""
NEGLIGIBLE = 4
LEAST_NOVELTY = 100
"""In roundings of an atom's energy: an overlap that is none, and what is taken to lie outside any span."""
MOST_REBALANCES = 6
JOINS_PER_ATOM, SPARE_JOINS = 8, 100
"""Beyond these, rounding is taken to make atoms come and go in circles."""


class Rules(NamedTuple):
    """What holds for all frames.

    Attributes:
        slack: The share of the penalty by which the optimality conditions may be missed.
        rounding: The relative error of a sum.
        mirror: -1, or 0 if no code may be negative.
        most_atoms: A frame is `DENSE` when it has used up these,
        most_foreseen: or when it is seen to need more than these.
        most_steps: For a frame.
    """

    slack: float
    rounding: float
    mirror: float
    most_atoms: int
    most_foreseen: int
    most_steps: int


def code_frames(
    codes: Array, grams: Array, penalties: Array, initial: Array, rules: Rules, ends: Array, tickets: Array, work: Work
) -> None:
    """Take frames by ticket until none is left, so that any number of threads can share them.

    Args:
        codes: (n, n_atoms) each frame's inner products with the atoms, which its codes replace.
        grams: (n_groups, n_atoms, width) of the dictionaries, each for an equal run of frames; padded with zeros.
        penalties: (n, 1 or n_atoms).
        initial: (n, 0 or n_atoms) codes to start from.
        rules: For all frames.
        ends: (2, n) receives each frame's steps, and how it ended.
        tickets: (1,) the next frame.
        work: This thread's own.
    """
    for _ in range(len(codes)):
        frame = next_ticket(tickets)
        if frame >= len(codes):
            break
        gram = grams[frame * len(grams) // len(codes)]
        _begin(work, codes[frame], penalties[frame], rules)
        count, ends[0, frame], ends[1, frame] = _search(work, gram, initial[frame], rules)
        for i in range(count):
            codes[frame, work.atom[i]] = work.value[i]


@inlined
def _begin(work: Work, pull: Array, penalty: Array, rules: Rules) -> None:
    """Move a frame into the thread's memory, leaving zeros."""
    for atom in range(len(pull)):
        work.pull[atom], pull[atom] = pull[atom], 0
    shared = penalty[0]
    for atom in range(len(pull)):
        work.penalty[atom] = penalty[atom] if len(penalty) > 1 else shared
    peaks = zeros = load(work.zeros, 0, NARROW)
    for at in range(0, len(pull), NARROW):
        own = load(work.pull, at, NARROW)
        peaks = maximum(peaks, maximum(own, zeros - own))
    noise = zeros + rules.rounding * largest(peaks)
    for at in range(0, len(pull), NARROW):
        own = load(work.penalty, at, NARROW)
        allowed = own + maximum(own * rules.slack, noise)
        store(work.allowed, at, allowed)
        store(work.limit, at, allowed)


@inlined
def _search(work: Work, gram: Array, initial: Array, rules: Rules) -> tuple[int, int, int]:
    """The count of atoms, the steps taken, and how the search ended."""
    if _count_above(initial, rules.mirror) > rules.most_foreseen:
        return 0, 0, DENSE
    count = joined = _start_from(work, gram, initial, rules)
    steps = rebalances = 0
    while steps < rules.most_steps:
        steps += 1
        _survey(work, gram, count, rules.mirror)
        atom = _strongest(work.excess)
        if (atom < 0 or steps == 1) and not _balanced(work, count):
            count, rebalances = rebalance(work, count), rebalances + 1
        elif atom < 0:
            return count, steps, SOLVED
        else:
            count, run = _admit(work, gram, count, atom, rules)
            if run < 0:
                return count, steps, DENSE
            joined += run
        if rebalances > MOST_REBALANCES or joined > JOINS_PER_ATOM * count + SPARE_JOINS:
            return count, steps, STUCK
    return count, steps, TIRED


@inlined
def _start_from(work: Work, gram: Array, initial: Array, rules: Rules) -> int:
    """Take over these codes, but for atoms that the others nearly span. Returns the count."""
    count = 0
    for atom in range(len(initial)):
        value, energy = initial[atom], gram[atom, atom]
        if max(value, value * rules.mirror) > 0 and count < rules.most_atoms:
            pull_on(work, gram, count, atom)
            novelty = energy + aim(work, count, NEGLIGIBLE * rules.rounding * energy)
            if novelty > np.sqrt(rules.rounding) * energy:
                append(work, count, atom, np.sign(value), value, novelty)
                count += 1
    return count


@inlined
def _admit(work: Work, gram: Array, count: int, atom: int, rules: Rules) -> tuple[int, int]:
    """Let this atom join, and then the next strongest. Returns the count, and how many joined or -1 for `DENSE`."""
    run = misses = 0
    while atom >= 0:
        sign, energy, excess = np.sign(work.left[atom]), gram[atom, atom], work.excess[atom]
        pull, work.excess[atom] = sign * pull_on(work, gram, count, atom), 0
        if run and pull - work.limit[atom] < KEPT_SHARE * excess:
            misses += 1
        elif count == rules.most_atoms or (
            run == LONG_RUN and count + _count_above(work.excess, 0.0) > rules.most_foreseen
        ):
            return count, -1
        else:
            gain, rounding = max(pull - work.penalty[atom], 0), rules.rounding * energy
            novelty = energy + aim(work, count, NEGLIGIBLE * rounding)
            count, run = join(work, count, atom, sign, gain, novelty, LEAST_NOVELTY * rounding), run + 1
        atom = _strongest(work.excess) if (misses + 1) * ATOMS_PER_MISS <= count else -1
    return count, run


@inlined
def _survey(work: Work, gram: Array, count: int, mirror: float) -> None:
    """Fill in `left` and `excess`."""
    for at in range(0, len(work.pull), WIDE):
        left = load(work.pull, at, WIDE)
        for i in range(count):
            left = left - load(gram, (work.atom[i], at), WIDE) * work.value[i]
        store(work.left, at, left)
        store(work.excess, at, maximum(left, left * mirror) - load(work.limit, at, WIDE))


@inlined
def _strongest(excess: Array) -> int:
    """The atom with the greatest excess, or -1 if none has any."""
    best = load(excess, 0, WIDE)
    for at in range(WIDE, len(excess), WIDE):
        best = maximum(load(excess, at, WIDE), best)
    top, atom = largest(best), -1
    for at in range(len(excess) - WIDE, -1, -WIDE):  # to the end, since an early exit would be mispredicted
        lane = find(load(excess, at, WIDE), top)
        atom = at + lane if lane < WIDE else atom
    return atom if top > 0 else -1


@inlined
def _balanced(work: Work, count: int) -> bool:
    """Whether the pull on each atom in use is its penalty. What it lacks goes to `overlap`."""
    balanced = True
    for i in range(count):
        atom = work.atom[i]
        work.overlap[i] = work.sign[i] * work.penalty[atom] - work.left[atom]
        balanced &= abs(work.overlap[i]) <= work.allowed[atom] - work.penalty[atom]
    return balanced


@inlined
def _count_above(values: Array, mirror: float) -> int:
    """How many values are positive, or negative where `mirror` is."""
    count = 0
    for i in range(len(values)):
        count += max(values[i], values[i] * mirror) > 0
    return count
