"""One sound, in the forms that recorders leave it in."""

import io
import struct
from fractions import Fraction
from functools import cache

import av
import numpy as np
import soundfile
from scipy import signal

RATE = 48_000
FRAME = 960
NOISE = np.random.default_rng(0).standard_normal(6 * RATE)
SOUND = (0.3 * signal.sosfilt(signal.butter(6, [200, 2500], "band", fs=RATE, output="sos"), NOISE)).astype("f4")
PCM = np.round(SOUND * 2**15).astype("i2")
EXACT = PCM / 2**15


class Pipe(io.BytesIO):
    """A muxer cannot go back in it to mend a header."""

    def seekable(self):
        return False


@cache
def coded(kind, codec, start_s=0, stop_s=6, *, rate=RATE, layout="mono", piped=False, **options):
    file, width = Pipe() if piped else io.BytesIO(), av.AudioLayout(layout).nb_channels
    samples = signal.resample_poly(SOUND[start_s * RATE : stop_s * RATE], rate, RATE).astype("f4")
    with av.open(file, "w", kind, options=options) as container:
        stream = container.add_stream(codec, rate, layout=layout, bit_rate=96_000 * width)
        frame = av.AudioFrame.from_ndarray(np.tile(samples, (width, 1)), "fltp", layout)
        frame.rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def saved(kind, subtype, samples=SOUND, rate=RATE, **options):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=kind, **options)
    return file.getvalue()


def stamped(times_s, kept=slice(None), n_tracks=1):
    """Matroska with frames of 20 ms at the given times, whatever their order."""
    with av.open(file := io.BytesIO(), "w", "matroska") as container:
        streams = [container.add_stream("pcm_s16le", RATE, layout="mono") for _ in range(n_tracks)]
        for k in np.arange(len(times_s))[kept]:
            for stream in streams:
                packet = av.Packet(PCM[k * FRAME : (k + 1) * FRAME].tobytes())
                packet.stream, packet.time_base = stream, Fraction(1, 1000)
                packet.pts, packet.dts, packet.duration = round(1000 * times_s[k]), int(k), 20
                container.mux(packet)
    return file.getvalue()


def scratched(content, share=0.5, count=600):
    start = int(share * len(content))
    return content[:start] + b"\xa5" * count + content[start + count :]


def resized(wav, size):
    start = wav.index(b"data") + 8
    return b"RIFF" + struct.pack("<I", start - 8 + size) + wav[8 : start - 4] + struct.pack("<I", size) + wav[start:]


def lag(samples, at_s):
    """By how many samples the quarter second at this time is later than in the original."""
    start = round(at_s * RATE)
    return start - signal.correlate(SOUND, samples[start : start + RATE // 4], "valid").argmax()


def is_called_healthy(file):
    return not file.gaps and not any("damage" in warning or "cut off" in warning for warning in file.warnings)


EXACT_FORMATS = {
    "mp3": lambda a=0, b=6: coded("mp3", "libmp3lame", a, b),
    "vorbis": lambda a=0, b=6: saved("OGG", "VORBIS", SOUND[a * RATE : b * RATE], compression_level=0.2),
    "opus": lambda a=0, b=6: coded("ogg", "libopus", a, b),
    "flac": lambda a=0, b=6: coded("flac", "flac", a, b),
    "wav": lambda a=0, b=6: saved("WAV", "PCM_16", PCM[a * RATE : b * RATE]),
}


DAMAGEABLE = {
    **{name: EXACT_FORMATS[name] for name in ("mp3", "vorbis", "opus", "flac")},
    "m4a": lambda: coded("mp4", "aac"),
    "ac3": lambda: coded("ac3", "ac3"),
    "ts": lambda: coded("mpegts", "mp2"),
}
