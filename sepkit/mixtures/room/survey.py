"""Read a whole recording, and choose a sample of it in which everyone speaks, however seldom."""

import math

import torch
from torch import Tensor

from sepkit.dsp.framing import Frames, fade
from sepkit.dsp.recording import JOIN_S, Recording
from sepkit.dsp.tensors import indices, ramp, unit
from sepkit.mixtures.room.census import CORNER_HZ, band_of, centred, onsets
from sepkit.mixtures.sample import at_unit_level

PIECE_S, N_PIECES = 1.5, 20
"""Pieces mostly hold one talker, yet outlast an echo. Eight talkers get two or three each."""
MOST_STRETCHES = 1024
"""A longer recording is cut into this many stretches, each of which offers its loudest piece."""
FRAME_S = 0.024
"""Short enough that a talker's directions hardly change with a small movement."""
ALIKE = 0.1
"""Of correlation between two pieces' directions, over which their likeness falls by e."""
QUIET = 0.01
"""Pieces below this share of the loud ones' power count less: they are pauses."""


def everyones_sample(recording: Recording, channels: list[int]) -> Tensor:
    """(n_channels, length) all of a short recording; or pieces of a long one, in their order."""
    size = round(PIECE_S * recording.rate)
    count = recording.length // size
    if count <= N_PIECES:
        return recording.read(0, recording.length)
    starts, signatures, levels = [], [], []
    for stretch in torch.arange(count, device="cpu").tensor_split(min(count, MOST_STRETCHES)):
        pieces = ((recording.read(start, start + size)[channels], start) for start in (size * stretch).tolist())
        level, piece, start = max(((float(x.double().var(-1).sum()), x, k) for x, k in pieces), key=lambda x: x[0])
        signatures.append(_signature(at_unit_level(piece)[0], recording.rate))
        starts.append(start)
        levels.append(level)
    loud = sorted(levels)[-N_PIECES] or max(levels) or 1.0
    weights = signatures[0].new_tensor([x / (x + QUIET * loud) for x in levels])
    chosen = [recording.read(starts[k], starts[k] + size) for k in _covering(torch.stack(signatures), weights)]
    return torch.cat([(x - x.mean(-1, keepdim=True)) * fade(size, JOIN_S * recording.rate, x) for x in chosen], -1)


def _signature(piece: Tensor, rate: int) -> Tensor:
    """The onsets' mean direction at each frequency, as a unit vector. Low ones count most: a move spares them."""
    frames = Frames.lasting(FRAME_S, rate, 2)
    spectra = frames.stft(piece)[..., band_of(frames, rate)].permute(2, 0, 1).contiguous()
    weights = onsets(spectra)
    hertz = (ramp(len(spectra), piece)[:, None] + band_of(frames, rate).start) * (rate / frames.size)
    return unit(((centred(spectra) * weights).sum(-1) / (weights.sum(-1) + 0.5) / (hertz + CORNER_HZ)).flatten())


def _covering(signatures: Tensor, weights: Tensor) -> list[int]:
    """Greedily, the pieces that most resemble the others, where each group of like pieces has the same say.

    A piece does not count as resembling itself, so a lone cough or bang is no group.
    """
    itself = indices(len(signatures), weights)[:, None] == indices(len(signatures), weights)
    gram = (signatures @ signatures.T).masked_fill(itself, -1)
    # Each piece is judged beside its own nearest few, since some talkers resemble themselves less than others do.
    near = gram.topk(3).values.mean(1)
    likeness = ((gram - near.maximum(near[:, None])) / ALIKE).clamp(max=0).exp() * weights * ~itself
    say = weights / (likeness.sum(1) + 1)
    covered, taken = torch.zeros_like(say), torch.zeros_like(say, dtype=torch.bool)
    for _ in range(N_PIECES):
        best = (say @ (covered[:, None] + likeness).log1p()).masked_fill(taken, -math.inf).argmax()
        covered, taken = covered + likeness @ itself[best].to(gram.dtype), taken | itself[best]
    return taken.nonzero()[:, 0].tolist()
