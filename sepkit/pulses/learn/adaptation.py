"""Adapt templates to a recording: to its room, its channels and the kinds of pulse that it holds."""

from dataclasses import replace

import torch
from torch import Tensor

from sepkit.dsp.framing import Frames, blur, delay, fade
from sepkit.dsp.tensors import gaussian, generator, indices, power, tiny
from sepkit.pulses.background import ORDER
from sepkit.pulses.detect.fitting import Fitter
from sepkit.pulses.detect.scan import summit
from sepkit.pulses.fits import Fits
from sepkit.pulses.templates import Templates

SIGNIFICANT = 5.0
"""A change is kept where its power is at least this many times that of its error."""
N_DRAWS = 8
MOST_DELAY_S = 0.002


def weighted_misfits(fitter: Fitter, audio: Tensor, missing: Tensor | None, pulses: Fits) -> tuple[Tensor, Tensor]:
    """The terms of the templates' weighted least squares, (n, n_channels, n_bins) each.

    Returns:
        Each pulse's residual spectrum, aligned so that its template starts at `fitter.shift` and multiplied
        by gain and background precision; and gain² times that precision.
    """
    residual = fitter.templates.residual(audio, pulses)
    pull = fitter.spectra.new_zeros(len(pulses), *fitter.spectra.shape[1:])
    weight = torch.zeros_like(pull.real)
    for rows, segments in fitter.batches(residual, missing, pulses, False):
        _, response, spectrum = fitter.model(segments.audio, segments.gaps)
        white = fitter.wave(spectrum * response)
        white[..., :ORDER] = 0
        back = delay((segments.origin - pulses.time[rows, None]).to(audio) + fitter.shift, fitter.size)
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
    return gaussian((N_DRAWS, count), generator(0), like).sign()


def adapted(templates: Templates, audio: Tensor, missing: Tensor | None, pulses: Fits, length: int) -> Templates:
    """One step of weighted least squares on the templates, which may grow to `length` samples."""
    fitter = Fitter(templates.sized(max(length, templates.length)))
    waves, frames = (
        fitter.templates.waves.clone(),
        Frames.lasting(max(0.004, length / templates.rate / 12), templates.rate),
    )
    pulls, weights = weighted_misfits(fitter, audio, missing, pulses)
    taper = fade(waves.shape[-1], templates.lead / 2, waves)
    # Where templates overlap, several of them see the same misfit and would each correct it in full.
    step = 1 / max(1.0, waves.shape[-1] / float(pulses.time.diff().median())) if len(pulses) > 1 else 1.0
    for kind, wave in enumerate(waves):
        pull, weight = pulls[pulses.kind == kind], weights[pulses.kind == kind]
        if len(pull) >= 3:
            # No few pulses in a quiet moment may decide alone, or their scatter would not show the error.
            share = (weight.kthvalue(len(weight) * 3 // 4 + 1, 0).values / weight).clamp(max=1)
            pull, weight = pull * share, weight * share
            total, scale = pull.sum(0), weight.sum(0).rsqrt()
            scatter = (pull - weight * total * scale.square()) * (len(pull) / (len(pull) - 1)) ** 0.5
            errors = torch.tensordot(random_signs(len(pull), waves).to(scatter), scatter, 1)
            change = significant_part(fitter.wave(total * scale), fitter.wave(errors * scale), frames, floor=0.5)
            change *= change.square().sum(-1, keepdim=True) > 40 + 2 * len(pull)
            # Where the background is always loud, the change is held to the size of the template itself.
            expected = blur(power(fitter.spectra[kind]).sum(0), 8)
            expected = expected + 1e-3 * expected.max()
            change = torch.fft.rfft(change) * (scale * expected / (expected + 10 * scale.square()))
            wave += step * taper * fitter.wave(change)[:, fitter.shift :][:, : len(taper)]
    return replace(templates, waves=waves).trimmed()


def spread(templates: Templates, audio: Tensor, pulses: Fits, channel: int) -> Templates:
    """Give one-channel templates, fitted on `channel`, each other channel's best gain and delay."""
    waves = templates.waves * (indices(len(audio), audio) == channel)[:, None]
    fitter, most = Fitter(replace(templates, waves=waves)), min(templates.lead, round(MOST_DELAY_S * templates.rate))
    pull, weight = weighted_misfits(fitter, audio, None, pulses)
    shapes = fitter.spectra[:, channel, None]
    match = fitter.wave((pull * shapes[pulses.kind].conj()).sum(0))[:, fitter.shift - most :][:, : 2 * most + 1]
    norm = (weight * power(shapes)[pulses.kind]).sum((0, 2)) * (2 / fitter.size)
    place = match[:, 1:-1].abs().argmax(-1, keepdim=True)
    sign = match.gather(-1, place + 1).sign()
    fraction, top = summit(*(sign * match.gather(-1, place + step) for step in range(3)))
    gain = sign * top / norm[:, None] * (top.square() > 25 * norm[:, None])
    others = fitter.wave(shapes * gain * delay((place + fraction + 1 - most)[:, 0], fitter.size))
    others[:, channel] = 0
    return replace(templates, waves=waves + others[..., : templates.length])


def split(
    templates: Templates, audio: Tensor, missing: Tensor | None, pulses: Fits, kind: int
) -> tuple[Templates, Fits]:
    """Copy a kind, and hand the copy those of its pulses whose misfits lean one way."""
    fitter, rows = Fitter(templates), (pulses.kind == kind).nonzero()[:, 0]
    pull, weight = weighted_misfits(fitter, audio, missing, pulses[rows])
    span = slice(fitter.shift, fitter.shift + templates.lead + 2 * templates.reach(0.99))
    misfits = fitter.wave(pull * weight.mean(0).rsqrt())[..., span].flatten(1)
    misfits = misfits / misfits.norm(dim=1, keepdim=True).clamp(min=tiny(misfits))
    misfits -= misfits.mean(0)
    leaning = torch.linalg.eigh(misfits @ misfits.T).eigenvectors[:, -1] > 0
    kinds = pulses.kind.index_fill(0, rows[leaning == leaning[0]], len(templates.names))
    waves = torch.cat([templates.waves, templates.waves[kind, None]])
    return Templates(waves, (*templates.names, templates.names[kind]), templates.rate), replace(pulses, kind=kinds)
