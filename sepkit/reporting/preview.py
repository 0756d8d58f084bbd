"""A compact copy of every signal, in a form that a page opened from a disk can read.

Over file:// a page can play a WAV, but cannot read its samples, pick a channel or raise its level. It can only load
scripts. So the samples go into scripts, at a byte each and not at all where a stem is silent; `templates/sound.js`
reads them back.
"""

import base64
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.tensors import chunk_rows
from sepkit.io.files import HashedFile
from sepkit.io.results import REPORT_FILES
from sepkit.pipeline.streaming import Piece

PART_BYTES = 2**21
"""A script is written once this much has gathered. What is left over goes in the page, so short clips need none."""
BLOCK = 64
"""Samples that share a step size."""
BASE = 215
"""Bytes run from 1 to this. Any two are then a UTF-16 character that a script's string can hold with no escape."""
MIDDLE = (BASE + 1) // 2
STEPS_PER_OCTAVE = 6
SILENT = 1


def _leaps(blocks: Tensor) -> Tensor:
    """The greatest difference within each block. A row of 64 is reduced far faster than one of 63."""
    differences = torch.zeros_like(blocks)
    torch.sub(blocks[:, 1:], blocks[:, :-1], out=differences[:, 1:])
    return differences.abs_().amax(1)


def encoded(signal: Tensor) -> tuple[float, bytes]:
    """(n_channels, length) samples as the largest step size, and bytes that give them back to about 40 dB or better.

    Each block is rounded to the smallest step at which the differences of its samples fit in a byte, so the error
    follows the level, and loud low notes add little to it. First comes a byte per block, channel after channel, for
    its step size. Then each block that is not silent has two bytes for its first sample, and its differences.
    """
    if spare := -signal.shape[-1] % BLOCK:
        signal = functional.pad(signal, (0, spare), "replicate")
    blocks, at_once = signal.reshape(-1, BLOCK), chunk_rows(2 * BLOCK, signal)
    leaps = torch.cat([_leaps(x) for x in blocks.split(at_once)])
    least = torch.maximum(leaps / (MIDDLE - 2), blocks[:, 0].abs() / (BASE**2 // 2 - 1))
    top = least.max().clamp(min=1e-25)
    sizes = ((least / top).log2() * STEPS_PER_OCTAVE).ceil().add(BASE).clamp(SILENT, BASE)
    steps = top * ((sizes - BASE) / STEPS_PER_OCTAVE).exp2()
    codes = [sizes.to(torch.uint8)]
    for rows in (sizes > SILENT).nonzero()[:, 0].split(at_once):
        whole = blocks.index_select(0, rows).div_(steps[rows, None]).round_()
        first = whole[:, :1].int() + BASE**2 // 2
        digits = (first // BASE + 1, first % BASE + 1, whole.diff().add_(MIDDLE).short())
        codes.append(torch.cat([x.to(torch.uint8) for x in digits], 1).flatten())
    data = torch.cat(codes).cpu().numpy().tobytes()
    return float(top), data + b"\1" * (len(data) % 2)


def _sum_to(stems: list[Tensor], audio: Tensor) -> bool:
    if any(stem.shape != audio.shape for stem in stems):
        return False
    errors, peaks, count = [], [], chunk_rows(2 * len(audio), audio)
    for heard, first, *others in zip(*(x.split(count, 1) for x in (audio, *stems)), strict=True):
        left = heard - first
        for other in others:
            left -= other
        errors.append(left.abs_().amax())
        peaks.append(heard.abs().amax())
    return bool(torch.stack(errors).amax() <= 1e-5 * torch.stack(peaks).amax())


class Preview:
    """Writes the pieces of one recording below a result's folder. The input is left out where the stems sum to it.

    Attributes:
        hashes: The SHA-256 of each script, by its name in the result.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder / REPORT_FILES
        self.hashes: dict[str, str] = {}
        self._pieces: list[dict[str, Any]] = []
        self._waiting, self._part = bytearray(), 0

    def add(self, piece: Piece) -> None:
        stems = list(piece.parts.stems.values())
        signals: list[dict[str, float] | None] = []
        for signal in (None if _sum_to(stems, piece.audio) else piece.audio, *stems):
            if signal is None:
                signals.append(None)
                continue
            top, data = encoded(signal)
            signals.append({"at": len(self._waiting), "top": top})
            self._waiting += data
        length = piece.audio.shape[-1]
        self._pieces.append({"start": piece.start, "length": length, "part": self._part, "signals": signals})
        if len(self._waiting) >= PART_BYTES:
            self._write_part()

    def _write_part(self) -> None:
        self._folder.mkdir(exist_ok=True)
        with closing(HashedFile(self._folder / f"{self._part}.js")) as file:
            # The byte-order mark overrules whatever encoding a page or a web server names.
            head, foot = (x.encode("utf-16-le") for x in ('\ufeffdocument.currentScript.samples = "', '";\n'))
            file.write(head, self._waiting, foot)
        self.hashes[f"{REPORT_FILES}/{self._part}.js"] = file.digest.hexdigest()
        self._waiting, self._part = bytearray(), self._part + 1

    def described(self) -> dict[str, Any]:
        """For the page: where each piece lies, and the last part itself."""
        last = base64.b64encode(self._waiting).decode()
        return {"folder": REPORT_FILES, "pieces": self._pieces, "lastPart": self._part, "last": last}
