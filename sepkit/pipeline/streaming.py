"""Apply a fitted method to a recording of any length, block by block."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice, pairwise

import numpy as np
import torch
from torch import Tensor

from sepkit.dsp.events import Events
from sepkit.dsp.framing import fade
from sepkit.dsp.lockstep import in_lockstep
from sepkit.dsp.recording import Recording
from sepkit.methods.protocol import Blocks, Fitted, Parts
from sepkit.pipeline import machine
from sepkit.pipeline.abreast import two_abreast

SAME_PULSE_S = 0.001
MOST_SAMPLES = 2**22
"""In a block, over all channels. It bounds the memory at high rates and channel counts."""
CARD_BYTES_PER_SAMPLE = 1024
"""Of a GPU's memory, for each sample in a batch. That leaves room for other workers."""


def batch_samples(device: torch.device) -> int:
    """The most samples, over all channels and recordings, to separate in lockstep."""
    card = machine.gpu_memory(device) if device.type == "cuda" else 0
    return max(MOST_SAMPLES, card // CARD_BYTES_PER_SAMPLE)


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
        shrink: Divide the blocks' length by this, and take them one at a time, to need less memory.
    """
    blocks = _bounded(fitted.blocks, recording, shrink)
    count = max(1, round(recording.length / blocks.length))
    spans = list(pairwise([*range(0, count * blocks.length, blocks.length), recording.length]))
    firsts = [max(0, start - blocks.margin) for start, _ in spans]
    stops = [min(recording.length, stop + blocks.margin) for _, stop in spans]
    audios = ((recording.read(first, stop), first) for first, stop in zip(firsts, stops, strict=True))

    def work(block: tuple[Tensor, int]) -> tuple[Tensor, Parts]:
        return block[0], fitted.apply(*block) if blocks.placed else fitted.apply(block[0])

    def in_turns(size: int) -> Generator[tuple[Tensor, Parts]]:
        while turn := list(islice(audios, size)):
            yield from in_lockstep(work, turn)

    # A CPU is best filled by two blocks on threads of their own, and a GPU by many in each operation.
    device = recording.read(0, 1).device if blocks.abreast and count > 1 and shrink == 1 else None
    if device is None or device.type == "cpu":
        done = two_abreast(work, audios) if device and torch.get_num_threads() > 1 else in_turns(1)
    else:
        done = in_turns(max(1, batch_samples(device) // ((blocks.length + 2 * blocks.margin) * recording.n_channels)))
    with closing(done):
        yield from _joined(zip(spans, done, strict=True), blocks.margin, recording)


def _joined(
    blocks: Iterable[tuple[tuple[int, int], tuple[Tensor, Parts]]], margin: int, recording: Recording
) -> Iterator[Piece]:
    """Pieces from each block's start and stop, and its audio and parts, which include the margins."""
    tails: dict[str, Tensor] = {}
    listed, overlap = np.zeros(0), margin // 4
    for (start, stop), (audio, parts) in blocks:
        first, last = max(0, start - margin), stop == recording.length
        core = slice(start - first, stop - first)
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
            listed = events.marked_s[-8:]
        stages = {stage: {name: x[:, core] for name, x in own.items()} for stage, own in parts.stages.items()}
        yield Piece(
            start,
            audio[:, core],
            replace(parts, stems=stems, misfit=parts.misfit[:, core], events=events, stages=stages),
        )


def _bounded(blocks: Blocks, recording: Recording, shrink: int) -> Blocks:
    """Shorten blocks to whole margins, which keeps them on any frame grid."""
    most = min(blocks.length, MOST_SAMPLES // recording.n_channels) // shrink
    return blocks if most >= blocks.length else replace(blocks, length=max(2, most // blocks.margin) * blocks.margin)


def _unlisted(events: Events, start_s: float, stop_s: float, listed: np.ndarray) -> Events:
    """Two blocks may put a pulse on either side of their boundary, so both claim it and the first keeps it."""
    times = events.marked_s
    repeated = (np.abs(times[:, None] - listed) < SAME_PULSE_S).any(1)
    return events[(times >= start_s - SAME_PULSE_S) & (times < stop_s + SAME_PULSE_S) & ~repeated]


class Totals:
    """What the pieces of one recording add up to, apart from their samples."""

    def __init__(self) -> None:
        self._events: list[Events] = []
        self._unconverged = 0

    def add(self, parts: Parts) -> None:
        self._events += [] if parts.events is None else [parts.events]
        self._unconverged += parts.unconverged

    @property
    def events(self) -> Events | None:
        """With bursts numbered across the pieces."""
        if not self._events:
            return None
        return replace(max(self._events, key=len), rows=np.concatenate([x.rows for x in self._events])).numbered()

    @property
    def warnings(self) -> list[str]:
        warning = f"the solver did not converge on {self._unconverged} frames, which may be poorly separated"
        return [warning] * bool(self._unconverged) + (events.doubts() if (events := self.events) else [])
