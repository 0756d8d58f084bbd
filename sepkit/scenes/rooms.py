"""A shoebox room by the image method (Allen and Berkley 1979). Lengths are in metres."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import fade, fast_size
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
    def drawn(cls, echo_s: float, seed: int = 0) -> Room:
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


SETUPS = {"array": (0.06, 1.2), "desk": (0.55, 1.15), "lavalier": (0.55, 0.75)}
"""The radii of the circles on which the microphones and the talkers lie."""


def seated(setup: str, n_sources: int, n_channels: int, room: Room, seed: int = 0) -> tuple[Tensor, Tensor]:
    """(n_sources, 3) mouths and (n_channels, 3) microphones, evenly around a table but for a seeded scatter.

    Two microphones of an `array` cannot tell front from back, so its talkers then keep to one side.
    """
    scatter = torch.rand(3, n_sources, generator=generator(seed), device="cpu", dtype=torch.float32) - 0.5
    inner, outer = SETUPS[setup]
    one_side = setup == "array" and n_channels == 2
    places = ramp(n_sources, scatter) + 0.5 * one_side + scatter[0] * (0.4 if setup == "array" else 0.15)
    mouths = room.around(outer * (1 + 0.1 * scatter[1]), places * ((180 if one_side else 360) / n_sources))
    mouths[:, 2] += 0.15 + 0.1 * scatter[2]
    return mouths, room.around(inner, ramp(n_channels, scatter) * (360 / n_channels))


def talkers_in_a_room(voices: Tensor, rate: int, setup: str, n_channels: int, echo_s: float, seed: int = 0) -> Tensor:
    """(n_sources, n_channels, length): each of (n_sources, length) voices as each microphone hears it."""
    room = Room.drawn(echo_s, seed)
    mouths, microphones = seated(setup, len(voices), n_channels, room, seed)
    return heard_through(voices[:, None], room.response(mouths[:, None].to(voices), microphones, rate))


def conversation(
    voices: Tensor,
    rate: int,
    turns: list[int],
    setup: str,
    n_channels: int,
    echo_s: float,
    *,
    sway: float,
    seed: int = 0,
) -> Tensor:
    """As `talkers_in_a_room`, but in equal turns, of which each overlaps the next by a tenth.

    `turns` says who speaks in each, or is −1 for a silence. Each time, a talker sits up to `sway` from the
    middle of the seat along each axis.
    """
    room, length = Room.drawn(echo_s, seed), voices.shape[1]
    mouths, microphones = seated(setup, len(voices), n_channels, room, seed)
    moves = 2 * torch.rand(len(turns), 3, generator=generator(seed + 1), device="cpu", dtype=torch.float32) - 1
    images, size = voices.new_zeros(len(voices), n_channels, length), length // len(turns)
    for index, talker in enumerate(turns):
        if talker >= 0:
            said = voices[talker, index * size :][: size + size // 10]
            responses = room.response((mouths[talker] + sway * moves[index]).to(voices), microphones, rate)
            heard = heard_through(functional.pad(said * fade(len(said), rate / 100, said), (0, rate)), responses)
            images[talker, :, index * size :][:, : heard.shape[1]] += heard[:, : length - index * size]
    return images
