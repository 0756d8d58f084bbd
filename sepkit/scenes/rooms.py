"""A shoebox room by the image method (Allen and Berkley 1979). Lengths are in metres."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sepkit.dsp.framing import fast_size
from sepkit.dsp.tensors import add_at, generator, ramp

SOUND_M_S = 343.0
SMALLEST_M, LARGEST_M = (4.0, 3.5, 2.4), (7.0, 5.5, 3.2)
"""Drawn rooms lie between a study and a meeting room."""
FINE = 16
"""Echoes are placed on a grid this much finer than the samples."""
LOWEST_HZ = 40.0
"""Walls that all reflect in phase pile up an offset, which no microphone hears."""
SLOW_PATHS = 1.45
"""Loss beyond Eyring's formula: paths along a shoebox's long axis outlast the mean path that it assumes."""


@dataclass(frozen=True)
class Room:
    """A room of this length, width and height, in which sound falls by about 60 dB in `echo_s`."""

    size: tuple[float, float, float]
    echo_s: float

    @classmethod
    def drawn(cls, echo_s: float, seed: int = 0) -> "Room":
        shares = torch.rand(3, generator=generator(seed), device="cpu", dtype=torch.float32).tolist()
        x, y, z = (low + share * (high - low) for low, high, share in zip(SMALLEST_M, LARGEST_M, shares, strict=True))
        return cls((x, y, z), echo_s)

    def around(self, distance: float | Tensor, degrees: Tensor) -> Tensor:
        """(..., 3) places at table height, this far from a point near the middle but on none of its symmetries."""
        angles = degrees.deg2rad()
        offsets = torch.stack([distance * angles.cos(), distance * angles.sin(), torch.zeros_like(angles)], -1)
        return offsets + degrees.new_tensor(self.size) * degrees.new_tensor([0.48, 0.46, 0.42])

    def response(self, sources: Tensor, microphones: Tensor, rate: int) -> Tensor:
        """(..., length) impulse responses between (..., 3) places, which broadcast against each other.

        The direct sound arrives after distance / `SOUND_M_S`, with a gain of 1 / distance. The length depends
        only on the room and the rate. With an `echo_s` of 0 there are no walls.
        """
        sources, microphones = torch.broadcast_tensors(sources, microphones.to(sources))
        size, reach = sources.new_tensor(self.size), self.echo_s * SOUND_M_S
        axes = [ramp(2 * count + 1, size) - count for count in (math.ceil(reach / side) for side in self.size)]
        cells = torch.cartesian_prod(*axes)
        cells = cells[(cells * size).norm(dim=1) <= reach]
        x, y, z = self.size
        loss = SLOW_PATHS * 0.161 * x * y * z / (2 * (x * y + y * z + z * x) * max(self.echo_s, 1e-6))
        gains, mirrored = torch.exp(-loss / 2 * cells.abs().sum(1)), cells % 2 == 1
        length = math.ceil((reach + math.hypot(*self.size)) / SOUND_M_S * rate) + 1
        padded, responses = fast_size(length + rate / LOWEST_HZ), []
        hertz = ramp(padded // 2 + 1, size) * (rate / padded)
        high_pass = 1j * hertz / (1j * hertz + LOWEST_HZ)
        for source, microphone in zip(sources.reshape(-1, 3), microphones.reshape(-1, 3), strict=True):
            distances = (cells * size + torch.where(mirrored, size - source, source) - microphone).norm(dim=1)
            arrivals = (distances * (FINE * rate / SOUND_M_S)).round().long()
            taps = add_at(size.new_zeros(FINE * padded), arrivals, gains / distances)
            responses.append(torch.fft.irfft(torch.fft.rfft(taps)[: len(hertz)] * high_pass, padded)[:length])
        return torch.stack(responses).reshape(*sources.shape[:-1], length)


def heard_through(signals: Tensor, responses: Tensor) -> Tensor:
    """(..., length) signals convolved with responses that broadcast against them, and cut to the same length."""
    size = fast_size(signals.shape[-1] + responses.shape[-1])
    return torch.fft.irfft(torch.fft.rfft(signals, size) * torch.fft.rfft(responses, size), size)[
        ..., : signals.shape[-1]
    ]
