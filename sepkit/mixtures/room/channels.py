"""Choose the channels that the room's model works on, and carry its result to the others."""

import torch
from torch import Tensor

from sepkit.dsp.framing import Frames
from sepkit.dsp.tensors import power, tiny
from sepkit.mixtures.room.cells import shared_out

MOST_CHANNELS = 8
"""The cost of a cell grows with the cube of this."""
DEPENDENT = 1e-6
"""A channel is dead, or a copy, if the others leave less than this share of the loudest one's power in it."""
FRAME_S = 0.256


def independent_channels(audio: Tensor) -> list[int]:
    """In order, up to `MOST_CHANNELS`, each chosen for holding most that those before it do not."""
    gram = audio.double() @ audio.double().T
    least, chosen = DEPENDENT * float(gram.diagonal().max()), list[int]()
    while len(chosen) < MOST_CHANNELS and float(gram.diagonal().max()) > least:
        chosen.append(best := int(gram.diagonal().argmax()))
        gram = gram - gram[:, best, None] * gram[best] / gram[best, best]
    return sorted(chosen) or [0]


def on_all_channels(audio: Tensor, images: Tensor, channels: list[int], nearest: list[int], rate: int) -> Tensor:
    """(n_sources, n_channels, length) from images on some `channels`, among which each source has its `nearest`.

    At each frequency, another channel is fitted as a sum of the sources. What that leaves is shared by power.
    """
    if len(channels) == len(audio):
        return images
    frames, whole = Frames.lasting(FRAME_S, rate, 2), images.new_empty(len(images), *audio.shape)
    whole[:, channels] = images
    sources = frames.stft(torch.stack([x[k] for x, k in zip(images, nearest, strict=True)])).permute(2, 0, 1)
    gram = (sources @ sources.mH).to(torch.complex128)
    energies = power(sources).sum(-1).double()
    loading = torch.diag_embed(1e-4 * energies.sum(-1, keepdim=True).expand_as(energies) + tiny(audio))
    fitting = torch.linalg.inv_ex(gram + loading).inverse.to(sources.dtype)
    for other in (k for k in range(len(audio)) if k not in channels):
        heard = frames.stft(audio[other]).T[:, None]
        parts = shared_out(heard, ((heard @ sources.mH @ fitting).mT * sources)[:, :, None])
        whole[:, other] = frames.istft(parts[:, :, 0].permute(1, 2, 0), audio.shape[-1])
    return whole
