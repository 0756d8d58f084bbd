"""Write stems."""

import struct
from pathlib import Path

import numpy as np
from torch import Tensor

from sepkit.io.files import HashedFile

LARGEST_WAV = 2**32 - 2**16


class StemWriter:
    """A 32-bit float WAV of known length, as RF64 past 4 GB. `bext` is the body of a chunk with its timecode.

    libsndfile stamps float files with the time, so equal samples would not give equal files; and it
    reports a full disk as a bare "system error".
    """

    def __init__(self, path: Path, rate: int, n_channels: int, length: int, bext: bytes | None = None) -> None:
        size = 4 * n_channels * length
        layout = struct.pack(
            "<4sIHHIIHHH", b"fmt ", 18, 3, n_channels, rate, 4 * n_channels * rate, 4 * n_channels, 32, 0
        )
        extra = struct.pack("<4sI", b"bext", len(bext)) + bext if bext else b""
        layout += extra
        if size <= LARGEST_WAV:
            header = (
                struct.pack("<4sI4s", b"RIFF", size + 50 + len(extra), b"WAVE")
                + layout
                + struct.pack("<4sII4sI", b"fact", 4, length, b"data", size)
            )
        else:
            sizes = struct.pack("<4sIQQQI", b"ds64", 28, size + 74 + len(extra), size, length, 0)
            header = b"RF64\xff\xff\xff\xffWAVE" + sizes + layout + b"data\xff\xff\xff\xff"
        self.file = HashedFile(path)
        self.file.write(header)

    def write(self, samples: Tensor) -> None:
        self.file.write(np.ascontiguousarray(samples.T.cpu().numpy(), "<f4").data)

    def close(self) -> None:
        self.file.close()
