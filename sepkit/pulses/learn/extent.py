"""Where the sound in a pattern starts and ends."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.lockstep import batched
from sepkit.dsp.ragged import Signals, each, length_class
from sepkit.dsp.tensors import indices, tiny
from sepkit.pulses.series import inside
from sepkit.pulses.spectrogram import BEFORE

HELD = 50
"""Frames from which a sound counts as held."""


class Extent(NamedTuple):
    """The frames at which a sound starts, is no longer strong, and has faded."""

    start: int
    strong: int
    faded: int


@batched(lambda patterns, _: (patterns.device, patterns.shape[:-1], length_class(patterns.shape[-1])))
def extent(patterns: list[Tensor], anchors: list[int]) -> list[Extent]:
    """Of the sound at a frame of (n_kinds, n_bands, size) levels."""
    stack = Signals.of(patterns)
    levels, real, ends = stack.samples.amax(1), inside(stack), stack.ends[:, None]
    anchor, frames = each(anchors, ends)[:, None], indices(levels.shape[2], levels)
    excess = (levels - levels.where(real[:, None], torch.nan).nanquantile(0.15, 2, keepdim=True)).clamp(min=0)
    # What is left of the background is faint, but in many bands.
    height = excess.amax(2)
    excess = ((height / (height.amax(1, keepdim=True) + tiny(excess)))[:, None] ** 4 @ excess.square())[:, 0]
    excess = (excess - excess.where(real, torch.nan).nanquantile(0.1, 1, keepdim=True)).clamp(min=0)
    top = (excess / (1 + (frames - anchor).abs() / (4 * BEFORE))).argmax(1, keepdim=True)
    # A dip of a frame or two, as between a clock's two clicks, does not end a sound.
    sounding = functional.max_pool1d(excess, 5, 1, 2) > 0.15 * excess.gather(1, top)
    quiet = frames.where(~sounding & (frames < top), -1).amax(1)
    start = (quiet + 3).minimum(top[:, 0]).where(quiet >= 0, excess.where(frames <= top, torch.inf).argmin(1))
    smooth = functional.avg_pool1d(excess, 5, 1, 2)
    strong, faded = (
        frames.where((smooth < share * smooth.gather(1, top)) & (frames > top) & real, ends).amin(1)
        for share in (0.25, 0.04)
    )
    held = _held(levels, real, anchor)
    first, last = frames.where(held, ends).amin(1), (frames * held).amax(1)
    return [
        Extent(begins, max(x[1], stops), max(x[2], stops)) if count > HELD else Extent(*x)
        for count, begins, stops, *x in torch.stack([held.sum(1), first, last, start, strong, faded], 1).tolist()
    ]


def _held(levels: Tensor, real: Tensor, anchor: Tensor) -> Tensor:
    """The run of frames in which a sound goes on after the anchor.

    A held sound may be most of the pattern, and fill one band only, so its power shows it better than its levels.
    """
    frames = indices(levels.shape[2], levels)
    before = levels.where((frames < (anchor - 4).clamp(min=1))[:, None], torch.nan).nanmedian(2, keepdim=True).values
    powers, after = (levels - before).clamp(min=0).expm1(), frames >= anchor
    powers = powers[indices(len(powers), powers), (powers * after[:, None]).sum(2).argmax(1)].log1p()
    held = (functional.max_pool1d(powers, 3, 1, 1) > 0.4 * (powers * after).amax(1, keepdim=True)) & real
    runs = (~held).cumsum(1)
    return held & (runs == runs.gather(1, (anchor + HELD // 2).minimum(real.sum(1, keepdim=True) - 1)))
