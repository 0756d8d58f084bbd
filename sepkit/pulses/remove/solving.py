"""The two halves of a round of the room's fit: each cell's variance, and then the responses' likeliest cells."""

import math

import torch
from torch import Tensor

from sepkit.dsp.framing import Frames, blur
from sepkit.dsp.ragged import Ragged
from sepkit.dsp.stretches import as_complex, as_real, doubled
from sepkit.dsp.tensors import indices, tiny
from sepkit.pulses.remove.train import FRAME_S, Basis, Train, Weights

STEPS = 6
"""Of conjugate gradients."""
FAINTEST = 0.02
"""An echo ends where the pulses agree this much less than at their best."""
SLOWEST_DECAY_S, LEEWAY = 2.0, 2.0
"""An echo falls by 60 dB within this time, give or take this factor on its power."""


def _fading(powers: Tensor, strong: Tensor) -> Tensor:
    """Factors of at most 1 under which (n_recordings, n_frames, n_bins) powers die away after their `strong` frames.

    In a regular train, an echo fits about as well a period later, and only this tells the two apart.
    """
    lags = indices(powers.shape[1], strong)
    level = powers.log() + lags.to(powers)[:, None] * (math.log(1e6) * FRAME_S / 2 / SLOWEST_DECAY_S)
    lowest = level.masked_fill((lags < strong[:, None])[..., None], torch.inf).cummin(1).values
    return (lowest - level).exp_().mul_(LEEWAY).clamp_(max=1)


def variances(
    basis: Basis, evidence: Tensor, certainty: Tensor, strong: Tensor, *, first: bool
) -> tuple[Tensor, Tensor, list[int]]:
    """The variance of each cell; which columns are worth fitting; and the frames that each recording's echo fills.

    Args:
        basis: The columns.
        evidence, certainty: (n_columns, n_frames, n_bins). A cell's estimate is their ratio.
        strong: (n_recordings,) frames in which the pulses themselves sound.
        first: Whether nothing has been fitted yet.
    """
    agreement, columns = basis.agreement(evidence, certainty), Ragged(basis.owner, len(strong))
    near = blur(blur(certainty), 1, -2)
    near = blur(blur(near, 3), 3, -2).maximum(near)
    agreement *= _fading(columns.sum((agreement / near).movedim(0, -1)).movedim(-1, 0), strong)[basis.owner]
    variance = (agreement - 1) / near * (agreement > basis.chance)
    worth = agreement.sub_(1.25 * basis.chance).clamp_(min=0)
    # An echo only fades, so what agrees after a gap does so by chance.
    profile = columns.sum(worth.log1p().sum(2).T).T
    smooth = blur(profile, 1)
    lasting = (indices(profile.shape[1], strong) < strong[:, None]) | (smooth > FAINTEST * smooth.amax(1, keepdim=True))
    sounding = lasting.to(worth).cummin(1).values
    used, so_far = (worth.sum(2) * sounding[basis.owner]).sum(1) > 1, (profile * sounding).cumsum(1)
    if first:  # or bursts' departures would cancel a wrong response that all share
        used &= basis.common | (columns.sum(used & basis.common) == 0)[basis.owner]
    return variance.mul_(sounding[basis.owner, :, None]), used, (so_far < 0.97 * so_far[:, -1:]).sum(1).tolist()


def solved(
    train: Train, weights: Weights, columns: Ragged, audio: Tensor, cells: Tensor, variance: Tensor, certainty: Tensor
) -> tuple[Tensor, Tensor]:
    """The responses after a few steps of conjugate gradients from the present cells, and what they leave."""
    frames, scale, step = (
        Frames(weights.grid.frames.size, 2),
        doubled(variance.sqrt()),
        doubled(1 / (1 + variance * certainty)),
    )
    values = as_real(cells) * (scale > 0) / scale.clamp(min=tiny(scale))
    edges = torch.ones_like(variance[0])
    edges[:, :: edges.shape[1] - 1] = 0.5
    edges = doubled(edges).flatten()

    def back(signal: Tensor) -> Tensor:
        return as_real(frames.stft(train.adjoint(signal))).mul_(scale)

    def responses(values: Tensor) -> Tensor:
        return frames.istft(as_complex(values * scale), train.span)

    def dot(left: Tensor, right: Tensor) -> Tensor:
        return columns.sum((left * right).flatten(1) @ edges) + tiny(scale)

    residual, owner = audio - train.render(responses(values)), columns.owner[:, None, None]
    pull = back(weights(residual)).sub_(values)
    direction, before = torch.zeros_like(values), scale.new_ones(columns.count)
    for count in range(STEPS):
        guess = pull * step
        size = dot(guess, pull)
        direction, before = guess.addcmul_(direction, (size / before)[owner]), size
        weighted = weights(sound := train.render(responses(direction)))
        length = size / (train.stretches.sum(sound * weighted) + dot(direction, direction))
        values.addcmul_(direction, length[owner])
        residual.addcmul_(sound, train.stretches.held(length), value=-1)
        if count < STEPS - 1:
            pull.addcmul_(back(weighted).add_(direction), length[owner], value=-1)
    return responses(values), residual
