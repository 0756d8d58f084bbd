"""Scenes of a repeating sound over a background."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sepkit.dsp.framing import place_between
from sepkit.dsp.tensors import gaussian, generator, indices, ramp, tiny

PAPER_RATE, PAPER_FRAME = 14_700, 400
RING_HZ = PAPER_RATE / 10.028
DECAY_S = {"loaded": 11.97 / PAPER_RATE, "open": 27.93 / PAPER_RATE}


@dataclass(frozen=True)
class Scene:
    """Pulses over a background, all 1-D. `kinds` index the examples."""

    rate: int
    known: Tensor
    background: Tensor
    noise: Tensor
    examples: dict[str, Tensor]
    onsets_s: Tensor
    kinds: Tensor

    @property
    def mixture(self) -> Tensor:
        return self.known + self.background + self.noise


def discharges(rate: int, like: Tensor) -> dict[str, Tensor]:
    """The semi-blind MCA paper's two pulses: a series RLC circuit with and without a load."""
    time = ramp(round(rate * PAPER_FRAME / PAPER_RATE), like) / rate
    return {
        name: 2 * torch.exp(-time / decay) * torch.sin(2 * math.pi * RING_HZ * time) for name, decay in DECAY_S.items()
    }


def pulses_over(
    background: Tensor,
    rate: int,
    examples: dict[str, Tensor],
    onsets_s: Tensor,
    kinds: Tensor,
    *,
    level_db: float,
    gain_spread: float = 0.0,
    noise: float = 0.0,
    seed: int = 0,
) -> Scene:
    """Place examples of equal length at their onsets, and scale the background so that they lie `level_db` above it."""
    stream = generator(seed + 1)
    gains = (gain_spread * gaussian((len(kinds), 1), stream, background)).exp()
    starts = (onsets_s.double() * rate).round(decimals=6)
    known = place_between(torch.stack(list(examples.values()))[kinds] * gains, starts, len(background))
    background = background * (known.norm() / (background.norm() + tiny(background)) * 10 ** (-level_db / 20))
    return Scene(
        rate, known, background, noise * gaussian(tuple(known.shape), stream, known), examples, onsets_s, kinds
    )


def paper_scene(speech: Tensor, *, noise: float = 0.0, level_db: float = -5.5, seed: int = 0) -> Scene:
    """The paper's experiment over speech at `PAPER_RATE`: one pulse in each frame, at one of 20 shifts."""
    count, stream = len(speech) // PAPER_FRAME, generator(seed)
    kinds, shifts = (
        torch.randint(low, high, (count,), generator=stream, device="cpu").to(speech.device)
        for low, high in ((0, 2), (2, 22))
    )
    onsets_s = (indices(count, speech) * PAPER_FRAME + shifts).double() / PAPER_RATE
    examples = discharges(PAPER_RATE, speech)
    return pulses_over(
        speech[: count * PAPER_FRAME], PAPER_RATE, examples, onsets_s, kinds, level_db=level_db, noise=noise, seed=seed
    )


def stun_scene(background: Tensor, rate: int, *, noise: float = 0.0, level_db: float = -5.5, seed: int = 0) -> Scene:
    """Discharges of 3 s at about 19 Hz, a second apart, that drift, jitter and change their load in runs."""
    seconds, stream = len(background) / rate, generator(seed)
    draws = gaussian((3, math.ceil(seconds * 22)), stream, background).double()
    beats = (1 + 0.02 * torch.sin(ramp(draws.shape[1], draws) / 30 + 3 * draws[0, 0])) / 19
    onsets_s = beats.cumsum(0) + 3e-4 * draws[1]
    heard = ((onsets_s - 0.5) % 4 < 3) & (onsets_s < seconds - 0.05)
    kinds = (draws[2] > 1).cumsum(0) % 2
    examples = discharges(rate, background)
    return pulses_over(
        background,
        rate,
        examples,
        onsets_s[heard],
        kinds[heard],
        level_db=level_db,
        gain_spread=0.1,
        noise=noise,
        seed=seed,
    )
