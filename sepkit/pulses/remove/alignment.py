"""Bring pulses whose times are known to a millisecond or so into step, to a fraction of a sample."""

from dataclasses import replace

import torch
from torch import Tensor

from sepkit.dsp.framing import Frames, blur, cut_between, delay, fade, fast_size
from sepkit.dsp.tensors import indices, power, ramp, tiny
from sepkit.pulses.detect.scan import summit
from sepkit.pulses.fits import Fits
from sepkit.pulses.remove.variances import Aligned, usual_power

DOUBT_S = 0.003
"""About the largest error of a time that the spectrogram gives."""
NEIGHBOURS = 3.0
"""A pulse this many places away weighs 1 / e as much as the next one."""
FINE = 4
ROUNDS = 3
MOST_S = 0.15


def aligned(audio: Tensor, rate: int, pulses: Fits, lasts: int) -> Fits:
    """Each pulse is moved to where it best matches the others of its kind, the nearest most."""
    frames = Frames.lasting(0.016, rate)
    spectra = frames.stft(audio)
    heard = blur(blur(power(spectra)), 1, -2)
    cells = Aligned.of(frames, len(spectra), rate, pulses, lasts)
    own = cells.spread(usual_power(power(spectra), cells, pulses)[0], heard)
    clear = frames.istft(
        spectra
        * (own / (heard.maximum(own) + tiny(heard)) ** 1.5).mul_(own.sqrt().sqrt() / (own.max() ** 0.25 + tiny(own))),
        len(audio),
    )
    reach = max(2, round(2 * DOUBT_S * rate))
    span = min(round(MOST_S * rate), lasts + 4 * reach) + reach
    size = fast_size(span + 2 * reach)
    shapes = torch.fft.rfft(cut_between(clear, pulses.time - reach, span) * fade(span, reach / 2, audio), size)
    shapes = shapes / (shapes.norm(dim=1, keepdim=True) + tiny(audio))
    order = indices(len(pulses), audio)
    kin = (pulses.kind[:, None] == pulses.kind) * (order[:, None] != order)
    lags = ramp(2 * FINE * reach + 1, audio) / FINE - reach
    prior = torch.exp(-(lags / (DOUBT_S * rate)).square() / 8)

    def best(references: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
        match = torch.fft.irfft(own * references.conj(), FINE * size).roll(FINE * reach, -1)[..., : len(lags)] * prior
        place = match[..., 1:-1].argmax(-1, keepdim=True)
        fraction, top = summit(*(match.gather(-1, place + step) for step in range(3)))
        return (lags[place + 1] + fraction / FINE)[..., 0], top[..., 0] * (FINE * size / 2)

    # Each pulse is first tried against a few others, and all start from the one that suits most.
    tried = order[:: 1 + len(order) // 6]
    moves, likeness = best(shapes[tried, None], shapes)
    moves = moves[(likeness * kin[tried]).sum(1).argmax()]
    weights = (kin * (torch.exp(-(order[:, None] - order).abs().to(audio) / NEIGHBOURS) + 0.03)).to(shapes)
    for count in range(ROUNDS):
        references = weights @ (shapes * delay(-moves, size))
        found, _ = best(references / (references.norm(dim=1, keepdim=True) + tiny(audio)), shapes)
        # Half move at a time, or neighbours would swap places.
        moves = found.where(order % 2 == count % 2, moves) if count < ROUNDS - 1 else found
    moves = moves - moves.median()
    return replace(pulses, time=pulses.time + moves)
