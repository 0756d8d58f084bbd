"""The part of each pulse's sound that its neighbours share, echoes included.

Pulse i sounds as gain_i · (excitation ∗ h_i) from its onset, with h_i = Σ_m basis[i, m] · z_m. The basis holds cosines
over each burst, so a still room needs only its first column, and a moving source more the faster it moves. Each z_m is
Gaussian in time and frequency, as is the background, and both variances are learned (empirical Bayes). A cell of z_m
gets a variance only if the pulses agree there by more than chance, so no pulse is predicted from itself.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from sepkit.dsp.framing import Frames, blur, fast_size
from sepkit.dsp.lockstep import batched
from sepkit.dsp.ragged import Ragged, each
from sepkit.dsp.stretches import Grid, Stretches, bounded, joined
from sepkit.dsp.tensors import indices, power, tiny
from sepkit.pulses.detect.neighbours import with_neighbours_kinds
from sepkit.pulses.fits import Fits
from sepkit.pulses.remove.retuning import Retuning, either
from sepkit.pulses.remove.solving import solved, variances
from sepkit.pulses.remove.train import FRAME_S, Basis, Train, Weights

ROUNDS = 7
"""Of learning the variances."""
FIRST_ECHO_S, LONGEST_ECHO_S = 0.35, 2.0
MOST_OVERLAP = 40
"""Pulses that may sound in one's echo."""
SETTLED = 0.02
"""The share of pulses that may change kind in a round, without more rounds being added."""
DIRECT = 0.6
"""Of a response's largest peak, which its direct sound reaches."""


class Room(NamedTuple):
    """What is given for one stretch's fit.

    Attributes:
        burst: Each pulse's number.
        gap: The usual samples between pulses.
        dry: (n_kinds, 1, n) excitations, which then share one room. Without them each kind has its own response.
        before, lasts: Samples ahead of the onset at which a response starts, and after it that the sound is strong.
        lead: If given, the samples from an excitation's start to its onset, which shows better than the pulses' times.
        astray: Whether some times may be several milliseconds off.
    """

    burst: Tensor
    gap: float
    dry: Tensor | None
    before: int
    lasts: int
    lead: int | None
    astray: bool


class Shared(NamedTuple):
    """The sound of the pulses before some time; what all of them leave; and the expected error's energy per frame."""

    pulses: Fits
    sound: Tensor
    rest: Tensor
    error: Tensor
    hop: int


class _Fit(NamedTuple):
    """Where a round leaves a stretch.

    Attributes:
        responses: Those of the columns that are `used`, each `span` long, end to end.
        doubt: The variance of their sound in each cell of the spectrogram.
        echo: Samples that a response seems to need.
        settled: Whether the pulses have kept their kinds.
    """

    pulses: Fits
    residual: Tensor
    doubt: Tensor
    used: Tensor
    responses: Tensor
    span: int
    echo: int
    settled: bool


def shared_sounds(audio: Tensor, rate: int, pulses: Fits, room: Room, until: float, *, relabel: bool) -> Shared | None:
    """Fit the responses in 1-D audio of about unit level, for gains near 1; None if the pulses share nothing.

    `relabel` is whether to choose each pulse's kind again, which takes `room.dry`.
    """
    taken = 2 + (1 if room.dry is None else room.dry.shape[-1])
    longest = room.before + room.lasts + round(min(LONGEST_ECHO_S * rate, MOST_OVERLAP * room.gap))
    span, left, fit = room.before + room.lasts + round(FIRST_ECHO_S * rate), ROUNDS, None
    for count in range(2 * ROUNDS):
        span, left = fast_size(min(span, longest) + taken) - taken, min(left - 1, 2 * ROUNDS - 1 - count)
        # The first responses fall short, which would favour whichever kind is the loudest.
        deciding = relabel and room.dry is not None and count > 0
        if not (better := _round(audio, room, span, pulses, fit, left > 0, rate=rate, relabel=deciding)):
            break
        fit, pulses, span = better, better.pulses, room.before + better.echo
        if not (left := left if fit.settled else max(left, ROUNDS // 2)):
            break
    return _finished(audio, room, fit.span, pulses, fit, until, rate=rate) if fit else None


def _alike(audio: Tensor, room: Room, span: int, _: Fits, fit: _Fit | None, *__: object) -> tuple[object, ...]:
    return audio.device, audio.dtype, span, None if room.dry is None else room.dry.shape, fit is None


def _cost(audio: Tensor, _: Room, span: int, pulses: Fits, *__: object) -> int:
    return max(4 * len(audio), span * len(pulses))


def _train(stretches: Stretches, rooms: list[Room], span: int, pulses: Fits) -> tuple[Train, Basis]:
    dry, like = [x.dry for x in rooms if x.dry is not None], stretches.like
    basis = Basis.of(pulses.owner, pulses.kind * (not dry), joined([x.burst for x in rooms]), like)
    excitations = torch.stack(dry)[:, :, 0] if dry else like.new_ones(len(rooms), 1, 1)
    return Train(pulses, excitations, basis.shares, stretches.whole([x.before for x in rooms]), span, stretches), basis


def _responses(fits: list[_Fit], train: Train, basis: Basis) -> tuple[Tensor, Tensor]:
    """The columns in use, and their responses at the train's span."""
    used, flat = joined([x.used for x in fits]).nonzero()[:, 0], joined([x.responses for x in fits])
    spans, lag = train.stretches.whole([x.span for x in fits])[basis.owner[used], None], indices(train.span, flat)
    return used, flat[(spans.cumsum(0) - spans + lag).clamp_(max=len(flat) - 1)].masked_fill_(lag >= spans, 0)


@batched(_alike)
@bounded(_cost)
def _round(
    audios: list[Tensor],
    rooms: list[Room],
    spans: list[int],
    lists: list[Fits],
    fits: list[_Fit],
    retune: list[bool],
    *,
    rate: int,
    relabel: bool,
) -> list[_Fit | None]:
    """Learn the variances, solve for the responses and, if asked, retune the pulses."""
    (stretches, audio), pulses, first = Stretches.of(audios), Fits.packed(lists), fits[0] is None
    grid, (train, basis) = Grid(Frames.lasting(FRAME_S, rate), stretches), _train(stretches, rooms, spans[0], pulses)
    frames, residual = Frames(grid.frames.size, 2), audio if first else joined([x.residual for x in fits])
    floor = 1e-8 * stretches.mean(audio.square()) + tiny(audio)
    weights = Weights.of(residual, grid, 0.0 if first else joined([x.doubt for x in fits]), floor)
    colours, precision = blur(power(torch.fft.rfft(train.excitations, frames.size))), weights.under(train)
    drive = (pulses.gain.square()[:, None] * train.of_each(colours, pulses.kind))[:, None]
    certainty = (basis.shares.transposed.pow(2) @ (precision * drive)).add_(1e-9)
    evidence = frames.stft(train.adjoint(weights(residual)))
    cells = torch.zeros_like(evidence)
    if not first:
        chosen, found = _responses(fits, train, basis)
        evidence.addcmul_(cells.index_copy_(0, chosen, frames.stft(found)), certainty)
    strong = stretches.whole([-(-(x.before + x.lasts) // frames.hop) + 2 for x in rooms])
    variance, used, lengths = variances(basis, evidence, certainty, strong, first=first)
    if not len(chosen := used.nonzero()[:, 0]):
        return [None] * len(audios)
    # Counting the fit's own uncertainty as background keeps it from chasing the background into a hole.
    doubt = weights.spread(train, (basis.shares.pow(2) @ (variance / (1 + variance * certainty))).mul_(drive))
    train, columns = replace(train, basis=basis.shares.only(chosen)), Ragged(basis.owner, len(audios))
    found, residual = solved(train, weights, columns[chosen], audio, *(x[chosen] for x in (cells, variance, certainty)))
    settled = [True] * len(audios)
    if any(retune):
        retuning = Retuning(train, frames, precision, train.each(found), train.heard(weights(residual)))
        pulses, settled = _retuned(retuning, retune, [x.astray for x in rooms], relabel=relabel)
        residual = audio - replace(train, pulses=pulses).render(found)
    responses = found.flatten().split([count * train.span for count in columns[chosen].counts])
    states = zip(pulses.apart(), stretches.apart(residual), doubt.split(grid.counts), columns.apart(used), strict=True)
    return [
        _Fit(*state, own, train.span, round(1.4 * frames.hop * (length + 2)), calm) if len(own) else None
        for state, own, length, calm in zip(states, responses, lengths, settled, strict=True)
    ]


def _retuned(retuning: Retuning, asked: list[bool], astray: list[bool], *, relabel: bool) -> tuple[Fits, list[bool]]:
    """The pulses, and whether each recording's have kept their kinds."""
    train, settled = retuning.train, [True] * len(asked)
    pulses = retuning.pulses(train.stretches.whole(astray) if any(astray) else None, relabel=relabel)
    if relabel:
        calm = pulses.rows.mean((pulses.kind != train.pulses.kind).float()) <= SETTLED
        # While the kinds are still guesses, the commoner would swallow the other.
        pulses = either(calm, with_neighbours_kinds(pulses, train.excitations.shape[1]), pulses)
        settled = [x or not own for x, own in zip(calm.tolist(), asked, strict=True)]
    return (pulses if all(asked) else either(train.stretches.whole(asked), pulses, train.pulses)), settled


@batched(_alike)
@bounded(_cost)
def _finished(
    audios: list[Tensor],
    rooms: list[Room],
    spans: list[int],
    lists: list[Fits],
    fits: list[_Fit],
    until: list[float],
    *,
    rate: int,
) -> list[Shared]:
    (stretches, residual), pulses = Stretches.of([x.residual for x in fits]), Fits.packed(lists)
    grid, (train, basis) = Grid(Frames.lasting(FRAME_S, rate), stretches), _train(stretches, rooms, spans[0], pulses)
    used, found = _responses(fits, train, basis)
    own = pulses.time < each(until, pulses.time)[pulses.owner]
    sound = replace(train, pulses=replace(pulses, gain=pulses.gain * own), basis=basis.shares.only(used)).render(found)
    error = joined([x.doubt for x in fits]).minimum(grid.blur(blur(power(grid.stft(residual)), 2), 4)).mean(1)
    size = found[Ragged(basis.owner[used], len(audios)).bounds[:-1]].abs()
    arrivals = (size > DIRECT * size.amax(1, keepdim=True)).int().argmax(1) - train.before
    moves = (arrivals + each([math.nan if x.lead is None else x.lead for x in rooms], pulses.time)).nan_to_num(0)
    lists = replace(pulses, time=pulses.time + moves[pulses.owner]).apart()
    errors, hops = (error * grid.frames.hop).split(grid.counts), [grid.frames.hop] * len(audios)
    return list(map(Shared, lists, stretches.apart(sound), [x.residual for x in fits], errors, hops, strict=True))
