"""Encode a track as the original was, so that each sample is played when it was before."""

import math
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from fractions import Fraction
from io import BytesIO
from typing import IO

import av
import numpy as np
import soundfile
from av.container import OutputContainer
from av.stream import Stream

from sepkit.dsp.framing import fast_size
from sepkit.io.audio.timeline import ROUNDING_S
from sepkit.io.export.original import Original
from sepkit.io.export.track import Track

ENCODERS = {"mp3": "libmp3lame", "opus": "libopus", "adpcm_g722": "g722", "adpcm_g726": "g726"}
"""Where the codec's own name is not that of its best encoder."""
FORMATS = ("flt", "s32", "s16", "dbl", "u8")
MP3_KBITS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 192, 224, 256, 320)
OPUS_MOST = 256_000
"""Bits a second for each channel."""
PROBE_S, MOST_DELAY = 1.0, 4096
VORBIS_ORDER = {
    3: [0, 2, 1],
    5: [0, 2, 1, 3, 4],
    6: [0, 2, 1, 4, 5, 3],
    7: [0, 2, 1, 5, 6, 4, 3],
    8: [0, 2, 1, 6, 7, 4, 5, 3],
}
VORBIS_TRIAL_S, VORBIS_TRIALS = 10, 5


@dataclass(frozen=True)
class Encoding:
    """A container and a codec to try. `bits` is the depth of integer samples."""

    muxer: str
    codec: str
    layout: str
    bits: int | None

    def add_to(
        self, output: OutputContainer, original: Original, track: Track, stack: ExitStack
    ) -> tuple[Stream, Iterator[av.Packet]]:
        """A stream, and its packets, which are encoded as they are asked for."""
        if self.codec == "vorbis":
            return _vorbis(output, original, track, stack)
        rate = track.whole.rate
        encoder = _Encoder.of(self, output, original, rate, round(original.first_s * rate))
        delay = 0
        if not encoder.stream.codec_context.codec.lossless:
            delay, stamp = self._trial(original, track, encoder.first, late=False)
            if delay > 0 and self._trial(original, track, encoder.first, late=True)[0] == delay:
                # The container cannot tell a player to skip the encoder's lead-in, so the audio is fed earlier.
                encoder = replace(encoder, late=True)
            elif delay > 0:
                delay = 0
            elif not original.alone and ROUNDING_S * rate < stamp - encoder.first <= MOST_DELAY:
                # Windows Media's decoder drops the lead-in by itself, and stamps what follows late.
                encoder = replace(encoder, first=2 * encoder.first - stamp)
        blocks = track.blocks(original.first + delay, track.whole.length, encoder.bits)
        return encoder.stream, encoder.packets(blocks)

    def _trial(self, original: Original, track: Track, first: int, *, late: bool) -> tuple[int, int]:
        """By how many samples a sweep comes back late from a file of this kind, and the first one's timestamp."""
        rate, buffer = track.whole.rate, BytesIO()
        time = np.arange(max(4 * MOST_DELAY, round(PROBE_S * rate))) / rate
        sweep = 0.25 * np.cos(2 * np.pi * time * (100 + (min(3000, 0.3 * rate) - 100) * time / time[-1] / 2))
        with av.open(buffer, "w", self.muxer) as output:
            encoder = replace(_Encoder.of(self, output, original, rate, first), late=late)
            samples = np.repeat(sweep[:, None], track.whole.n_channels, 1)
            output.mux(
                list(encoder.packets([(samples * 2**31).astype("i4") if encoder.bits else samples.astype("f4")]))
            )
        buffer.seek(0)
        with av.open(buffer, "r") as written:
            converter, frames = av.AudioResampler("fltp", rate=rate), list(written.decode(audio=0))
            heard = np.concatenate([x.to_ndarray()[0] for frame in frames for x in converter.resample(frame)])
        size = fast_size(max(len(heard), len(sweep)) + MOST_DELAY)
        match = np.fft.irfft(np.fft.rfft(heard, size) * np.fft.rfft(sweep, size).conj(), size)
        match = np.roll(match, MOST_DELAY)[: 2 * MOST_DELAY]
        return int(match.argmax()) - MOST_DELAY, round((frames[0].time or 0) * rate)


@dataclass(frozen=True)
class _Encoder:
    """`first` is the first sample's timestamp; with `late`, that of the encoder's own `lead_in`."""

    stream: av.AudioStream
    bits: int | None
    first: int
    lead_in: int
    late: bool = False

    @classmethod
    def of(cls, how: Encoding, output: OutputContainer, original: Original, rate: int, first: int) -> _Encoder:
        stream = output.add_stream(ENCODERS.get(how.codec, how.codec), rate, layout=how.layout)
        assert isinstance(stream, av.AudioStream)
        context = stream.codec_context
        offered = {x.packed.name: x for x in context.codec.audio_formats or ()}
        wanted = [] if not how.bits else ["u8"] if how.bits == 8 and "u8" in offered else ["s16"] * (how.bits <= 16)
        context.format = form = offered[next(x for x in (*wanted, *FORMATS[bool(how.bits) :], "flt") if x in offered)]
        bits = min(how.bits or 32, form.bits) if form.name[0] in "su" else None
        if context.codec.lossless:
            context.bits_per_raw_sample = 0 if not bits or bits in (8, 16) else 24 if bits <= 24 else bits
            context.options = {"strict": "experimental"} if how.codec == "flac" and bits == 32 else {}
        else:
            most = OPUS_MOST * context.channels if how.codec == "opus" else math.inf
            context.bit_rate = int(min(original.bit_rate, most))
            varies = how.codec == "mp3" and original.bit_rate / 1000 not in MP3_KBITS
            context.options = {"abr": "1"} if varies else {}
        context.time_base = Fraction(1, rate)
        context.open()
        lead_in = context.initial_padding
        if how.muxer == "matroska" and how.codec != "opus" and not original.lead_in:
            context.initial_padding = 0  # older players ignore it, so it is stated only where it was before
        return cls(stream, bits, first, lead_in)

    def packets(self, blocks: Iterable[np.ndarray]) -> Iterator[av.Packet]:
        context = self.stream.codec_context
        self.stream.container.start_encoding()  # type: ignore[attr-defined]
        pts = self.first + self.late * self.lead_in
        for samples in blocks:
            frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "s32" if self.bits else "flt", context.layout)
            frame.rate, frame.pts, frame.time_base = context.rate, pts, Fraction(1, context.rate)
            pts += len(samples)
            yield from map(self._with_whole_lead_in, self.stream.encode(frame))
        yield from map(self._with_whole_lead_in, self.stream.encode(None))

    def _with_whole_lead_in(self, packet: av.Packet) -> av.Packet:
        """An MP3's header is given the first packet's share of the lead-in, which at low rates is only half."""
        first = packet.pts == self.first - self.lead_in and self.stream.container.format.name == "mp3"
        if first and packet.has_sidedata("skip_samples"):
            skip = packet.get_sidedata("skip_samples")
            skip.update(self.lead_in.to_bytes(4, "little") + bytes(skip)[4:])
            packet.set_sidedata(skip)
        return packet


def _write_vorbis(file: IO[bytes], track: Track, start: int, stop: int, compression: float) -> None:
    rate, n_channels = track.whole.rate, track.whole.n_channels
    with soundfile.SoundFile(file, "w", rate, n_channels, "VORBIS", format="OGG", compression_level=compression) as ogg:
        for samples in track.blocks(start, stop):
            ogg.write(samples[:, VORBIS_ORDER.get(n_channels, slice(None))])


def _vorbis(
    output: OutputContainer, original: Original, track: Track, stack: ExitStack
) -> tuple[Stream, Iterator[av.Packet]]:
    """PyAV has only FFmpeg's experimental encoder, and libsndfile the real one, which is set by quality alone."""
    length, rate, low, high = track.whole.length, track.whole.rate, 0.0, 1.0
    count = min(length, VORBIS_TRIAL_S * rate)
    for _ in range(VORBIS_TRIALS):
        _write_vorbis(
            trial := BytesIO(), track, (length - count) // 2, (length + count) // 2, middle := (low + high) / 2
        )
        low, high = (middle, high) if 8 * len(trial.getvalue()) * rate / count > original.bit_rate else (low, middle)
    file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    _write_vorbis(file, track, original.first, length, low)
    file.seek(0)
    ogg = stack.enter_context(av.open(file, "r", "ogg"))
    stream, first = output.add_stream_from_template(ogg.streams.audio[0], opaque=True), round(original.first_s * rate)

    def packets() -> Iterator[av.Packet]:
        pts, stop = None, first + length - original.first
        for packet in (x for x in ogg.demux() if x.size):
            # The first packet gives no samples, and the last only those up to the end.
            pts = first - (packet.duration or 0) if pts is None else pts
            packet.stream, packet.pts, packet.dts = stream, pts, pts
            packet.duration = max(1, min(packet.duration or 0, stop - pts))
            pts += packet.duration
            yield packet

    return stream, packets()
