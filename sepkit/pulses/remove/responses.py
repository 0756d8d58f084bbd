"""The part of each pulse's sound that its neighbours share, echoes included.

Pulse i sounds as gain_i · (excitation ∗ h_i) from its onset, with h_i = Σ_m basis[i, m] · z_m. The basis holds cosines
over each burst, so a still room needs only its first column, and a moving source more the faster it moves. Each z_m is
Gaussian in time and frequency, as is the background, and both variances are learned (empirical Bayes). A cell of z_m
gets a variance only if the pulses agree there by more than chance, so no pulse is predicted from itself.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import Frames, blur, fast_size
from sepkit.dsp.tensors import gaussian, generator, indices, power, ramp, tiny
from sepkit.pulses.detect.neighbours import with_neighbours_kinds
from sepkit.pulses.fits import Fits
from sepkit.pulses.remove.train import Train, Weights, cosines

FRAME_S = 0.032
ROUNDS, STEPS = 7, 6
"""Of learning the variances, and of conjugate gradients in each."""
CHANCE, FEW = 1.4, 3.5
"""Agreement among n pulses counts from CHANCE + FEW / n times what the background would give. It is at most n."""
FIRST_ECHO_S, LONGEST_ECHO_S = 0.35, 2.0
FAINTEST = 0.02
"""An echo ends where the pulses agree this much less than at their best."""
MOST_OVERLAP = 40
"""Pulses that may sound in one's echo."""
GAIN_STEP = 0.3
"""About how far a gain may move in one round, which holds those of pulses that the responses hardly explain."""
SETTLED = 0.02
"""The share of pulses that may change kind in a round, without more rounds being added."""
SLIGHT = 0.08
"""Of `left_over`. A still room leaves less, and then nothing is new each time, so a filter could only do harm."""
OVER_CHANCE, FAR_ABOVE = 3.0, 1e4
"""A still echo agrees by more than this many times what scrambled signs give; and a moving one keeps a pulse's weighted
energy well under this."""
DIRECT = 0.6
"""Of a response's largest peak, which its direct sound reaches."""
LOST = 0.35
"""Of the usual gain, below which a pulse is looked for nearby."""
KIND_OPTIMISM = 4.0
"""Nats that the weights overstate a kind's lead by, per nat: they were learned with the present kind taken out."""


@dataclass(frozen=True)
class Shared:
    """(n_pulses, size) sounds and their starts; the pulses refitted; and the expected error's energy in each frame.

    `arrival` is the samples from a pulse's time to its response's first strong peak.
    """

    sounds: Tensor
    starts: Tensor
    pulses: Fits
    error: Tensor
    hop: int
    arrival: Tensor


def _agreement(evidence: Tensor, certainty: Tensor, alike: Tensor) -> Tensor:
    """The power of each cell's estimate over that of its error, averaged with its neighbours'."""
    return blur(blur(torch.tensordot(alike, power(evidence * certainty.rsqrt()).add_(1e-6), 1), 4), 4, -2)


def _chance(basis: Tensor) -> Tensor:
    return (CHANCE + FEW * basis.pow(4).sum(0))[:, None, None]


def _solve(
    train: Train, weights: Weights, grid: Frames, audio: Tensor, cells: Tensor, variance: Tensor, certainty: Tensor
) -> Tensor:
    """The responses' likeliest cells, by a few steps of conjugate gradients from the present ones."""
    scale, step = variance.sqrt(), 1 / (1 + variance * certainty)
    values = cells * (variance > 0) / scale.clamp(min=tiny(scale))
    edges = torch.ones_like(scale[0, 0]).index_fill_(0, indices(2, scale) * (scale.shape[-1] - 1), 0.5)

    def back(signal: Tensor) -> Tensor:
        return grid.stft(train.adjoint(weights(signal))).mul_(scale)

    def forth(values: Tensor) -> Tensor:
        return train.render(grid.istft(values * scale, train.span))

    def dot(left: Tensor, right: Tensor) -> Tensor:
        return (torch.view_as_real(left) * torch.view_as_real(right)).sum((0, 1, 3)) @ edges + tiny(scale)

    pull = back(audio - forth(values)) - values
    direction, before = torch.zeros_like(values), torch.ones_like(edges[0])
    for _ in range(STEPS):
        guess = pull * step
        size = dot(guess, pull)
        direction, before = guess.add_(direction * (size / before)), size
        image = back(forth(direction)).add_(direction)
        length = size / dot(direction, image)
        values, pull = values.add_(direction * length), pull.sub_(image * length)
    return values.mul_(scale)


def _retuned(
    train: Train, weights: Weights, grid: Frames, residual: Tensor, responses: Tensor, *, relabel: bool, astray: bool
) -> Fits:
    """A step in each pulse's gain and time, and the choice of its kind, with the other pulses' echoes taken out."""
    pulses, own, heard = train.pulses, train.each(responses), train.heard(weights(residual)) * (2 / train.size)

    def sound_as(kind: Tensor) -> tuple[Tensor, Tensor]:
        spectra = own * train.drive(kind)
        return heard * spectra.conj(), grid.stft(torch.fft.irfft(spectra, train.size)[:, : train.span])

    match, cells = sound_as(pulses.kind)
    precision = weights.under(train, cells.shape[1])
    energy = (power(cells) * precision).sum(1)
    norm, steep = (
        energy.sum(1) + tiny(energy),
        energy @ (ramp(cells.shape[-1], energy) * (2 * torch.pi / grid.size)).square(),
    )
    change = match.real.sum(1) / (norm + (GAIN_STEP * pulses.gain) ** -2)
    move = (
        -(match.imag @ ramp(own.shape[1], energy))
        * (2 * torch.pi / train.size)
        * pulses.gain
        / (steep * pulses.gain.square() + 1)
    )
    # The linear model holds for a fraction of the sound's period, and pulses that overlap must not all step in full.
    limit = 0.7 * (norm / (steep + tiny(steep))).sqrt()
    moved = replace(
        pulses,
        gain=(pulses.gain + 0.8 * change).maximum(0.3 * pulses.gain),
        time=pulses.time + 0.8 * move.clamp(-limit, limit),
    )
    lost = torch.zeros_like(norm, dtype=torch.bool)
    if astray:  # a pulse whose gain has collapsed may have been timed at a reflection
        reach, usual = min(grid.size * 3 // 4, train.size // 2), pulses.gain.median()
        matches = torch.fft.irfft(match, train.size).roll(reach, 1)[:, : 2 * reach] * (train.size / 2)
        gain, lag = (matches / norm[:, None]).max(1)
        lost = (moved.gain < LOST * usual) & (gain > LOST * usual) & (gain * norm.sqrt() > 5)
        time = (pulses.time + lag - reach).where(lost, moved.time)
        moved = replace(moved, time=time, gain=usual.where(lost, moved.gain))
    if not relabel:
        return moved
    scores, gains = [], []
    for kind in indices(len(train.excitations), own):
        match, theirs = sound_as(kind.expand(len(own)))
        pull = match.real.sum(1) + pulses.gain * ((theirs.conj() * cells).real * precision).sum((1, 2))
        size = (power(theirs) * precision).sum((1, 2)) + tiny(energy)
        gains.append((pull / size).maximum(0.05 * pulses.gain))
        scores.append(gains[-1] * (pull - gains[-1] * size / 2))
    top, best = torch.stack(scores, 1).topk(2)
    best = best.where(~lost[:, None], pulses.kind[:, None])
    gain, rival_gain = torch.stack(gains, 1).gather(1, best).where(best != pulses.kind[:, None], moved.gain[:, None]).T
    margin = (top[:, 0] - top[:, 1]) / KIND_OPTIMISM
    moved = replace(moved, kind=best[:, 0], gain=gain, margin=margin, rival_time=moved.time)
    return replace(moved, rival=best[:, 1], rival_gain=rival_gain)


def shared_sounds(
    audio: Tensor,
    rate: int,
    pulses: Fits,
    burst: Tensor,
    dry: Tensor | None,
    before: int,
    lasts: int,
    *,
    relabel: bool,
    astray: bool,
) -> Shared | None:
    """Fit the responses in 1-D audio of about unit level; None if the pulses share nothing.

    Args:
        audio: The recording, or a stretch of it.
        rate: Its sample rate.
        pulses: With gains near 1.
        burst: Each one's number.
        dry: (n_kinds, n) excitations, which then share one room. Without them each kind has its own response.
        before, lasts: Samples ahead of the onset at which a response starts, and after it that the sound is strong.
        relabel: Whether to choose each pulse's kind again, which takes `dry`.
        astray: Whether some times may be several milliseconds off.
    """
    frames, relabel, left = Frames.lasting(FRAME_S, rate), relabel and dry is not None, ROUNDS
    grid, (basis, alike) = Frames(frames.size, 2), cosines(pulses.kind * (dry is None), burst, audio)
    excitations = audio.new_ones(int(pulses.kind.max()) + 1, 1) if dry is None else dry
    n_shared = len(pulses.kind.unique()) if dry is None else 1
    colours, chance = blur(power(torch.fft.rfft(excitations, grid.size))), _chance(basis)
    longest = before + lasts + round(min(LONGEST_ECHO_S * rate, MOST_OVERLAP * float(pulses.time.diff().median())))
    span, floor = min(longest, before + lasts + round(FIRST_ECHO_S * rate)), 1e-8 * audio.square().mean() + tiny(audio)
    residual, responses, doubt, part = audio, audio.new_zeros(basis.shape[1], 1), audio.new_zeros(1, 1), None
    for count in range(2 * ROUNDS):
        span = fast_size(span + excitations.shape[1] + 2) - excitations.shape[1] - 2
        train, weights = (
            Train(pulses, excitations, basis, before, span, len(audio)),
            Weights.of(residual, frames, doubt, floor),
        )
        cells = grid.stft(functional.pad(responses, (0, span - responses.shape[1])))
        drive = (pulses.gain.square()[:, None] * colours[pulses.kind])[:, None]
        certainty = torch.tensordot(basis.T.square(), weights.under(train, cells.shape[1]).mul_(drive), 1).add_(1e-9)
        evidence = cells * certainty + grid.stft(train.adjoint(weights(residual)))
        agreement = _agreement(evidence, certainty, alike)
        variance = (
            (agreement - 1)
            / blur(blur(certainty, 4), 4, -2).maximum(blur(blur(certainty), 1, -2))
            * (agreement > chance)
        )
        worth = (agreement - 1.25 * chance).clamp(min=0)
        # An echo only fades, so what agrees after a gap does so by chance.
        profile = blur(worth.log1p().sum((0, 2)), 1)
        strong = indices(len(profile), profile) * grid.hop < before + lasts + grid.size
        sounding = (strong | (profile > FAINTEST * profile.max())).to(worth).cummin(0).values[:, None]
        variance, worth = variance * sounding, worth * sounding
        if not (used := worth.sum((1, 2)) > 1).any():
            break
        if not count and used[:n_shared].any():  # or bursts' departures would cancel a wrong response that all share
            used[n_shared:] = False
        part = replace(train, basis=basis[:, used])
        found = grid.istft(_solve(part, weights, grid, audio, cells[used], variance[used], certainty[used]), span)
        responses = audio.new_zeros(len(used), span).index_put_((used,), found)
        # Counting the fit's own uncertainty as background keeps it from chasing the background into a hole.
        doubt = weights.spread(
            train, torch.tensordot(basis.square(), variance / (1 + variance * certainty), 1).mul_(drive)
        )
        if left := min(left - 1, 2 * ROUNDS - 1 - count):
            # The first responses fall short, which would favour whichever kind is the loudest.
            deciding = relabel and count > 0
            pulses = _retuned(part, weights, grid, audio - part.render(found), found, relabel=deciding, astray=astray)
            if relabel and (pulses.kind != part.pulses.kind).float().mean() > SETTLED:
                left = max(left, ROUNDS // 2)
            elif deciding:  # while the kinds are still guesses, the commoner would swallow the other
                pulses = with_neighbours_kinds(pulses, len(excitations))
            part = replace(part, pulses=pulses)
        residual, so_far = audio - part.render(found), worth.log1p().sum((0, 2)).cumsum(0)
        span = min(longest, before + round(1.4 * grid.hop * (int((so_far < 0.97 * so_far[-1]).sum()) + 2)))
        if not left:
            break
    if part is None:
        return None
    error = doubt.minimum(blur(blur(power(frames.stft(residual)), 2), 4, -2)).mean(1) * frames.hop
    arrival = (found[0].abs() > DIRECT * found[0].abs().max()).int().argmax() - before
    return Shared(part.sounds(found), part.starts, pulses, error, frames.hop, arrival)


def left_over(residual: Tensor, sound: Tensor, rate: int, pulses: Fits) -> float:
    """What the pulses still show in a 1-D residual, over what their `sound` showed, in that sound's own band."""
    frames, short = Frames.lasting(FRAME_S, rate), Frames.lasting(FRAME_S / 4, rate)
    grid, (basis, alike) = Frames(frames.size, 2), cosines(pulses.kind, 0 * pulses.kind, residual)
    train = Train(pulses, residual.new_ones(int(pulses.kind.max()) + 1, 1), basis, 0, 4 * frames.size, len(residual))
    weights = Weights.of(residual, frames, 0.0, 1e-6 * sound.square().mean() + tiny(sound))
    weighted, own = weights(residual), power(frames.stft(sound))
    band, count = (
        (30 * blur(own.sum(0)) / own.sum(0).max()).clamp(max=1),
        grid.stft(residual.new_zeros(train.span)).shape[0],
    )
    certainty = torch.tensordot(basis.T.square() * pulses.gain.square(), weights.under(train, count), 1) + 1e-9

    def agreeing(signs: Tensor | float) -> Tensor:
        pull = grid.stft(replace(train, pulses=replace(pulses, gain=signs * pulses.gain)).adjoint(weighted))
        agreement = _agreement(pull, certainty, alike)
        return ((agreement - 1) * (agreement > 1.5 * _chance(basis)) * band).sum()

    found, whole = agreeing(1.0), (own * weights.precision * band).sum()
    shared = 2 * found / whole
    # Held notes agree by more than noise does, whatever the pulses' signs. So does a moving source's echo, but that
    # leaves much, and keeps the templates from standing far above what is left.
    if shared < SLIGHT or whole > FAR_ABOVE * len(pulses):
        by_chance = torch.stack([agreeing(x) for x in gaussian((2, len(pulses)), generator(0), residual).sign()]).mean()
        shared = shared * (found > OVER_CHANCE * by_chance)
    # What is new each time shows as a rise from just before each pulse to just after it.
    levels = (
        power(short.stft(torch.stack([residual, sound])))
        @ functional.adaptive_avg_pool1d(band[None], short.size // 2 + 1)[0]
    )
    place = (pulses.time / short.hop).round().long()[:, None] + indices(4, band) + 1
    (after, heard), (before, _) = (levels[:, (place - back).clamp(0, levels.shape[1] - 1)].sum(-1) for back in (0, 6))
    return float((shared + ((after - 2 * before) / (heard + tiny(heard))).quantile(0.4).clamp(min=0)).nan_to_num(0))
