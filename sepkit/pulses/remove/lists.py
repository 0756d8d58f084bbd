"""Cutting and joining one recording's list of pulses, in calls that recordings share."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from sepkit.dsp.lockstep import batched
from sepkit.dsp.ragged import each
from sepkit.pulses.fits import Fits

type Times = np.ndarray[Any, np.dtype[np.float64]]


def same_device(pulses: Fits, *_: object) -> tuple[torch.device, torch.dtype]:
    """The key of a `batched` function whose first argument is pulses."""
    return pulses.gain.device, pulses.gain.dtype


@batched(same_device)
def excerpt(lists: list[Fits], rows: list[range], origins: list[int]) -> list[Fits]:
    """These rows, with times counted from another sample."""
    pulses = Fits.packed(lists)
    first, stop, origin = each([(x.start, x.stop, k) for x, k in zip(rows, origins, strict=True)], pulses.kind)[
        pulses.owner
    ].T
    return replace(pulses, time=pulses.time - origin)[(pulses.rows.place >= first) & (pulses.rows.place < stop)].apart()


class Piece(NamedTuple):
    """Pulses whose kinds count from `first_kind` and times from `origin`. Only those before `until` are its own."""

    pulses: Fits
    first_kind: int = 0
    origin: int = 0
    until: float = math.inf


@batched(lambda pieces: same_device(pieces[0].pulses))
def merged(lists: list[list[Piece]]) -> list[Fits]:
    """The pieces' own pulses, in order."""
    pulses = Fits.packed([piece.pulses for own in lists for piece in own])
    table = each([(k, *piece[1:]) for k, own in enumerate(lists) for piece in own], pulses.time)[pulses.owner].T
    (owner, first), time = table[:2].long(), pulses.time + table[2]
    pulses = replace(pulses, time=time, kind=pulses.kind + first, rival=pulses.rival + first)
    return replace(pulses, owner=owner, count=len(lists))[time < table[3]].in_order().apart()


def usual_gap(pulses: Fits) -> list[float]:
    """The median samples between each recording's pulses; NaN for a single one."""
    return pulses.rows.median(pulses.rows.steps(pulses.time, math.nan)).tolist()
