"""TensorBoard's event files: records of a length and a message, each followed by its checksum.

TensorBoard's own writer takes the checksums a byte at a time in Python, which is a sixth of a second for one
recording's pictures and sound.
"""

import os
import platform
import struct
import time
import uuid
from functools import cache
from pathlib import Path

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event

POLYNOMIAL, ROW, ONES = 0x82F63B78, 256, 2**32 - 1
MASK_OFFSET = 0xA282EAD8


@cache
def _effects() -> np.ndarray:
    """(ROW, 256) what each value of a byte, at each place in a row, adds to the remainder at the row's end."""
    last = np.arange(256, dtype="u4")
    for _ in range(8):
        last = (last >> 1) ^ (last & 1) * np.uint32(POLYNOMIAL)
    effects = [last]
    while len(effects) < ROW:
        effects.append(last[effects[-1] & 255] ^ (effects[-1] >> 8))
    return np.stack(effects[::-1])


def crc32c(data: bytes) -> int:
    """Of four bytes or more. It is linear, so each row is summed on its own, and leading zeros change nothing."""
    padded = np.frombuffer(bytearray(spare := -len(data) % ROW) + data, "u1")
    padded[spare : spare + 4] ^= 255
    rows = np.bitwise_xor.reduce(_effects().take(padded.reshape(-1, ROW) + 256 * np.arange(ROW)), 1)
    total, (a, b, c, d) = 0, (x.data for x in _effects()[:4])
    for row in rows.tolist():
        total = row ^ a[total & 255] ^ b[total >> 8 & 255] ^ c[total >> 16 & 255] ^ d[total >> 24]
    return total ^ ONES


def _checked(data: bytes) -> bytes:
    crc = crc32c(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + MASK_OFFSET) & ONES)


class EventFile:
    """Every event is flushed, so a run can be watched."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        name = f"events.out.tfevents.{int(time.time())}.{platform.node()}.{os.getpid()}.{uuid.uuid4().hex[:6]}"
        self._file = (folder / name).open("wb")
        self.add(Event(file_version="brain.Event:2"))

    def add(self, event: Event) -> None:
        event.wall_time = time.time()
        message = event.SerializeToString()
        self._file.write(_checked(struct.pack("<Q", len(message))) + _checked(message))
        self._file.flush()

    def close(self) -> None:
        self._file.close()
