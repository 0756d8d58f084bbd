"""What an export has to match: the input's container, and its track's codec and place in time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av
from av.container import InputContainer
from av.stream import Disposition, Stream

from sepkit.io.audio.decoding import open_by_content
from sepkit.io.audio.packets import MOST_RETRIES
from sepkit.io.audio.spans import Spans
from sepkit.io.audio.timecode import exact
from sepkit.io.audio.timeline import Gap

MUXERS = {"aac": "adts", "loas": "latm", "mpeg": "vob", "amrnb": "amr", "amrwb": "amr"}
"""Where they are not named as their demuxers are."""
BRANDS = {"qt": "mov", "3gp": "3gp", "3g2": "3g2"}
HEAD_BYTES = 2**12


@contextmanager
def opened(path: Path) -> Iterator[InputContainer]:
    with path.open("rb") as file, open_by_content(Spans(file, [(0, path.stat().st_size)]), path.suffix) as container:
        yield container


def packets_of(container: InputContainer) -> Iterator[av.Packet]:
    """All that can be read, as in decoding."""
    errors = 0
    while errors < MOST_RETRIES:
        try:
            for packet in container.demux():
                if packet.size:
                    errors = 0
                    yield packet
            return
        except av.FFmpegError:
            errors += 1


def is_cover(stream: Stream) -> bool:
    return bool(stream.disposition & Disposition.attached_pic)


@dataclass(frozen=True)
class Original:
    """A track as its file holds it.

    Attributes:
        bits: Of a lossless codec's integer samples; else None.
        lead_in: Samples of the encoder's own that the header tells a player to skip.
        alone: Whether there is no other stream to keep in step with.
        first_s, first: When the track's first sample is played on the file's clock, and which of the recording it is.
    """

    muxer: str
    muxer_options: dict[str, str]
    codec: str
    profile: str | None
    layout: str
    sample_format: str
    bits: int | None
    bit_rate: int
    lead_in: int
    alone: bool
    first_s: Fraction
    first: int

    @classmethod
    def of(cls, path: Path, number: int, gaps: Sequence[Gap], rate: int, seconds: float) -> Original:
        with opened(path) as container, path.open("rb") as file:
            stream, (muxer, options) = container.streams.audio[number], _muxer(container, file.read(HEAD_BYTES))
            context, first_s, n_bytes = stream.codec_context, None, 0
            alone = sum(not is_cover(x) for x in container.streams) == 1
            stated, lead_in = context.bit_rate, context.initial_padding
            for packet in (x for x in packets_of(container) if x.stream_index == stream.index):
                n_bytes += packet.size
                with suppress(av.FFmpegError):
                    for frame in context.decode(packet) if first_s is None else ():
                        if first_s is None and frame.samples:
                            first_s = (frame.pts or 0) * exact(stream.time_base)
                if first_s is not None and stated:
                    break
            lead_s = 0.0 if alone or not gaps or gaps[0].start_s else gaps[0].duration_s
            form = context.format or av.AudioFormat("fltp")
            whole_numbers = not context.codec.lossy or context.name == "wavpack"
            return cls(
                muxer,
                options,
                context.codec.canonical_name,
                context.profile,
                context.layout.name,
                form.packed.name,
                (context.bits_per_raw_sample or form.bits) if whole_numbers and form.name[0] in "su" else None,
                stated or round(8 * n_bytes / (seconds - lead_s)),
                lead_in,
                alone,
                Fraction(0) if alone or first_s is None else first_s,
                round(lead_s * rate),
            )


def _muxer(container: InputContainer, head: bytes) -> tuple[str, dict[str, str]]:
    """The muxer that writes this kind of file, which FFmpeg may lack, and its options."""
    name = container.format.name.split(",")[0]
    if name == "mov":
        brand = container.metadata.get("major_brand", "qt  ")
        options = {"brand": brand} if len(brand) == 4 else {}
        # An index that comes first lets a browser play the file while it loads.
        options |= {"movflags": "+faststart"} if b"moov" in head.partition(b"mdat")[0] else {}
        return BRANDS.get(brand[:3].strip(), "mp4"), options
    if name == "mpegts":
        # By default this muxer adds a delay to every timestamp.
        return name, {"mpegts_copyts": "1", "mpegts_m2ts_mode": str(int(head[:1] != b"G"))}
    if name == "mp3" and container.streams.audio[0].codec_context.codec.canonical_name != "mp3":
        return "mp2", {}
    if name == "ogg":
        return name, {"page_duration": "250000"}  # FFmpeg misreads the length of a file that has only one page
    if name == "wav":
        return name, {"rf64": "auto", "write_bext": str(int(b"bext" in head))}
    return "webm" if name == "matroska" and b"webm" in head[:64] else MUXERS.get(name, name), {}
