"""A wrong header, a scratch or a lost end costs no more than it must."""

import sys

import numpy as np
import pytest

from sepkit.io.audio.files import open_audio
from tests.helpers import snr
from tests.io.audio.samples import DAMAGEABLE, EXACT, EXACT_FORMATS, PCM, RATE, coded, lag, resized, saved, scratched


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
