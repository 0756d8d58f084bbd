"""Decode one track of one recording packet by packet, noting what its clock says and what fails."""

import math
from collections.abc import Iterator
from typing import cast

import av
from av.container import InputContainer

from sepkit.io.audio.parts import Part
from sepkit.io.audio.spool import Spool
from sepkit.io.audio.timeline import (
    CUT,
    DROPOUT,
    LATE,
    LEAP_S,
    ROUNDING_S,
    SHORTEST_DROPOUT_S,
    UNDECODABLE,
    Gap,
    Stamp,
    dropouts,
)

BARE_FORMATS = {"mp3", "aac", "loas", "ac3", "eac3", "dts"}
"""Frames that each open with a sync byte, and have no timestamps: only the bytes tell how much is lost."""
CHECKSUMMED = {"flac", "wavpack", "tta", "ac3", "eac3"}
"""Decoders that pass on noise or repeat a frame, unless they are told to check."""
SIZE_FIELDS = {"mp2": slice(1, 3), "mp3": slice(1, 3), "ac3": slice(4, 5), "eac3": slice(2, 4)}
"""The header bytes that fix a frame's size, for the decoders that take part of a frame without complaint."""
OPUS_RATES = (8000, 12_000, 16_000, 24_000, 48_000)
MOST_RETRIES = 100
"""Errors in a row after which a demuxer is taken to be stuck."""
TRAILER_BYTES = 2**14
"""So much that is not audio may end a bare stream, as lyrics or padding."""
SLACK_S, SHARED_SLACK_S = 0.07, 1.0
"""How far a healthy track may fall short of its own stated length, and of one stated for all tracks."""


class TrackReader:
    """Adds a track to a spool. All times are the spool's, which has nothing where audio is missing."""

    def __init__(self, container: InputContainer, track: int, part: Part, spool: Spool) -> None:
        self.container, self.stream, self.part, self.spool = container, container.streams.audio[track], part, spool
        self.kind, self.tick = container.format.name, float(self.stream.time_base or 0)
        self.alone = sum(not s.disposition & av.stream.Disposition.attached_pic for s in container.streams) == 1
        self.start_s = self.page_s = spool.seconds
        self.stamps: list[Stamp] = []
        self.failed: dict[float, float] = {}
        """For each place, the seconds that could not be decoded there; in a bare stream, the bytes."""
        self.other_ends_s: dict[int, float] = {}
        self.frame_s = 0.0
        self.n_bytes = self.n_frames = 0
        self.cut = part.cut
        codec, header = self.stream.codec_context, self.stream.codec_context.extradata or b""
        if codec.name in CHECKSUMMED:
            codec.options = {"err_detect": "crccheck+explode"}
        self.codec, self.skipped_s, spool.highest_rate = codec, 0.0, None
        if self.kind == "ogg" and header.startswith(b"OpusHead"):
            # Opus always decodes at 48 kHz. The header keeps the rate at which it was recorded.
            recorded = int.from_bytes(header[12:16], "little") or OPUS_RATES[-1]
            spool.highest_rate = next((rate for rate in OPUS_RATES if rate >= recorded), None)
            self.skipped_s = int.from_bytes(header[10:12], "little") / OPUS_RATES[-1]
            # FFmpeg's own decoder drops the first samples of speech in surround.
            if codec.channels > 2 and "libopus" in av.codecs_available:
                self.codec = cast(av.AudioCodecContext, av.CodecContext.create("libopus", "r"))
                self.codec.extradata, self.codec.layout = header, codec.layout
                self.codec.pkt_timebase, self.codec.options = codec.pkt_timebase, {"request_sample_fmt": "flt"}

    def read(self) -> tuple[list[Gap], list[float], float]:
        """Returns the gaps, the places where the clock was not believed, and its drift."""
        (self._read_bare if self.kind in BARE_FORMATS else self._read_stamped)()
        self.spool.flush()
        end_s, promised_s = self.spool.seconds, self._promised_s()
        if end_s == self.start_s:
            return [Gap(end_s, 0.0, UNDECODABLE)], [], 0.0
        gaps, ignored, drift = dropouts(self.stamps, end_s, promised_s, checksummed=self.kind == "ogg")
        gaps = self._with_failures(gaps + self._lead())
        missing_s = self._missing_s(promised_s, sum(gap.duration_s for gap in gaps))
        if self.cut or missing_s:
            gaps.append(Gap(end_s, missing_s, CUT))
        return gaps, ignored, drift

    def _packets(self) -> Iterator[av.Packet]:
        """The track's packets, carrying on after an error wherever the demuxer can."""
        errors, index = 0, self.stream.index
        sizing, sizes, short = SIZE_FIELDS.get(self.codec.codec.canonical_name), dict[bytes, int](), False
        while errors < MOST_RETRIES:
            try:
                for packet in self.container.demux():
                    if not packet.size:
                        continue
                    errors = 0
                    if packet.stream_index == index:
                        if sizing:
                            size = packet.size
                            short = size < sizes.setdefault(bytes(memoryview(packet)[sizing]), size)
                        yield packet
                    elif packet.pts is not None:
                        end = packet.pts + (packet.duration or 0)
                        self.other_ends_s[packet.stream_index] = float(end * packet.time_base)
                break
            except av.FFmpegError:
                errors += 1
        self.cut |= errors > 0 or (short and self.kind in {*BARE_FORMATS, "mpeg"})

    def _decode(self, packet: av.Packet | None) -> list[av.AudioFrame] | None:
        try:
            return self.codec.decode(packet)
        except av.FFmpegError:
            return None

    def _fail(self, amount: float) -> None:
        self.failed[self.spool.seconds] = self.failed.get(self.spool.seconds, 0) + amount

    def _read_stamped(self) -> None:
        spool, paged, page = self.spool, self.kind == "ogg", None
        for packet in self._packets():
            at_s = spool.seconds
            if (frames := self._decode(packet)) is None:
                self._fail((packet.duration or 0) * self.tick or self.frame_s)
            for frame in frames or ():
                # Ogg stamps the end of a page, so a loss shows only when the page after it is over.
                self._add(frame, self.page_s if paged else spool.seconds)
            if paged and packet.pos != page:
                page, self.page_s = packet.pos, at_s
        for frame in self._decode(None) or ():
            self._add(frame, spool.seconds)
        if paged and self.stamps and self.stream.duration:
            self._meet_last_page(self.stream.duration * self.tick - self.skipped_s)

    def _meet_last_page(self, end_s: float) -> None:
        """FFmpeg ignores an Ogg's last timestamp if the page before is lost, or if there is none before."""
        spool, offset_s = self.spool, self.stamps[-1].offset_s
        spool.flush()
        lost_s = end_s - spool.seconds - offset_s
        if self.page_s == self.start_s and -LEAP_S < lost_s < 0:
            spool.shorten(-lost_s)
        elif self.part.lost_end:
            # The last frame's padding was not trimmed either, and hides part of the loss.
            lost_s = math.ceil(lost_s / self.frame_s - 1e-6) * self.frame_s
            self.stamps.append(Stamp(spool.seconds, offset_s + lost_s, self.page_s))

    def _add(self, frame: av.AudioFrame, origin_s: float) -> None:
        at_s, pts = self.spool.seconds, frame.pts
        if not frame.samples:
            return
        if pts is not None:
            offset_s = pts * self.tick - at_s
            if self.kind == "ogg" and origin_s == self.start_s and not self.part.lost_start:
                # Until the first page is over, FFmpeg only assumes that the stream starts at 0.
                self.stamps = [Stamp(origin_s, offset_s, origin_s)]
            elif not self.stamps or abs(offset_s - self.stamps[-1].offset_s) > ROUNDING_S:
                coarse = abs(self.tick * frame.rate - 1) > 1e-6
                self.stamps.append(Stamp(at_s, offset_s, origin_s, self.frame_s * coarse))
        self.spool.add(frame)
        self.frame_s = self.spool.seconds - at_s

    def _read_bare(self) -> None:
        expected, sync, whole = None, None, True
        for packet in self._packets():
            place, size, first = packet.pos, packet.size, memoryview(packet)[0]
            if expected is not None and place is not None and place > expected and self.kind == "aac":
                self._fail(place - expected)
            expected = None if place is None else place + size
            # A parser hands on what it skipped together with the next frame, which a decoder may well accept.
            frames = self._decode(packet) if sync in (None, first) else None
            whole = first != sync or (frames is not None and not packet.is_corrupt)
            if frames is None:
                self._fail(size)
                continue
            sync, self.n_bytes, self.n_frames = sync or first, self.n_bytes + size, self.n_frames + 1
            for frame in frames:
                self.frame_s = max(self.frame_s, frame.samples / frame.rate)
                self.spool.add(frame)
        for frame in self._decode(None) or ():
            self.spool.add(frame)
        self.cut |= self.failed.pop(self.spool.seconds, 0) > TRAILER_BYTES or not whole
        frame_bytes = self.n_bytes / self.n_frames if self.n_frames else math.inf
        self.failed = {at_s: round(count / frame_bytes) * self.frame_s for at_s, count in self.failed.items()}
        self.failed = {at_s: lost_s for at_s, lost_s in self.failed.items() if lost_s}

    def _lead(self) -> list[Gap]:
        """What lies between the start of the file's timeline and the track's first sample."""
        if not self.stamps:
            return []
        # The first timestamp may itself be the wrong one.
        early = [stamp.offset_s for stamp in self.stamps if stamp.at_s < self.start_s + 2 * LEAP_S]
        first_s = self.start_s + (min(early) if min(early) < early[0] - LEAP_S else early[0])
        if self.part.lost_start or (self.kind == "flac" and first_s < (self.stream.duration or 0) * self.tick):
            lead = Gap(self.start_s, first_s, DROPOUT)
        elif self.alone:
            return []
        else:
            lead = Gap(self.start_s, first_s - (self.container.start_time or 0) / av.time_base, LATE)
        return [lead] if lead.duration_s > SHORTEST_DROPOUT_S else []

    def _with_failures(self, gaps: list[Gap]) -> list[Gap]:
        """Where packets failed, the clock measures the loss if it can; else their own lengths do."""
        failed = dict(self.failed)
        gaps = [gap if failed.pop(gap.start_s, None) is None else gap._replace(cause=UNDECODABLE) for gap in gaps]
        self.cut |= failed.pop(self.spool.seconds, None) is not None
        stepped = {stamp.at_s for stamp in self.stamps} | {self.start_s}
        return gaps + [
            Gap(at_s, lost_s * (at_s in stepped or not self.stamps), UNDECODABLE) for at_s, lost_s in failed.items()
        ]

    def _own_length_s(self) -> float:
        """ASF gives each track the length of the longest. AVI counts a track's ticks as its frames."""
        ticks = {"asf": 0, "avi": self.stream.frames}.get(self.kind, self.stream.duration)
        return (ticks or 0) * self.tick

    def _promised_s(self) -> float | None:
        """Where the header says that the clock ends. None if FFmpeg only guessed, or read it off the timestamps."""
        if self.container.duration_estimation_method != "stream" or self.part.unfinished:
            return None
        if length_s := self._own_length_s():
            return length_s + (self.stream.start_time or 0) * self.tick
        length_s, start_s = ((n or 0) / av.time_base for n in (self.container.duration, self.container.start_time))
        return length_s + start_s * (self.kind == "flv") or None

    def _missing_s(self, promised_s: float | None, filled_s: float) -> float:
        """How far the track falls short of what the header promised."""
        if promised_s is None or self.kind == "ogg":  # whose length is that of what is left
            return 0.0
        held_s = self.spool.seconds - self.start_s + filled_s
        end_s = held_s + (self.stream.start_time or 0) * self.tick
        if self.stamps:
            # The header's length may have been taken from a wrong timestamp, so those count as well.
            stops = [*(stamp.at_s for stamp in self.stamps[1:]), self.spool.seconds]
            reached_s = max(stop_s + stamp.offset_s for stamp, stop_s in zip(self.stamps, stops, strict=True))
            end_s = max(reached_s, self.spool.seconds + self.stamps[0].offset_s)
        slack_s = SLACK_S + max(self.frame_s, 2 * self.tick)  # a coarse clock rounds both ends
        if not self._own_length_s() and not self.alone:
            end_s, slack_s = max([end_s, *self.other_ends_s.values()]), SHARED_SLACK_S
        return promised_s - end_s if promised_s - end_s > (0 if self.cut else slack_s) else 0.0
