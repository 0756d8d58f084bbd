"""Apply a fitted method to a recording of any length, one block at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from sepkit.framing import fade
from sepkit.methods.protocol import Blocks, Fitted, Parts
from sepkit.pulses.events import Events
from sepkit.recording import Recording

SAME_PULSE_S = 0.001
MOST_SAMPLES = 2**23
"""In a block, over all channels. It bounds the memory at high rates and channel counts."""


@dataclass(frozen=True)
class Piece:
    """The finished samples from `start` on: the input's, and its parts', with events on the recording's clock."""

    start: int
    audio: Tensor
    parts: Parts


def stream(fitted: Fitted, recording: Recording, shrink: int = 1) -> Iterator[Piece]:
    """Separate blocks with their margins, cross-fade where they meet, and list each pulse once.

    Args:
        fitted: The method.
        recording: What to separate.
        shrink: Divide the blocks' length by this, to need less memory.
    """
    blocks = _bounded(fitted.blocks, recording, shrink)
    overlap, count = blocks.margin // 4, max(1, round(recording.length / blocks.length))
    tails: dict[str, Tensor] = {}
    listed = np.zeros(0)
    for index in range(count):
        start, last = index * blocks.length, index == count - 1
        stop = recording.length if last else start + blocks.length
        first = max(0, start - blocks.margin)
        audio = recording.read(first, min(recording.length, stop + blocks.margin))
        parts, core = fitted.apply(audio), slice(start - first, stop - first)
        stems = {name: stem[:, core].clone() if tails else stem[:, core] for name, stem in parts.stems.items()}
        for name, tail in tails.items():
            stems[name][:, : tail.shape[-1]].lerp_(
                tail, fade(2 * tail.shape[-1], tail.shape[-1], tail)[tail.shape[-1] :]
            )
        tails = {name: stem[:, core.stop :][:, :overlap].clone() for name, stem in parts.stems.items()}
        events = parts.events
        if events is not None:
            events = _unlisted(
                events.moved(first / recording.rate),
                start / recording.rate,
                np.inf if last else stop / recording.rate,
                listed,
            )
            listed = events.rows["time_s"][-8:]
        stages = {stage: {name: x[:, core] for name, x in own.items()} for stage, own in parts.stages.items()}
        yield Piece(
            start,
            audio[:, core],
            replace(parts, stems=stems, misfit=parts.misfit[:, core], events=events, stages=stages),
        )


def _bounded(blocks: Blocks, recording: Recording, shrink: int) -> Blocks:
    """Shorten blocks to whole margins, which keeps them on any frame grid."""
    most = min(blocks.length, MOST_SAMPLES // recording.n_channels) // shrink
    return blocks if most >= blocks.length else Blocks(max(2, most // blocks.margin) * blocks.margin, blocks.margin)


def _unlisted(events: Events, start_s: float, stop_s: float, listed: np.ndarray) -> Events:
    """Two blocks may put a pulse on either side of their boundary, so both claim it and the first keeps it."""
    times = events.rows["time_s"]
    repeated = (np.abs(times[:, None] - listed) < SAME_PULSE_S).any(1)
    return events[(times >= start_s - SAME_PULSE_S) & (times < stop_s + SAME_PULSE_S) & ~repeated]


def all_events(pieces: list[Events]) -> Events | None:
    """The events of successive pieces, with bursts numbered across them."""
    if not pieces:
        return None
    return replace(max(pieces, key=len), rows=np.concatenate([x.rows for x in pieces])).numbered()
