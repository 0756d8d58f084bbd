"""Healthy files of any format, alone or joined, are read to the sample."""

import io

import av
import numpy as np
import pytest
import soundfile

from tests.helpers import snr
from tests.io.audio.samples import (
    EXACT_FORMATS,
    NOISE,
    RATE,
    SOUND,
    coded,
    is_called_healthy,
    lag,
    saved,
)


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
