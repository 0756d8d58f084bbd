"""Seeded synthetic scenes with known answers, for the built-in example, sweeps, tests and benchmarks."""

from sepkit.scenes.pulses import PAPER_RATE, Scene, discharges, paper_scene, pulses_over, stun_scene
from sepkit.scenes.sounds import drawn_scene, with_a_room

__all__ = [
    "PAPER_RATE",
    "Scene",
    "discharges",
    "drawn_scene",
    "paper_scene",
    "pulses_over",
    "stun_scene",
    "with_a_room",
]
