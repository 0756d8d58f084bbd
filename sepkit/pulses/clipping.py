"""Find the samples that a recorder clipped, and what the background was doing under them."""

import torch
from torch import Tensor

from sepkit.dsp.framing import frame, overlap_add
from sepkit.dsp.lockstep import batched
from sepkit.dsp.ragged import Signals, signal_key, stacked
from sepkit.dsp.tensors import chunk_rows
from sepkit.pulses import background


@batched(signal_key)
def clipped(audio: list[Tensor]) -> list[Tensor | None]:
    """(1, length) mask of the instants at which some channel sits on a flat top; None if there are none."""
    samples = (signals := Signals.of(audio).centred()).samples
    high, low = samples.amax(-1, keepdim=True), samples.amin(-1, keepdim=True)
    at_rail = torch.stack([samples >= high - 1e-5 * (high - low), samples <= low + 1e-5 * (high - low)])
    if samples.shape[-1] < 2 or not (pairs := at_rail[..., 1:] & at_rail[..., :-1]).view(torch.uint8).max():
        return [None] * len(audio)
    flat = (pairs.sum(-1, keepdim=True) >= 3) & (torch.stack([high, -low]) > 0.2 * (high - low))
    masks = signals.like((at_rail & flat).any(0).any(1, keepdim=True)).apart()
    return [mask if own else None for mask, own in zip(masks, flat.any((0, 2, 3)).tolist(), strict=True)]


@batched(lambda audio, _, rate: (signal_key(audio), rate))
def bridged(audio: list[Tensor], missing: list[Tensor], rate: list[int]) -> list[Tensor]:
    """The audio with its missing samples interpolated from the sound around them."""
    size, signals = background.frame_size(rate[0]), Signals.of(audio)
    gaps, window = frame(stacked(missing), size, size // 2).flatten(0, 2), background.hann(size, audio[0])
    frames, counts = frame(signals.samples, size, size // 2).transpose(1, 2).flatten(0, 1), gaps.sum(-1)
    change, order = torch.zeros_like(frames), counts.argsort(stable=True)
    for rows in order[counts[order] > 0].split(chunk_rows(8 * size * len(audio[0]), window)):
        if len(rows):
            own = frames[rows] * window
            moved = background.Gaps.of(gaps[rows, None]).interpolate(own, torch.ones_like(window))
            change[rows] = (moved - own) * (3 * size / 8) ** 0.5
    change = change.unflatten(0, (len(audio), -1)).transpose(1, 2)
    return signals.like(signals.samples + overlap_add(change, size // 2, signals.samples.shape[-1])).apart()
