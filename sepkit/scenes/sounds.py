"""Repeating sounds of every sort, drawn at random, in rooms and among sounds that could be taken for them."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import fade, place_at, place_between
from sepkit.dsp.tensors import gaussian, generator, ramp, tiny
from sepkit.scenes.pulses import Scene
from sepkit.scenes.rooms import SOUND_M_S, Room, heard_through


class Draw:
    """Seeded random sounds at one rate, on the device of `like`."""

    def __init__(self, seed: int, rate: int, like: Tensor) -> None:
        self.stream, self.rate, self.like = generator(seed), rate, like

    def between(self, low: float, high: float) -> float:
        return low + (high - low) * float(torch.rand((), generator=self.stream, device="cpu"))

    def scale(self, low: float, high: float) -> float:
        return math.exp(self.between(math.log(low), math.log(high)))

    def normal(self, *shape: int) -> Tensor:
        return gaussian(shape, self.stream, self.like)

    def clock(self, seconds: float) -> Tensor:
        return ramp(max(8, round(seconds * self.rate)), self.like) / self.rate

    def coloured(self, noise: Tensor, hertz: float, octaves: float) -> Tensor:
        size = noise.shape[-1] + 256
        away = ((ramp(size // 2 + 1, noise) + 0.1) * (self.rate / size / hertz)).log2() / octaves
        return torch.fft.irfft(torch.fft.rfft(noise, size) / (1 + away.square()), size)[..., : noise.shape[-1]]

    def click(self, count: int) -> Tensor:
        """A struck object, the same every time."""
        time, modes = self.clock(0.04), range(round(self.between(0.6, 5)))
        rings = [(self.scale(4e-4, 7e-3), self.scale(500, 0.42 * self.rate)) for _ in modes]
        return (
            torch.stack([torch.exp(-time / decay) * torch.sin(2 * math.pi * x * time) for decay, x in rings])
            .sum(0)
            .expand(count, -1)
        )

    def tone(self, count: int) -> Tensor:
        """A beep or a sweep with a few overtones, whose phase and pitch may differ each time."""
        time, start = self.clock(self.scale(0.025, 1.0)), self.scale(400, 0.3 * self.rate)
        stop = self.scale(500, 0.4 * self.rate) if self.between(0, 1) < 0.5 else start
        pitch = torch.lerp(time.new_tensor(start), time.new_tensor(stop), time / time[-1])
        detuning = 1 + self.normal(count, 1) * max(0.0, self.between(-0.02, 0.015))
        turn = (
            2
            * math.pi
            * (pitch.double().cumsum(0) / self.rate * detuning + self.normal(count, 1) * (self.between(0, 1) < 0.5))
        )
        partials = [
            self.between(0, 0.7) ** k * torch.sin((k + 1) * turn) * ((k + 1) * pitch < 0.47 * self.rate)
            for k in range(3)
        ]
        return torch.stack(partials).sum(0).to(time) * fade(len(time), self.scale(0.03, 0.3) * len(time), time)

    def burst(self, count: int) -> Tensor:
        """Noise that is new each time."""
        time = self.clock(6 * (decay := self.scale(0.0015, 0.04)))
        noise = self.normal(count, len(time)) * torch.exp(-time / decay)
        return self.coloured(noise, self.scale(500, 0.35 * self.rate), self.between(0.5, 2))

    def tick(self, count: int) -> Tensor:
        """An escapement: a few knocks on one resonant body, whose times and strengths vary."""
        knocks, time = round(self.between(1.5, 4.4)), self.clock(0.09)
        body = self.coloured(
            self.normal(len(time)) * torch.exp(-time / self.scale(0.002, 0.012)), self.scale(800, 0.3 * self.rate), 1.5
        )
        times = (self.normal(knocks).abs() * 0.012 + self.normal(count, knocks).abs() * self.scale(1e-4, 3e-3)).clamp(
            max=0.05
        )
        times[:, 0] = 0
        sizes = (0.5 * self.normal(knocks) + 0.3 * self.normal(count, knocks)).exp()
        strikes = torch.zeros_like(time).repeat(count, 1).scatter_add(1, (times * self.rate).long(), sizes)
        return heard_through(strikes, body)

    def crackle(self, length: int) -> Tensor:
        """Clicks of a few shapes at any time and any level, as from a fire or a worn record."""
        shapes = [
            self.burst(1)[:, : round(self.scale(0.001, 0.01) * self.rate)] for _ in range(round(self.scale(2, 12)))
        ]
        counts = [round(self.scale(0.3, 8) * length / self.rate) + 1 for _ in shapes]
        starts = [(torch.special.ndtr(self.normal(count)) * length).long() for count in counts]
        return torch.stack(
            [place_at(self.normal(len(at))[:, None] ** 3 * x, at, length) for x, at in zip(shapes, starts, strict=True)]
        ).sum(0)

    def clutter(self, length: int) -> Tensor:
        """Crackle, knocks or yelps at random times and levels, which resemble each other but are no one source."""
        count, kind = round(self.scale(0.4, 8) * length / self.rate), self.between(0, 1)
        if kind < 0.7:
            time, hertz, decay = self.clock(0.05), self.scale(800, 0.3 * self.rate), self.scale(3e-4, 6e-3)
            noise = self.normal(count, len(time)) * torch.exp(-time / (decay * (0.5 * self.normal(count, 1)).exp()))
            sounds = torch.stack([self.coloured(x, hertz * self.scale(0.6, 1.6), 2) for x in noise])
        else:
            count, time = count // 4 + 2, self.clock(0.25)
            bump = torch.sin(math.pi * (time / (0.15 * (0.2 * self.normal(count, 1)).exp())).clamp(max=1))
            turn = (self.scale(250, 700) * (0.1 * self.normal(count, 1)).exp() * (0.7 + 0.4 * bump)).cumsum(
                1
            ) / self.rate
            sounds = self.coloured(bump * (turn % 1 - 0.5 + 0.3 * self.normal(count, len(time))), 1000, 1.5)
        starts = (torch.special.ndtr(self.normal(count)) * length).long()
        sound = place_at(sounds * (self.between(0.4, 1.2) * self.normal(count, 1)).exp(), starts, length)
        return sound / sound.std() + self.scale(0.02, 0.3) * self.coloured(self.normal(length), 200, 2)


SOUNDS: dict[str, Callable[[Draw, int], Tensor]] = {
    "click": Draw.click,
    "tone": Draw.tone,
    "burst": Draw.burst,
    "tick": Draw.tick,
}


def in_a_room(
    sounds: Tensor, onsets_s: Tensor, rate: int, length: int, echo_s: float, speed: float, seed: int
) -> Tensor:
    """(n, size) sounds from about a metre away, from a source that sways at this speed. Onsets are as heard."""
    starts = (onsets_s.double() * rate).round(decimals=6)
    if echo_s:
        room, draw = Room.drawn(echo_s, seed), Draw(seed, rate, sounds)
        microphone, source = room.around(
            sounds.new_tensor([0, draw.between(0.7, 1.5)]), sounds.new_tensor([0, draw.between(0, 360)])
        )
        sway = torch.sin(
            (onsets_s[: None if speed else 1, None] + 9 * draw.normal(3)).to(sounds)
            * sounds.new_tensor([0.9, 1.3, 1.7])
        )
        places = source + 0.6 * speed * sway
        responses = room.response(places, microphone, rate)
        starts = starts - (places - microphone).norm(dim=1) * (rate / SOUND_M_S)
        if not speed:
            early = responses.shape[-1]
            return heard_through(place_between(sounds, starts + early, length + early), responses[0])[early:]
        sounds = heard_through(functional.pad(sounds, (0, responses.shape[-1])), responses)
    return place_between(sounds, starts, length)


def with_a_room(scene: Scene, echo_s: float, speed: float = 0.0, seed: int = 0) -> Scene:
    """The same pulses at the same level, heard in a room. The examples stay dry."""
    sounds = torch.stack(list(scene.examples.values()))[scene.kinds]
    sounds = sounds * (0.1 * Draw(seed + 1, scene.rate, sounds).normal(len(sounds), 1)).exp()
    known = in_a_room(sounds, scene.onsets_s, scene.rate, len(scene.known), echo_s, speed, seed)
    return replace(scene, known=known * (scene.known.norm() / (known.norm() + tiny(known))))


def drawn_scene(
    background: Tensor,
    rate: int,
    sound: str,
    *,
    seed: int,
    level_db: float = 6.0,
    echo_s: float = 0.0,
    speed: float = 0.0,
    steady: bool = True,
    count: int = 60,
    far: bool = False,
    period_s: float | None = None,
) -> Scene:
    """Up to `count` pulses of one of `SOUNDS`, each `level_db` above the background; one more is the example."""
    draw, seconds = Draw(seed, rate, background), len(background) / rate
    example, *pulses = SOUNDS[sound](draw, count + 1)
    lasts = len(example) / rate
    gap = period_s or draw.scale(max(0.05, 1.3 * lasts), max(1.3, 1.5 * lasts))
    gaps = (
        gap * (1 + draw.scale(0.001, 0.05) * draw.normal(count)) if steady else lasts + 0.25 + draw.normal(count).abs()
    )
    onsets_s = gaps.double().cumsum(0) - gaps[0] + draw.between(0.2, 0.2 * seconds)
    onsets_s = onsets_s[onsets_s < seconds - lasts - 0.1]
    sounds = torch.stack(pulses[: len(onsets_s)]) * (draw.between(0.03, 0.3) * draw.normal(len(onsets_s), 1)).exp()
    known = in_a_room(sounds, onsets_s, rate, len(background), echo_s, speed, seed)
    if far:  # only the diffuse echo arrives
        time = draw.clock(echo_s)
        known = heard_through(known, draw.normal(len(time)) * torch.exp(-time / draw.scale(0.003, 0.03)))
    known *= background.std() * 10 ** (level_db / 20) * (len(onsets_s) * lasts * rate) ** 0.5 / known.norm()
    kinds = torch.zeros_like(onsets_s, dtype=torch.long)
    return Scene(
        rate, known, background, 0 * known, {sound: functional.pad(example, (rate // 100,) * 2)}, onsets_s, kinds
    )
