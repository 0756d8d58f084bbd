"""Adapt templates to a recording: to its room, its channels and the kinds of pulse that it holds."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from sepkit.dsp.framing import Frames, blur, delay
from sepkit.dsp.lockstep import batched
from sepkit.dsp.ragged import Ragged, each, unstacked
from sepkit.dsp.tensors import indices, power, ramp, tiny, unit
from sepkit.pulses.background import ORDER
from sepkit.pulses.detect.matched import Detector, Matching, fit_key
from sepkit.pulses.detect.scan import summit
from sepkit.pulses.fits import Fits
from sepkit.pulses.templates import Templates

SIGNIFICANT = 5.0
"""A change is kept where its power is at least this many times that of its error."""
N_DRAWS = 8
MOST_DELAY_S = 0.002


def _key(templates: Templates, audio: Tensor, missing: Tensor | None, *_: object) -> Hashable:
    return fit_key(Detector(templates), audio, missing)


def weighted_misfits(matching: Matching, pulses: Fits) -> tuple[Tensor, Tensor]:
    """The terms of the templates' weighted least squares, (n, n_channels, n_bins) each.

    Returns:
        Each pulse's residual spectrum, aligned so that its template starts at `fitter.shift` and multiplied
        by gain and background precision; and gain² times that precision.
    """
    fitter, residual = matching.fitter, matching.bank.residual(matching.audio, pulses)
    pull = fitter.spectra.new_zeros(len(pulses), *fitter.spectra.shape[2:])
    weight = torch.zeros_like(pull.real)
    for rows, segments in fitter.batches(residual, matching.missing, pulses, False):
        _, response, spectrum = fitter.model(segments.audio, segments.gaps)
        white = fitter.wave(spectrum * response)
        white[..., :ORDER] = 0
        back = delay((segments.origin - pulses.time[rows, None]).to(white) + fitter.shift[segments.owner], fitter.size)
        gain = pulses.gain[rows, None, None]
        pull[rows] = gain * (torch.fft.rfft(white) * response.conj())[:, 0] * back
        weight[rows] = gain.square() * power(response[:, 0])
    return pull, weight


def significant_part(estimate: Tensor, errors: Tensor, frames: Frames, floor: float = 0.0) -> Tensor:
    """Keep an estimate where, in time and frequency, it stands out from (n_draws, ...) draws of its error."""
    spectra = frames.stft(estimate)
    noise = blur(blur(power(frames.stft(errors)).mean(0), 2), 3, -2).clamp(min=max(floor, tiny(estimate)))
    keep = (1 - (SIGNIFICANT * noise / blur(blur(power(spectra)), 2, -2)).square()).clamp(min=0)
    return frames.istft(spectra * keep, estimate.shape[-1])


def random_signs(count: int, like: Tensor) -> Tensor:
    """(N_DRAWS, count) signs. Summing deviations with them shows what chance alone would give."""
    signs = 2 * np.random.default_rng(0).random((count, N_DRAWS)).round().T - 1  # the first are the same for any count
    return torch.tensor(signs, dtype=like.dtype, device=like.device)


def _from(signals: Tensor, starts: Tensor, length: int) -> Tensor:
    """So many samples of each of (n, n_channels, size) signals, which wrap around."""
    return signals.take_along_dim((starts[:, None, None] + indices(length, starts)) % signals.shape[-1], -1)


def adapted(templates: Templates, audio: Tensor, missing: Tensor | None, pulses: Fits, length: int) -> Templates:
    """One step of weighted least squares on the templates, which may grow to `length` samples."""
    frames = Frames.lasting(max(0.004, length / templates.rate / 12), templates.rate)
    return _stepped(templates.sized(max(length, templates.length)), audio, missing, pulses, frames=frames).trimmed()


@batched(_key)
def _stepped(
    templates: list[Templates], audio: list[Tensor], missing: list[Tensor | None], found: list[Fits], *, frames: Frames
) -> list[Templates]:
    matching, pulses = Matching.of(list(map(Detector, templates)), audio, missing), Fits.packed(found)
    fitter, waves, lengths = matching.fitter, matching.bank.waves.clone(), [x.length for x in templates]
    group, order = (pulses.owner * matching.n_kinds + pulses.kind).sort(stable=True)
    rows = Ragged(group, len(templates) * matching.n_kinds)
    if not len(groups := (rows.sizes >= 3).nonzero()[:, 0]):
        return templates
    owner, kind, members = groups // matching.n_kinds, groups % matching.n_kinds, rows.padded(order, -1)[groups]
    total, errors, scale = _pooled(*weighted_misfits(matching, pulses), members)
    change = significant_part(fitter.wave(total * scale), fitter.wave(errors * scale), frames, floor=0.5)
    change *= change.square().sum(-1, keepdim=True) > 40 + 2 * rows.sizes[groups, None, None]
    # Where the background is always loud, the change is held to the size of the template itself.
    expected = blur(power(fitter.spectra[owner, kind]).sum(1, keepdim=True), 8)
    expected = expected + 1e-3 * expected.amax(-1, keepdim=True)
    change = fitter.wave(torch.fft.rfft(change) * (scale * expected / (expected + 10 * scale.square())))
    place, length = ramp(waves.shape[-1], waves) + 0.5, each(lengths, waves)[:, None]
    taper = (place.minimum(length - place) * (2 / templates[0].lead)).clamp(0, 1).mul(torch.pi / 2).sin().square()
    # Where templates overlap, several of them see the same misfit and would each correct it in full.
    step = (pulses.rows.median(pulses.rows.steps(pulses.time, torch.nan))[:, None] / length).clamp(max=1).to(waves)
    waves[owner, kind] += (step * taper)[owner, None] * _from(change, fitter.shift[owner], len(place))
    return [replace(x, waves=own) for x, own in zip(templates, unstacked(waves, lengths), strict=True)]


def _pooled(pulls: Tensor, weights: Tensor, members: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each (n_groups, width) row of pulses, padded with -1: their total pull, draws of its error, and its scale."""
    real, width = (members >= 0)[..., None, None], members.shape[1]
    count, weight = real.sum(1, keepdim=True), weights[members]
    # No few pulses in a quiet moment may decide alone, or their scatter would not show the error.
    below = indices(width, members)[:, None, None] - count < width * 3 // 4 - count * 3 // 4
    padded = weight.where(
        real, torch.where(below, -torch.inf, torch.inf).to(weight)
    )  # so that all upper quartiles have one rank
    share = (padded.kthvalue(width * 3 // 4 + 1, 1, keepdim=True).values / weight).clamp(max=1) * real
    pull, weight = pulls[members] * share, weight * share
    total, scale = pull.sum(1), weight.sum(1).rsqrt()
    scatter = (pull - weight * (total * scale.square())[:, None]) * (count.to(weight) / (count - 1)).sqrt()
    return total, torch.tensordot(random_signs(width, scatter), scatter, ([1], [1])), scale


def spread(templates: Templates, audio: Tensor, pulses: Fits, channel: int) -> Templates:
    """Give one-channel templates, fitted on `channel`, each other channel's best gain and delay."""
    waves = templates.waves * (indices(len(audio), audio) == channel)[:, None]
    return _spread(replace(templates, waves=waves), audio, None, pulses)


@batched(_key)
def _spread(
    templates: list[Templates], audio: list[Tensor], missing: list[Tensor | None], found: list[Fits]
) -> list[Templates]:
    matching, pulses = Matching.of(list(map(Detector, templates)), audio, missing), Fits.packed(found)
    fitter, most = matching.fitter, min(templates[0].lead, round(MOST_DELAY_S * templates[0].rate))
    (pull, weight), shapes = weighted_misfits(matching, pulses), fitter.spectra.sum(2, keepdim=True)
    own = shapes[pulses.owner, pulses.kind]
    match = pulses.rows.sum(
        _from(fitter.wave(pull * own.conj()), fitter.shift[pulses.owner] - most, 2 * most + 1).permute(1, 2, 0)
    )
    match, norm = match.permute(2, 0, 1), pulses.rows.sum((weight * power(own)).sum(2).T).T * (2 / fitter.size)
    place = match[..., 1:-1].abs().argmax(-1, keepdim=True)
    sign = match.gather(-1, place + 1).sign()
    fraction, top = summit(*(sign * match.gather(-1, place + indices(3, place))).unbind(-1))
    waves = matching.bank.waves
    gain = sign[..., 0] * (top / norm).where(top.square() > 25 * norm, 0) * ~waves.any(-1).any(1)
    others = fitter.wave(shapes * (gain[..., None] * delay(place[..., 0] + fraction + 1 - most, fitter.size))[:, None])
    moved = unstacked(waves + others[..., : waves.shape[-1]], [x.length for x in templates])
    return [replace(x, waves=own) for x, own in zip(templates, moved, strict=True)]


def split(
    templates: Templates, audio: Tensor, missing: Tensor | None, pulses: Fits, kind: int
) -> tuple[Templates, Fits]:
    """Copy a kind, and hand the copy those of its pulses whose misfits lean one way."""
    kinds, waves = _divided(templates, audio, missing, pulses, kind), templates.waves
    more = Templates(
        torch.cat([waves, waves[kind : kind + 1]]), (*templates.names, templates.names[kind]), templates.rate
    )
    return more, replace(pulses, kind=kinds)


@batched(_key)
def _divided(
    templates: list[Templates], audio: list[Tensor], missing: list[Tensor | None], found: list[Fits], kinds: list[int]
) -> list[Tensor]:
    matching, pulses = Matching.of(list(map(Detector, templates)), audio, missing), Fits.packed(found)
    chosen = (pulses.kind == each(kinds, pulses.kind)[pulses.owner]).nonzero()[:, 0]
    fitter, rows, spans = matching.fitter, (own := pulses[chosen]).rows, [x.lead + 2 * x.reach(0.99) for x in templates]
    pull, weight = weighted_misfits(matching, own)
    scale = rows.mean(weight.permute(1, 2, 0)).rsqrt().permute(2, 0, 1)
    misfits = _from(fitter.wave(pull * scale[own.owner]), fitter.shift[own.owner], max(spans))
    span = each(spans, chosen).minimum(fitter.size - fitter.shift)[own.owner, None, None]
    misfits = unit((misfits * (indices(max(spans), chosen) < span)).flatten(1)).T
    misfits = rows.padded(misfits - rows.mean(misfits)[:, own.owner], 0).movedim(0, -1)
    leaning = torch.linalg.eigh(misfits @ misfits.mT).eigenvectors[..., -1] > 0
    moves = (leaning == leaning[:, :1])[own.owner, rows.place]
    return pulses.rows.apart(pulses.kind.index_put((chosen,), own.kind.masked_fill(moves, matching.n_kinds)))
