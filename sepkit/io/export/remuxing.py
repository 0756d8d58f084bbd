"""Write a container like the input's, with one audio track encoded anew and all else copied packet by packet."""

import errno
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from io import BytesIO
from pathlib import Path

import av
import soundfile
import torch
from av.container import InputContainer, OutputContainer
from av.stream import Discard, Stream

from sepkit.io.audio import StemWriter
from sepkit.io.audio.timeline import Gap
from sepkit.io.export import tags
from sepkit.io.export.encoding import Encoding
from sepkit.io.export.original import Original, is_cover, opened, packets_of
from sepkit.io.export.track import Track

log = logging.getLogger(__name__)

MP4 = ("mp4", "mov", "3gp", "3g2")
LOSSLESS = {
    "mp4": "alac",
    **dict.fromkeys(("mov", "wav", "w64", "avi", "asf", "mxf", "nut", "caf"), "pcm_s24le"),
    **dict.fromkeys(("aiff", "au"), "pcm_s24be"),
    **dict.fromkeys(("matroska", "ogg", "flac"), "flac"),
    "flv": "pcm_s16le",
}
"""A lossless codec that each container's players know."""
MIMES = {"mjpeg": "image/jpeg"}
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
REFUSALS = (av.FFmpegError, ValueError, soundfile.LibsndfileError)


def remux(source: Path, target: Path, track: Track, number: int, gaps: Sequence[Gap]) -> tuple[Path, list[str]]:
    """The first way that works: the same codec; a lossless one; that in Matroska; the audio alone, as a WAV."""
    try:
        original = Original.of(source, number, gaps, track.whole.rate, track.whole.seconds)
    except (*REFUSALS, IndexError):
        return _as_wav(target, track, "FFmpeg cannot write this kind of file")
    for how in _encodings(original, track.whole.n_channels):
        path = target if how.muxer == original.muxer else target.with_name(f"{target.name}.mkv")
        try:
            warnings = _write(source, path, track, number, original, how)
        except REFUSALS as error:
            path.unlink(missing_ok=True)
            if getattr(error, "errno", None) in NO_ROOM:
                raise OSError(error.args[0], error.args[1]) from None
            log.debug("%s cannot be exported as %s", source, how, exc_info=error)
            continue
        if (how.muxer, how.codec) != (original.muxer, original.codec):
            place = "" if path == target else f", in {path.name}"
            warnings += [f"{original.codec} in this container cannot be written, so it is lossless {how.codec}{place}"]
        elif original.codec == "aac" and original.profile not in (None, "LC"):
            warnings += [f"there is no encoder for {original.profile}, so it is AAC-LC at the same bit rate"]
        return path, warnings
    lost = "" if original.alone else ", without its picture or other tracks"
    return _as_wav(target, track, f"this {original.codec} file cannot be written again", lost)


def _encodings(original: Original, n_channels: int) -> Iterator[Encoding]:
    own = [original.layout] * (av.AudioLayout(original.layout).nb_channels == n_channels)
    with suppress(ValueError):
        own.append(av.AudioLayout(f"{n_channels}c").name)
    tries = [(original.muxer, original.codec, original.bits)]
    tries += [(original.muxer, LOSSLESS[original.muxer], 24)] if original.muxer in LOSSLESS else []
    tries += [] if original.alone else [("matroska", "flac", 24), ("matroska", "pcm_f32le", None)]
    for muxer, codec, bits in dict.fromkeys(tries):
        yield from (Encoding(muxer, codec, x, bits) for x in dict.fromkeys(own or [f"{n_channels} channels"]))


def _as_wav(target: Path, track: Track, cause: str, lost: str = "") -> tuple[Path, list[str]]:
    path, whole = target.with_name(f"{target.name}.wav"), track.whole
    with closing(StemWriter(path, whole.rate, whole.n_channels, whole.length)) as writer:
        for samples in track.blocks(0, whole.length):
            writer.write(torch.from_numpy(samples).T)
    return path, [f"{cause}, so it is a lossless float WAV, {path.name}{lost}"]


def _write(source: Path, path: Path, track: Track, number: int, original: Original, how: Encoding) -> list[str]:
    """Returns what could not be kept."""
    bare = how.muxer in tags.AROUND
    with ExitStack() as stack:
        container = stack.enter_context(opened(source))
        old, wanted = container.streams.audio[number], tags.all_tags(container)
        options = _options(container, original, how, track.whole.rate)
        output = stack.enter_context(av.open(f"file:{path.absolute()}", "w", how.muxer, container_options=options))
        copies, warnings = dict[int, Stream](), list[str]()
        covers = {} if bare else _covers_as_tags(source, how.muxer)
        for stream in container.streams:
            if stream.index == old.index:
                new, packets = how.add_to(output, original, track, stack)
                _describe(new, old)
            elif bare or stream.index in covers or _is_made_anew(stream, container):
                continue
            elif (stream.type in ("video", "audio") and not is_cover(stream)) or _fits(stream, container, how):
                copies[stream.index] = _copy_of(stream, output)
            else:
                warnings.append(f"stream {stream.index} ({stream.type}) cannot be copied, and was left out")
        for index, (picture, mime) in covers.items():
            if how.muxer == "ogg":
                new.metadata.setdefault("METADATA_BLOCK_PICTURE", tags.picture_comment(picture, mime))
            else:
                output.add_attachment(container.streams[index].metadata.get("filename", "cover"), mime, picture)
        if not bare:
            output.metadata.update(tags.lasting(container.metadata))
            output.set_chapters(container.chapters())
        warnings += _interleave(container, output, copies, packets)
    if bare:
        tags.wrap_in_tags(source, path)
    with opened(path) as written:
        kept = tags.all_tags(written)
    lost = [key for key, value in wanted.items() if key not in kept and value not in kept.values()]
    return warnings + [f"these tags could not be kept: {', '.join(lost)}"] * bool(lost)


def _options(container: InputContainer, original: Original, how: Encoding, rate: int) -> dict[str, str]:
    options = dict(original.muxer_options) if how.muxer == original.muxer else {}
    if how.muxer in MP4:
        # A track's delay is stored in the movie's own ticks, which are otherwise milliseconds.
        options["movie_timescale"] = str(rate)
        if tags.lasting(container.metadata).keys() - tags.MP4_TAGS and not any(map(is_cover, container.streams)):
            options["movflags"] = options.get("movflags", "") + "+use_metadata_tags"
    return options


def _covers_as_tags(source: Path, muxer: str) -> dict[int, tuple[bytes, str]]:
    """Each cover and its type, by stream, for the containers that FFmpeg reads covers from and cannot write them to."""
    if muxer not in ("ogg", "matroska"):
        return {}
    with opened(source) as container:
        names = {x.index: x.codec_context.codec.canonical_name for x in container.streams.video if is_cover(x)}
        # They are the first packets.
        first = zip(names, packets_of(container), strict=False)
        found = {x.stream_index: bytes(x) for _, x in first}
    return {k: (found[k], MIMES.get(name, f"image/{name}")) for k, name in names.items() if k in found}


def _is_made_anew(stream: Stream, container: InputContainer) -> bool:
    """The muxer writes a track for the chapters, and one for the timecode in the picture's tags."""
    if stream.type == "data" and stream.discard == Discard.all and container.chapters():
        return True
    code = stream.metadata.get("timecode")
    return stream.type == "data" and any(code and x.metadata.get("timecode") == code for x in container.streams.video)


def _describe(new: Stream, old: Stream) -> None:
    new.metadata.update(tags.lasting(old.metadata))
    new.disposition = old.disposition
    if old.container.format.name == "mpegts":
        new.id = old.id


def _copy_of(stream: Stream, output: OutputContainer) -> Stream:
    new = output.add_stream_from_template(stream, opaque=True)
    _describe(new, stream)
    if isinstance(stream, av.VideoStream) and isinstance(new, av.VideoStream) and stream.codec_context:
        # Apple's players take HEVC only under its tag hvc1, and in ProRes or an AVI the tag picks the decoder.
        old = stream.container.format.name
        if (
            output.format.name in MP4 if old.startswith("mov") else output.format.name == old == "avi"
        ) and not is_cover(stream):
            new.codec_context.codec_tag = stream.codec_context.codec_tag
        if stream.sample_aspect_ratio:
            new.codec_context.sample_aspect_ratio = stream.sample_aspect_ratio
    return new


def _fits(stream: Stream, container: InputContainer, how: Encoding) -> bool:
    """Whether the muxer takes this stream beside the sound and the picture."""
    with suppress(*REFUSALS), av.open(BytesIO(), "w", how.muxer) as trial:
        for picture in (x for x in container.streams.video if not is_cover(x)):
            _copy_of(picture, trial)
        if how.muxer in MP4:
            trial.add_stream("aac")
        _copy_of(stream, trial)
        trial.start_encoding()
        return True
    return False


def _seconds(packet: av.Packet) -> float:
    ticks = packet.pts if packet.dts is None else packet.dts
    return -math.inf if ticks is None else float(ticks * packet.time_base)


def _interleave(
    container: InputContainer, output: OutputContainer, copies: dict[int, Stream], packets: Iterator[av.Packet]
) -> list[str]:
    """Keep the new track level with the copied ones, or the muxer would hold one of them in memory."""
    output.start_encoding()
    shifts, last = dict.fromkeys(copies, 0), dict[int, tuple[int, int]]()
    waiting = next(packets, None)
    for packet in packets_of(container) if copies else ():
        if (index := packet.stream_index) not in copies:
            continue
        if packet.dts is not None:
            # Recordings that were joined each start their clock anew, and the audio was read unbroken.
            if index in last and packet.dts + shifts[index] < last[index][0]:
                shifts[index] = sum(last[index]) - packet.dts
            packet.dts += shifts[index]
            packet.pts = None if packet.pts is None else packet.pts + shifts[index]
            last[index] = packet.dts, packet.duration or 1
        while waiting is not None and _seconds(waiting) <= _seconds(packet):
            output.mux(waiting)
            waiting = next(packets, None)
        packet.stream = copies[index]
        output.mux(packet)
    while waiting is not None:
        output.mux(waiting)
        waiting = next(packets, None)
    return ["the timestamps go back, and were made to run on; check the sync from there"] * any(shifts.values())
