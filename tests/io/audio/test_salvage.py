"""Files as recorders leave them are read whole and on their own timeline."""

import io
import os
import struct
import subprocess
import sys
import zipfile
from fractions import Fraction
from functools import cache
from itertools import pairwise

import av
import numpy as np
import pytest
import soundfile
from PIL import Image
from safetensors.numpy import save
from scipy import signal

from sepkit import InputError
from sepkit.io.audio.files import holds_audio, open_audio
from tests.helpers import snr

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


@pytest.fixture
def read(tmp_path):
    def read(content, name="a.wav", **options):
        (tmp_path / name).write_bytes(content)
        with open_audio(tmp_path / name, **options) as file:
            whole = file.recording.read(0, file.recording.length).numpy()
            edges = np.linspace(0, file.recording.length, 24).astype(int)
            pieces = [file.recording.read(a, b) for a, b in pairwise(edges)]
            np.testing.assert_array_equal(np.concatenate(pieces, 1), whole)
            return whole[0] if len(whole) == 1 else whole, file

    return read


def is_called_healthy(file):
    return not file.gaps and not any("damage" in warning or "cut off" in warning for warning in file.warnings)


EXACT_FORMATS = {
    "mp3": lambda a=0, b=6: coded("mp3", "libmp3lame", a, b),
    "vorbis": lambda a=0, b=6: saved("OGG", "VORBIS", SOUND[a * RATE : b * RATE], compression_level=0.2),
    "opus": lambda a=0, b=6: coded("ogg", "libopus", a, b),
    "flac": lambda a=0, b=6: coded("flac", "flac", a, b),
    "wav": lambda a=0, b=6: saved("WAV", "PCM_16", PCM[a * RATE : b * RATE]),
}


@pytest.mark.parametrize(
    ("kind", "codec"),
    [("mp4", "aac"), ("caf", "alac"), ("wv", "wavpack"), ("ogg", "flac"), ("webm", "libopus"), ("mp3", "libmp3lame")],
)
def test_a_misnamed_file_is_read_to_the_sample(read, kind, codec):
    samples, file = read(coded(kind, codec))
    assert not file.warnings and not file.gaps and len(samples) == len(SOUND) and snr(SOUND, samples) > 15


@pytest.mark.parametrize(
    ("kind", "codec"),
    [
        ("mpegts", "mp2"),
        ("mpeg", "mp2"),
        ("flv", "aac"),
        ("adts", "aac"),
        ("ac3", "ac3"),
        ("mp3", "libmp3lame"),
        ("flac", "flac"),
        ("wav", "pcm_s16le"),
        ("webm", "libopus"),
        ("avi", "mp2"),
    ],
)
def test_a_streamed_file_is_whole_and_healthy(read, kind, codec):
    samples, file = read(coded(kind, codec, piped=True))
    assert not file.warnings and not file.gaps and 0 <= len(samples) - len(SOUND) < 2304
    assert 0 <= lag(samples, 0.5) == lag(samples, 5.5) < 1200


def test_a_streamed_mp3_is_read_past_the_length_that_its_first_frames_suggest(read):
    loud, quiet = (saved("MP3", None, x, bitrate_mode="VARIABLE") for x in (0.2 * NOISE[:RATE], SOUND))
    frames = [bytes(packet) for part in (loud, quiet) for packet in av.open(io.BytesIO(part)).demux() if packet.size]
    samples, file = read(b"".join(frames))
    assert is_called_healthy(file) and len(samples) == 1152 * len(frames) > 7 * RATE


def test_g722_in_wav_is_read(read):
    samples, file = read(coded("wav", "g722", rate=16_000))
    assert not file.warnings and snr(SOUND[::3][:-22], samples[22:]) > 20


@pytest.mark.parametrize(("kind", "subtype"), [("AU", "G721_32"), ("WAV", "NMS_ADPCM_32"), ("OGG", "VORBIS")])
def test_short_files_in_rare_codecs_agree_with_libsndfile(read, kind, subtype):
    content = saved(kind, subtype, SOUND[:12_001], 8000)
    samples, file = read(content)
    assert not file.warnings
    np.testing.assert_allclose(samples, soundfile.read(io.BytesIO(content), frames=20_000)[0], atol=1e-6)


def test_opus_keeps_the_rate_it_was_recorded_at(read):
    samples, file = read(content := saved("OGG", "OPUS", SOUND[:60_003:3], 16_000))
    assert file.recording.rate == 16_000 and snr(soundfile.read(io.BytesIO(content))[0], samples) > 25


@pytest.mark.parametrize("name", EXACT_FORMATS)
def test_joined_files_are_read_to_the_sample(read, name):
    tag = b"TAG" + b"title".ljust(125, b"\0") if name == "mp3" else b""
    samples, file = read(EXACT_FORMATS[name](0, 2) + tag + EXACT_FORMATS[name](2, 6) + tag)
    assert is_called_healthy(file) and "joined at 2.000 s" in file.warnings[0]
    assert len(samples) == len(SOUND) and snr(SOUND, samples) > 15


def test_joined_transport_streams_follow_each_other(read):
    samples, file = read(2 * coded("mpegts", "mp2"))
    assert is_called_healthy(file) and snr(*samples.reshape(2, -1)[:, 2000:]) > 60


def test_a_later_part_keeps_its_higher_rate_and_its_channels(read):
    pair = np.stack([SOUND, 0.2 * np.sin(2.5 * np.arange(len(SOUND)))])[:, 2 * RATE :]
    samples, file = read(saved("FLAC", "PCM_24", SOUND[: 2 * RATE : 3], 16_000) + saved("FLAC", "PCM_24", pair.T))
    assert file.recording.rate == RATE and is_called_healthy(file) and "2 channels at 48000 Hz" in file.warnings[-1]
    assert (
        snr(pair, samples[:, 2 * RATE :]) > 100
        and snr([SOUND[: 2 * RATE]] * np.ones((2, 1)), samples[:, : 2 * RATE]) > 40
    )


def test_a_stream_that_changes_format_is_read_on(read):
    samples, file = read(coded("adts", "aac", 0, 2, rate=32_000) + coded("adts", "aac", 2, 6, layout="stereo"))
    assert is_called_healthy(file) and len(samples) == 2 and lag(samples[0], 1) == 1536
    assert lag(samples[1], 5) == samples.shape[1] - len(SOUND) - -4 * RATE % 1024


@pytest.mark.parametrize("subtype", ["VORBIS", "OPUS"])
def test_surround_ogg_arrives_in_the_order_of_wav(read, subtype):
    hertz = np.array([400, 600, 800, 60, 1000, 1200])  # left, right, centre, bass, and the two behind
    tones = 0.2 * np.sin(2 * np.pi * np.arange(RATE)[:, None] * hertz[[0, 2, 1, 4, 5, 3]] / RATE)
    samples, _ = read(saved("OGG", subtype, tones))
    assert samples.shape == (6, RATE) and list(np.abs(np.fft.rfft(samples)).argmax(1)) == list(hertz)


@pytest.mark.parametrize("size", [0, 20_000])
@pytest.mark.parametrize("trailer", [b"", b"LIST\x04\0\0\0INFO"])
def test_samples_past_a_stale_header_are_read(read, size, trailer):
    samples, file = read(resized(EXACT_FORMATS["wav"](), size) + trailer)
    assert np.array_equal(samples, EXACT) and not file.gaps and "holds 6.000 s" in file.warnings[0]


def test_compressed_samples_past_a_stale_header_are_read(read):
    content = coded("wav", "g722", rate=16_000)
    samples, file = read(resized(content, 1000))
    assert file.warnings and np.array_equal(samples, read(content)[0])


@pytest.mark.skipif(sys.platform == "win32", reason="needs sparse files")
def test_a_size_that_wrapped_at_4_gb_is_unwrapped(tmp_path):
    wav = EXACT_FORMATS["wav"]()
    with (tmp_path / "a.wav").open("wb") as file:
        file.write(wav[:44])
        file.seek(44 + 2**32)
        file.write(wav[44:] + b"note\x02\0\0\0ab")
    with open_audio(tmp_path / "a.wav") as file:
        assert file.recording.length == 2**31 + len(PCM)
        assert np.array_equal(file.recording.read(2**31, file.recording.length)[0], EXACT)


@pytest.mark.parametrize(
    "trailer",
    [
        b"LIST\x04\0\0\0INFO",
        b"iXML\x03\0\0\0<a>\0cue \x04\0\0\0\0\0\0\0",
        b"id3 \xff\0\0\0ID3 and no more",
        b"mine\x08\0\0\0whatever",
        b"TAG" + b"title".ljust(125, b"\0"),
        bytes(468),
    ],
)
def test_what_follows_a_correct_data_chunk_is_not_audio(read, trailer):
    samples, file = read(EXACT_FORMATS["wav"]() + trailer)
    assert not file.warnings and np.array_equal(samples, EXACT)


DAMAGEABLE = {
    **{name: EXACT_FORMATS[name] for name in ("mp3", "vorbis", "opus", "flac")},
    "m4a": lambda: coded("mp4", "aac"),
    "ac3": lambda: coded("ac3", "ac3"),
    "ts": lambda: coded("mpegts", "mp2"),
}


@pytest.mark.parametrize(
    ("name", "share"), [*((name, 0.5) for name in DAMAGEABLE), ("opus", 0.05), ("opus", 0.9), ("vorbis", 0.12)]
)
def test_damage_costs_only_its_own_stretch(read, name, share):
    clean, _ = read(DAMAGEABLE[name]())
    samples, file = read(scratched(DAMAGEABLE[name](), share))
    start_s, stop_s = file.gaps[0].start_s, file.gaps[-1].start_s + file.gaps[-1].duration_s
    assert "damaged" in file.warnings[0] and f"{start_s:.3f} s" in file.warnings[0] and stop_s - start_s < 1.3
    assert all(not samples[round(a * RATE) : round((a + n) * RATE)].any() for a, n, _ in file.gaps)
    intact = np.abs(np.arange(len(clean)) / RATE - (start_s + stop_s) / 2) > (stop_s - start_s) / 2 + 0.2
    assert 0 <= len(samples) - len(clean) < 1152 and snr(clean[intact], samples[: len(clean)][intact]) > 20


def test_bytes_lost_from_bare_aac_are_filled_by_estimate(read):
    samples, file = read(scratched(coded("adts", "aac"), count=6000))
    assert sum(gap.duration_s for gap in file.gaps) == pytest.approx(0.5, abs=0.1)
    assert abs(lag(samples, 5) - lag(samples, 1)) <= 2048


CUTTABLE = {
    **EXACT_FORMATS,
    **{kind: lambda kind=kind: saved(kind, "PCM_16") for kind in ("RF64", "W64", "AIFF", "AU", "CAF", "NIST")},
    **{name: DAMAGEABLE[name] for name in ("ac3", "ts")},
    "webm": lambda: coded("webm", "libopus"),
    "live webm": lambda: coded("webm", "libopus", piped=True),
    "streamed mp3": lambda: coded("mp3", "libmp3lame", piped=True),
    "avi": lambda: coded("avi", "mp2"),
    "mpg": lambda: coded("mpeg", "mp2"),
}


@pytest.mark.parametrize("name", CUTTABLE)
def test_a_cut_off_file_says_where_it_ends(read, name):
    content = CUTTABLE[name]()
    samples, file = read(content[: len(content) // 2 + 50])
    (gap,) = file.gaps
    assert gap.cause == "cut off" and gap.start_s == file.recording.seconds and "cut off" in file.warnings[0]
    assert gap.duration_s == 0 or gap.start_s + gap.duration_s == pytest.approx(6, abs=0.02)
    assert 1.9 < gap.start_s < 3.1 and snr(read(content)[0][: len(samples) - 2000], samples[:-2000]) > 60


TIMES = 0.02 * np.arange(300)
JITTER = 0.008 + np.random.default_rng(1).uniform(-0.008, 0.008, 300)


@pytest.mark.parametrize(
    "times_s",
    [
        TIMES + 180 * (np.arange(300) == 100),
        TIMES + 180 * (np.arange(300) // 100 == 1),
        TIMES + 0.1 * (np.arange(300) == 100),
        TIMES + 0.128 * (np.arange(300) // 100 == 1),
        TIMES - 1 * (np.arange(300) == 100),
        TIMES + 180 * (np.arange(300) == 0),
        TIMES + 180 * (np.arange(300) == 299),
        1.03 * TIMES,
        0.99 * TIMES,
        TIMES + JITTER,
        TIMES + 5000,
    ],
    ids=["flip", "cluster", "nudge", "nudged cluster", "back", "first", "last", "fast", "slow", "jitter", "offset"],
)
def test_wrong_timestamps_move_no_sample(read, times_s):
    samples, file = read(stamped(times_s))
    assert is_called_healthy(file) and np.array_equal(samples, EXACT)


def test_every_dropout_is_filled_and_listed(read):
    lost = [50, 51, 100, 105, 106, *range(150, 250), 280]
    samples, file = read(stamped(TIMES, np.delete(np.arange(300), lost)))
    expected = EXACT.reshape(300, -1).copy()
    expected[lost] = 0
    assert np.array_equal(samples, expected.ravel()) and "at 1.000 s" in file.warnings[0]
    assert [gap[:2] for gap in file.gaps] == [(1, 0.04), (2, 0.02), (2.1, 0.04), (3, 2), (5.6, 0.02)]


@pytest.mark.parametrize("times_s", [TIMES + JITTER, 1.002 * TIMES])
def test_a_dropout_is_found_under_a_poor_clock(read, times_s):
    (gap,) = read(stamped(times_s, np.delete(np.arange(300), [150, 151])))[1].gaps
    assert gap.start_s == 3 and gap.duration_s == pytest.approx(0.04, abs=0.004)


@pytest.mark.parametrize("leap_s", [500, 10**6])
def test_absurd_timestamps_do_not_make_an_absurd_recording(tmp_path, leap_s):
    (tmp_path / "a.mka").write_bytes(stamped(TIMES + leap_s * (np.arange(300) // 30)))
    with open_audio(tmp_path / "a.mka") as file:
        assert file.recording.seconds < 700 and len(file.gaps) == 9 and "too far" in " ".join(file.warnings)


def test_a_file_with_several_tracks_says_so(read):
    _, file = read(stamped(TIMES, n_tracks=3), track=1)
    assert file.warnings == ["the file has 3 audio tracks, counted from 0; only track 1 was read"]


@pytest.mark.parametrize(
    "playlist",
    ["ffconcat version 1.0\nfile real.ts\n", "#EXTM3U\n#EXT-X-TARGETDURATION:6\n#EXTINF:6,\nreal.ts\n#EXT-X-ENDLIST\n"],
)
def test_playlists_are_not_followed(read, tmp_path, monkeypatch, playlist):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "real.ts").write_bytes(coded("mpegts", "mp2"))
    with pytest.raises(InputError, match="cannot be read"):
        read(playlist.encode(), "a.m3u8")


@pytest.mark.skipif(sys.platform == "win32", reason="needs FIFOs")
def test_only_regular_files_are_opened(tmp_path):
    os.mkfifo(tmp_path / "a.wav")
    for path in (tmp_path / "a.wav", tmp_path):
        with pytest.raises(InputError, match="regular file"), open_audio(path):
            pass


def test_audio_is_told_from_other_files_by_content(tmp_path, capfd):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as zipped:
        zipped.writestr("a.ts", coded("mpegts", "mp2"))
    Image.new("RGB", (32, 32)).save(image := io.BytesIO(), "BMP")
    others = [b"", b"a,b\n1,2\n" * 999, b"%PDF-1.4\n\0", archive.getvalue(), image.getvalue(), save({"a": SOUND})]
    others += [np.random.default_rng(0).bytes(300_000), bytes(9999), SOUND.tobytes()]
    audio = [make() for make in (*DAMAGEABLE.values(), CUTTABLE["wav"], CUTTABLE["mpg"])]
    for content in others + audio:
        (tmp_path / "a.bin").write_bytes(content)
        assert holds_audio(tmp_path / "a.bin") == (content in audio)
    (tmp_path / "broken.WaV").write_bytes(b"")
    assert holds_audio(tmp_path / "broken.WaV") and capfd.readouterr() == ("", "")


def test_plain_samples_need_neither_pyav_nor_a_copy(tmp_path):
    (tmp_path / "a.mp3").write_bytes(resized(EXACT_FORMATS["wav"](), 0))
    script = (
        "import pathlib, sys, tempfile; from sepkit.io.audio.files import open_audio; tempfile.TemporaryFile = None\n"
        "with open_audio(pathlib.Path(sys.argv[1])) as file: file.recording.read(0, 9)\n"
        "assert 'av' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "a.mp3"], check=True)
