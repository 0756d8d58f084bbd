"""Cut a sample's pulses out, and measure what a waveform leaves of them."""

import numpy as np
import torch
from torch import Tensor

from sepkit.dsp.lockstep import batched
from sepkit.dsp.ragged import Ragged, Signals, each, length_class, unstacked
from sepkit.dsp.tensors import indices, tiny
from sepkit.pulses.fits import Fits
from sepkit.pulses.series import to_host
from sepkit.pulses.source import WaveformPart


def _cut(signals: Signals, starts: list[np.ndarray], size: int) -> tuple[Tensor, Ragged]:
    owner = np.repeat(np.arange(len(starts)), [len(x) for x in starts])
    rows, first = torch.as_tensor(np.stack([owner, np.concatenate(starts).astype(int)]), device=signals.ends.device)
    return signals.cut(rows, first, size), Ragged(rows, len(starts))


@batched(lambda audio, starts, *_: (audio.device, audio.shape[:-1], length_class(audio.shape[-1]), len(starts)))
def excerpts(audio: list[Tensor], starts: list[np.ndarray], sizes: list[int], scales: list[np.ndarray]) -> list[Tensor]:
    """(n_starts, ..., size) excerpts, each times its scale."""
    cuts = _cut(Signals.of(audio), starts, max(sizes))[0]
    cuts = cuts * each(np.concatenate(scales).tolist(), cuts).view(-1, *[1] * audio[0].ndim)
    return unstacked(cuts.unflatten(0, (len(audio), -1)), sizes)


def _variances(signals: Signals, starts: list[np.ndarray], sizes: list[int]) -> list[np.ndarray]:
    cuts, rows = _cut(signals, starts, max(sizes))
    size = each(sizes, rows.owner)[rows.owner, None]
    real = indices(cuts.shape[1], cuts) < size
    cuts = cuts.mul_(real).sub_(cuts.sum(1, keepdim=True) / size).mul_(real)
    return to_host(cuts.square_().sum(1) / (size[:, 0] - 1) + tiny(cuts), [len(x) for x in starts])


@batched(lambda audio, _, size: (audio.device, length_class(len(audio)), length_class(size)))
def variances(audio: list[Tensor], starts: list[np.ndarray], sizes: list[int]) -> list[np.ndarray]:
    """Of the excerpts of 1-D audio at starts of any shape."""
    found = _variances(Signals.of(audio), [x.ravel() for x in starts], sizes)
    return [x.reshape(own.shape) for x, own in zip(found, starts, strict=True)]


@batched(lambda audio, *_: (audio.device, len(audio), length_class(audio.shape[-1])))
def _stressed(audio: list[Tensor], sounds: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """The differences of the sound's first channel, and of the rest's."""
    whole, sound = (Signals.of(x).samples[:, 0].diff() for x in (audio, sounds))
    lengths = [x.shape[-1] - 1 for x in audio]
    return list(zip(unstacked(sound, lengths), unstacked(whole - sound, lengths), strict=True))


def leftovers(
    part: WaveformPart, audio: Tensor, pulses: Fits, starts: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """The power of the pulses' sound at the first row of (m, n) starts, and at every row that of what it leaves.

    The highs are stressed, and only the strongest component of the channels counts.
    """
    sound, rest = _stressed(part.turned(audio), part.detector.templates.render(pulses, audio.shape[-1]))
    return variances(sound, starts[0], size), variances(rest, starts, size)
