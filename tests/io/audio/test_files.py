from contextlib import closing

import av
import numpy as np
import pytest
import soundfile
import torch
from scipy.io import wavfile

from sepkit import InputError
from sepkit.io.audio import StemWriter, open_audio, stems
from tests.helpers import snr, write

TONES = 0.4 * np.sin(np.arange(64_000) * np.array([[0.05], [0.11]]), dtype="f4")


def whole(path, **options):
    with open_audio(path, **options) as file:
        return file.recording.read(0, file.recording.length), file.recording.rate, file.warnings


def write_container(path, codec, tracks, late_s=0):
    with av.open(path, "w") as container:
        container.metadata["title"] = "Cafe"
        streams = [container.add_stream(codec, 32_000, layout="mono", bit_rate=96_000) for _ in tracks]
        for k, (stream, samples) in enumerate(zip(streams, tracks, strict=True)):
            frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
            frame.rate, frame.pts = 32_000, 32_000 * late_s * k
            container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


@pytest.mark.parametrize(
    ("name", "subtype", "least_db"),
    [
        ("a.WAV", "PCM_U8", 30),
        ("a.wav", "DOUBLE", 100),
        ("a.wav", "IMA_ADPCM", 25),
        ("a.flac", "PCM_24", 100),
        ("a.aiff", "PCM_16", 70),
        ("a.ogg", "VORBIS", 20),
        ("a.mp3", "MPEG_LAYER_III", 20),
    ],
)
def test_what_soundfile_writes_is_read(tmp_path, name, subtype, least_db):
    samples, rate, warnings = whole(write(tmp_path / name, TONES, 32_000, subtype))
    assert rate == 32_000 and not warnings and snr(TONES, samples[:, :64_000]) > least_db


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.m4a", "aac"),
        ("a.MP4", "aac"),
        ("a.mov", "pcm_s24be"),
        ("a.mkv", "flac"),
        ("a.aac", "aac"),
        ("a.wma", "wmav2"),
    ],
)
def test_containers_are_read(tmp_path, name, codec):
    samples, rate, warnings = whole(write_container(tmp_path / name, codec, TONES[:1]))
    assert rate == 32_000 and not warnings and samples.shape[1] == pytest.approx(64_000, abs=4096)
    assert np.abs(np.fft.rfft(samples[0], 2**16)).argmax() == pytest.approx(0.05 / (2 * np.pi) * 2**16, abs=1)


@pytest.mark.parametrize(("name", "codec"), [("a.m4a", "aac"), ("a.mkv", "flac")])
def test_a_title_that_is_not_utf8_does_no_harm(tmp_path, name, codec):
    path = write_container(tmp_path / name, codec, TONES[:1])
    clean, data = whole(path)[0], path.read_bytes()
    path.write_bytes(data.replace(b"Cafe", "Café".encode("latin-1")))
    assert b"Cafe" in data and torch.equal(whole(path)[0], clean)


def test_a_chosen_track_keeps_its_place_on_the_timeline(tmp_path):
    path = write_container(tmp_path / "two.mkv", "flac", TONES, late_s=1)
    assert snr(np.pad(TONES[1], (32_000, 0)), whole(path, track=1)[0][0]) > 60
    with pytest.raises(InputError, match="2 audio tracks"):
        whole(path, track=2)


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mkv"])
def test_a_truncated_recording_gives_what_it_holds_with_a_warning(tmp_path, name):
    path, noise = tmp_path / name, np.random.default_rng(0).uniform(-0.5, 0.5, 200_000).astype("f4")
    write_container(path, "flac", [noise]) if name == "a.mkv" else write(path, noise, 32_000, "PCM_16")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    samples, _, warnings = whole(path)
    assert warnings and 80_000 < samples.shape[1] <= 100_000 and snr(noise[: samples.shape[1]], samples[0]) > 60


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.wav", b"", "empty"),
        ("a.wav", b"RIFF" + bytes(40), "cannot be read"),
        ("a.mp4", b"not a film", "cannot be read"),
    ],
)
def test_undecodable_files_are_refused(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=words):
        whole(tmp_path / name)


@pytest.mark.parametrize(("limit", "kind"), [(stems.LARGEST_WAV, "WAV"), (1000, "RF64")])
def test_stems_are_unclipped_floats_and_become_rf64_past_the_limit(tmp_path, monkeypatch, limit, kind):
    monkeypatch.setattr(stems, "LARGEST_WAV", limit)
    samples = 100 * torch.randn(3, 500)
    with closing(StemWriter(tmp_path / "a.wav", 8000, 3, 500)) as writer:
        for part in samples.split(200, 1):
            writer.write(part)
    assert soundfile.info(tmp_path / "a.wav").format == kind and not whole(tmp_path / "a.wav")[2]
    np.testing.assert_array_equal(wavfile.read(tmp_path / "a.wav")[1].T, samples)
