"""Read audio and video files as `Recording`s, and write stems."""

import re
import struct
import tempfile
import threading
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import soundfile
import torch
from torch import Tensor

from sepkit.errors import InputError, require
from sepkit.recording import Recording

SEEKABLE = {
    ".wav",
    ".wave",
    ".bwf",
    ".rf64",
    ".w64",
    ".aif",
    ".aiff",
    ".aifc",
    ".au",
    ".snd",
    ".caf",
    ".voc",
    ".sph",
    ".nist",
    ".sf",
}
"""Read by soundfile in any order, if they hold plain samples."""
CODED = {".flac", ".ogg", ".oga", ".opus", ".mp3"}
"""Decoded by soundfile, once."""
CONTAINERS = {
    ".m4a",
    ".m4b",
    ".aac",
    ".wma",
    ".mp4",
    ".m4v",
    ".mov",
    ".mkv",
    ".mka",
    ".webm",
    ".avi",
    ".wmv",
    ".3gp",
    ".amr",
    ".ac3",
    ".mts",
}
"""Decoded by PyAV, once."""
SUFFIXES = SEEKABLE | CODED | CONTAINERS
SHORT_DATA = re.compile(r"^ *(data|SSND) *: (?!4294967295|0xFFFFFFFF).*should be", re.MULTILINE | re.IGNORECASE)
"""How libsndfile logs that a file holds less than its header says."""
CHUNK = 2**14
LARGEST_WAV = 2**32 - 2**16


@dataclass(frozen=True)
class AudioFile:
    """An open file: all of one track, and what was odd about it."""

    recording: Recording
    warnings: list[str]


@contextmanager
def open_audio(path: Path, device: torch.device | str = "cpu", track: int = 0) -> Iterator[AudioFile]:
    """Open a file, choosing the library by its suffix.

    Compressed audio cannot be sought to the sample, so it is first decoded to a temporary file.
    """
    suffix, warnings = path.suffix.lower(), list[str]()
    require(path.stat().st_size, "the file is empty")
    with ExitStack() as stack:
        if suffix in CONTAINERS:
            sound = _spooled(stack, _from_container(path, track, warnings))
        else:
            require(track == 0, f"track is {track}, but this kind of file has only track 0")
            try:
                sound = stack.enter_context(
                    soundfile.SoundFile(stack.enter_context(path.open("rb")).fileno(), closefd=False)
                )
            except soundfile.LibsndfileError as error:
                raise InputError(f"cannot be read as audio ({error.error_string.strip()})") from None
            if suffix in CODED or not sound.subtype.startswith(("PCM", "FLOAT", "DOUBLE", "ULAW", "ALAW")):
                sound = _spooled(stack, _from_codec(sound, warnings))
            elif SHORT_DATA.search(sound.extra_info):
                warnings.append("the file is cut off, or its header is wrong; what it holds was read")
        require(sound.frames, "the file holds no samples")
        lock = threading.Lock()

        def read(start: int, stop: int) -> Tensor:
            with lock:
                sound.seek(start)
                samples = torch.from_numpy(sound.read(stop - start, "float32", always_2d=True, fill_value=0))
            if not samples.sum().isfinite():
                place = start + int((~samples.isfinite()).any(1).int().argmax())
                raise InputError(f"holds NaN or infinity, first near {place / sound.samplerate:.3f} s")
            return samples.T.contiguous().to(device)

        yield AudioFile(Recording(sound.samplerate, sound.channels, sound.frames, read), warnings)


def _spooled(stack: ExitStack, chunks: Generator[tuple[np.ndarray, int]]) -> soundfile.SoundFile:
    stack.callback(chunks.close)
    spool: IO[bytes] = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    layout = None
    for samples, rate in chunks:
        spool.write(np.ascontiguousarray(samples, "<f4").data)
        layout = (rate, samples.shape[1])
    if layout is None:
        raise InputError("the file holds no samples that can be decoded")
    spool.flush()
    spool.seek(0)
    return stack.enter_context(
        soundfile.SoundFile(spool.fileno(), "r", *layout, "FLOAT", "LITTLE", "RAW", closefd=False)
    )


def _from_codec(sound: soundfile.SoundFile, warnings: list[str]) -> Generator[tuple[np.ndarray, int]]:
    # soundfile seeks after each read if it can, and every seek makes the MP3 decoder drop samples.
    count, sound.seekable = 0, lambda: False
    try:
        while len(samples := sound.read(CHUNK, "float32", always_2d=True)):
            count += len(samples)
            yield samples, sound.samplerate
    except soundfile.LibsndfileError:
        count = min(count, sound.frames - sound.samplerate)
    if count < sound.frames - sound.samplerate // 10:
        warnings.append("the file is cut off or damaged; it was read as far as it goes")


def _from_container(path: Path, track: int, warnings: list[str]) -> Generator[tuple[np.ndarray, int]]:
    import av  # slow to load, and most files do not need it

    count = 0
    try:
        # Given an open file and no protocols, FFmpeg cannot follow a playlist to anything else.
        with (
            path.open("rb") as file,
            av.open(file, "r", options={"protocol_whitelist": "none"}) as container,
        ):
            tracks = container.streams.audio
            require(
                0 <= track < len(tracks),
                f"track is {track}, but the file has {len(tracks)} audio tracks, counted from 0",
            )
            stream, converter, rate = tracks[track], None, 0
            origin = (container.start_time or 0) / av.time_base
            for frame in container.decode(stream):
                if converter is None:
                    rate, width, converter = (
                        frame.rate,
                        frame.layout.nb_channels,
                        av.AudioResampler("flt", frame.layout, frame.rate),
                    )
                # A late start or a dropout is filled with silence, to keep times on the file's timeline.
                gap = round(((frame.time or 0) - origin) * rate) - count
                if 0.05 * rate < gap < 3600 * rate:
                    yield from (
                        (np.zeros((min(CHUNK, gap - done), width), "f4"), rate) for done in range(0, gap, CHUNK)
                    )
                    count += gap
                for converted in converter.resample(frame):
                    count += converted.samples
                    yield converted.to_ndarray().reshape(-1, width), rate
            promised = (
                float(stream.duration * stream.time_base)
                if stream.duration and stream.time_base
                else (container.duration or 0) / av.time_base
            )
            if rate and count / rate < 0.9 * promised - 0.2:
                warnings.append(f"the track ends at {count / rate:.1f} s of {promised:.1f} s; what it holds was read")
    except InputError:
        raise
    except (av.FFmpegError, ValueError) as error:
        require(count, f"cannot be read as audio or video ({getattr(error, 'strerror', error)})")
        warnings.append("the file is cut off or damaged; it was read as far as it goes")


class StemWriter:
    """A 32-bit float WAV of known length, as RF64 past 4 GB.

    libsndfile stamps float files with the time, so equal samples would not give equal files; and it
    reports a full disk as a bare "system error".
    """

    def __init__(self, path: Path, rate: int, n_channels: int, length: int) -> None:
        size = 4 * n_channels * length
        layout = struct.pack(
            "<4sIHHIIHHH", b"fmt ", 18, 3, n_channels, rate, 4 * n_channels * rate, 4 * n_channels, 32, 0
        )
        if size <= LARGEST_WAV:
            header = (
                struct.pack("<4sI4s", b"RIFF", size + 50, b"WAVE")
                + layout
                + struct.pack("<4sII4sI", b"fact", 4, length, b"data", size)
            )
        else:
            sizes = struct.pack("<4sIQQQI", b"ds64", 28, size + 74, size, length, 0)
            header = b"RF64\xff\xff\xff\xffWAVE" + sizes + layout + b"data\xff\xff\xff\xff"
        self.file = path.open("wb")
        self.file.write(header)

    def write(self, samples: Tensor) -> None:
        self.file.write(np.ascontiguousarray(samples.T.cpu().numpy(), "<f4").data)

    def close(self) -> None:
        self.file.close()
