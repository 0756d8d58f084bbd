"""Find the samples that a recorder clipped, and what the background was doing under them."""

import torch
from torch import Tensor

from sepkit.dsp.framing import frame, overlap_add
from sepkit.dsp.tensors import chunk_rows
from sepkit.pulses import background


def clipped(audio: Tensor) -> Tensor | None:
    """(1, length) mask of the instants at which some channel sits on a flat top; None if there are none."""
    high, low, middle = audio.amax(-1, keepdim=True), audio.amin(-1, keepdim=True), audio.mean(-1, keepdim=True)
    found = None
    for at_rail, rail in ((audio >= high - 1e-5 * (high - low), high), (audio <= low + 1e-5 * (high - low), low)):
        runs = (at_rail[:, 1:] & at_rail[:, :-1]).count_nonzero(-1)[:, None]
        flat = (runs >= 3) & ((rail - middle).abs() > 0.2 * (high - low))
        if flat.any():
            here = (at_rail & flat).any(0, keepdim=True)
            found = here if found is None else found | here
    return found


def bridged(audio: Tensor, missing: Tensor, rate: int) -> Tensor:
    """The audio with its missing samples interpolated from the sound around them."""
    size, length = background.frame_size(rate), audio.shape[-1]
    gaps, window = frame(missing, size, size // 2)[0], background.hann(size, audio)
    frames, counts = frame(audio, size, size // 2).movedim(1, 0), gaps.sum(-1)
    change, order = torch.zeros_like(frames), counts.argsort()
    for rows in order[counts[order] > 0].split(chunk_rows(8 * size * len(audio), audio)):
        if len(rows):
            own = frames[rows] * window
            moved = background.Gaps.of(gaps[rows, None]).interpolate(own, torch.ones_like(window))
            change[rows] = (moved - own) * (3 * size / 8) ** 0.5
    return audio + overlap_add(change.movedim(0, 1), size // 2, length)
