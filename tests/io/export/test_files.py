"""An export is the input again, but for its samples."""

import struct
from fractions import Fraction
from io import BytesIO
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
from PIL import Image
from scipy.signal import butter, correlate, lfilter

from sepkit.dsp.recording import Recording
from sepkit.io.audio import open_audio
from sepkit.io.export import Track, encoding, export, tags
from tests.helpers import snr, write

RATE, COVER = 48_000, av.stream.Disposition.attached_pic
NOISE = (0.4 * lfilter(*butter(4, 0.05), np.random.default_rng(0).normal(size=(2, RATE)))).astype("f4")
NOISE *= np.clip(np.arange(RATE) / 2400 - 1, 0, 1, dtype="f4")


def jpeg():
    Image.new("RGB", (16, 16), "red").save(picture := BytesIO(), "jpeg")
    return picture.getvalue()


def media(
    path, codecs, *, audio=NOISE, rate=RATE, video=None, tag=None, late_s=0.0, cover=False, options=None, **metadata
):
    """A file with an audio track for each codec, and perhaps a picture or a cover."""
    layout = "stereo" if len(audio) == 2 else "mono"
    with av.open(path, "w", container_options=options) as file:
        file.metadata.update({"title": "Tür 3"} | metadata)
        picture = video and file.add_stream(video, 25, width=32, height=32, pix_fmt="yuv420p")
        if tag:
            picture.codec_context.codec_tag = tag
        tracks = [file.add_stream(codec, rate, layout=layout, bit_rate=64_000 * len(audio)) for codec in codecs]
        if cover:
            art = file.add_stream("mjpeg", width=16, height=16, pix_fmt="yuvj420p")
            art.disposition = COVER
            (packet := av.Packet(jpeg())).stream, packet.pts, packet.dts = art, 0, 0
            file.mux(packet)
        for k in range(25 * bool(video)):
            frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), 9 * k, "u1"), "rgb24")
            frame.pts, frame.time_base = k, Fraction(1, 25)
            file.mux(picture.encode(frame))
        file.mux(picture.encode(None) if video else [])
        for track in tracks:
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(audio), "fltp", layout)
            frame.rate, frame.pts = rate, round(late_s * rate)
            file.mux([*track.encode(frame), *track.encode(None)])
    return Path(path)


def exported(path, number=0, gain=-0.5):
    """Export the file's own audio times a gain. Returns the new file, its warnings, and the SNR with no shift."""
    with open_audio(path, track=number) as file:
        wanted = gain * file.recording.read(0, file.recording.length)
        track = Track(file.recording, Recording.of(wanted, file.recording.rate))
        new, warnings = export(path, path.parent / "export", track, number, file.gaps)
    with open_audio(new, track=number) as file:
        heard = file.recording.read(0, file.recording.length)
    assert correlate(heard[0], wanted[0]).argmax() == wanted.shape[1] - 1
    assert 0 <= heard.shape[1] - wanted.shape[1] <= 1152
    return new, warnings, snr(wanted, heard[:, : wanted.shape[1]])


def contents(path, number=0):
    """The container, the streams and the tags; and every other stream's packets, timed from the track's start."""
    with av.open(path) as file:
        start_s = next(file.decode(audio=number)).time
    with av.open(path) as file:
        form = [(x.type, x.codec_context and x.codec_context.name, int(x.disposition)) for x in file.streams]
        own = file.streams.audio[number]
        form += [file.format.name, own.codec_context.rate, own.codec_context.layout.nb_channels, tags.all_tags(file)]
        others = [x for x in file.demux() if x.size and x.stream_index != own.index]
        others.sort(key=lambda packet: packet.stream_index)
        timed = [x for x in others if x.pts is not None and not x.stream.disposition & COVER]
        return form, [bytes(x) for x in others], [float(x.pts * x.time_base) - start_s for x in timed]


@pytest.mark.parametrize(
    ("name", "codecs", "options", "least_db"),
    [
        ("a.flac", ["flac"], {"cover": True}, 70),
        ("a.mp3", ["libmp3lame"], {"cover": True}, 20),
        ("a.mp3", ["libmp3lame"], {"rate": 16_000, "audio": NOISE[:1, 9000:]}, 20),
        ("a.mp4", ["aac"], {"cover": True}, 20),
        ("a.m4a", ["alac"], {}, 70),
        ("a.aac", ["aac"], {}, 20),
        ("a.opus", ["libopus"], {"METADATA_BLOCK_PICTURE": tags.picture_comment(jpeg(), "image/jpeg")}, 15),
        ("a.mp4", ["aac"], {"video": "mpeg4", "late_s": 0.3003, "timecode": "01:00:00:00"}, 20),
        ("a.mov", ["pcm_s24le"], {"video": "mpeg4", "make": "Acme", "options": {"movflags": "use_metadata_tags"}}, 110),
        ("a.mkv", ["flac", "aac"], {"video": "mpeg4", "late_s": 0.3}, 20),
        ("a.webm", ["libopus"], {"video": "libvpx"}, 15),
        ("a.ts", ["aac", "ac3"], {"video": "mpeg2video", "late_s": 0.3}, 20),
        ("a.wmv", ["wmav2"], {"video": "wmv2"}, 20),
    ],
)
def test_streams_tags_and_sync_are_kept(tmp_path, name, codecs, options, least_db):
    path, number = media(tmp_path / name, codecs, **options), len(codecs) - 1
    new, warnings, quality = exported(path, number)
    assert new.name == name and not warnings and quality > least_db
    before, after = contents(path, number), contents(new, number)
    assert after[:2] == before[:2] and after[2] == pytest.approx(before[2], abs=1 / RATE)
    assert new.stat().st_size == pytest.approx(path.stat().st_size, rel=0.3)


@pytest.mark.parametrize(("name", "codec", "tag"), [("a.avi", "mpeg4", "XVID"), ("a.mov", "mpeg2video", "xdv2")])
def test_the_pictures_codec_tag_is_kept(tmp_path, name, codec, tag):
    with av.open(exported(media(tmp_path / name, ["pcm_s16le"], video=codec, tag=tag))[0]) as file:
        assert file.streams.video[0].codec_context.codec_tag == tag


def test_vorbis_stays_vorbis(tmp_path):
    new, warnings, quality = exported(write(tmp_path / "a.ogg", NOISE, RATE, "VORBIS"))
    assert (
        not warnings and quality > 15 and (soundfile.info(new).subtype, soundfile.info(new).frames) == ("VORBIS", RATE)
    )


@pytest.mark.parametrize(
    ("name", "subtype", "options", "least_db"),
    [
        ("a.wav", "PCM_U8", {}, 20),
        ("a.wav", "PCM_24", {"endian": "BIG"}, 110),
        ("a.wav", "PCM_32", {"format": "RF64"}, 130),
        ("a.wav", "DOUBLE", {}, 130),
        ("a.aiff", "PCM_16", {}, 65),
        ("a.caf", "PCM_24", {"endian": "LITTLE"}, 110),
        ("a.au", "ULAW", {}, 30),
    ],
)
def test_plain_samples_keep_their_depth(tmp_path, name, subtype, options, least_db):
    soundfile.write(path := tmp_path / name, NOISE.T, RATE, subtype, **options)
    new, warnings, quality = exported(path)
    assert not warnings and quality > least_db and new.stat().st_size == path.stat().st_size
    assert soundfile.info(new).subtype == subtype


def broadcast_wav(path, samples, rate, since_midnight):
    """With bext before the samples, and iXML after them."""
    body = write(path, samples, rate, "PCM_24").read_bytes()[8:]
    bext = (b"take 4".ljust(338, b"\0") + struct.pack("<Q", since_midnight)).ljust(602, b"\0")
    body = b"WAVEbext" + struct.pack("<I", 602) + bext + body[4:] + b"iXML" + struct.pack("<I", 10) + b"<BWFXML/> "
    Path(path).write_bytes(b"RIFF" + struct.pack("<I", len(body)) + body)
    return Path(path)


def test_a_broadcast_wav_keeps_every_byte_but_its_samples(tmp_path):
    old = (path := broadcast_wav(tmp_path / "a.wav", NOISE, RATE, 5)).read_bytes()
    new, start = exported(path)[0].read_bytes(), old.index(b"data") + 8
    assert (new[:start], new[-18:]) == (old[:start], old[-18:]) and new != old


def test_a_header_with_no_size_is_mended(tmp_path):
    old = (path := write(tmp_path / "a.wav", NOISE, RATE, "PCM_16")).read_bytes()
    path.write_bytes(old[:40] + bytes(4) + old[44:])
    assert exported(path)[0].read_bytes()[:44] == old[:44]


@pytest.mark.parametrize("name", ["a.wav", "a.flac"])
def test_clipping_is_told_and_does_not_wrap_around(tmp_path, name):
    _, warnings, quality = exported(write(tmp_path / name, NOISE, RATE, "PCM_16"), gain=1.2 / np.abs(NOISE).max())
    assert quality > 30 and len(warnings) == 1 and "by up to 1.58 dB, and were clipped" in warnings[0]


def test_tags_that_ffmpeg_does_not_know_survive_in_an_mp3(tmp_path):
    path = media(tmp_path / "a.mp3", ["libmp3lame"], options={"id3v2_version": "0"})
    frame = b"POPM" + struct.pack(">IH", 5, 0) + b"me\0\xff\x01"
    head, tail = b"ID3\3\0\0" + struct.pack(">I", len(frame)) + frame, b"TAGold title".ljust(128, b"\0")
    path.write_bytes(head + path.read_bytes() + tail)
    new = exported(path)[0].read_bytes()
    assert new.startswith(head + b"\xff") and new.endswith(tail)


@pytest.mark.parametrize(
    ("name", "video", "wanted", "codec"),
    [
        ("a.mp4", "mpeg4", "a.mp4", "alac"),
        ("a.ts", "mpeg2video", "a.ts.mkv", "flac"),
        ("a.aac", None, "a.aac.wav", "pcm_f32le"),
    ],
)
def test_with_no_encoder_a_lossless_one_is_used_and_named(tmp_path, monkeypatch, name, video, wanted, codec):
    path = media(tmp_path / name, ["aac"], video=video)
    monkeypatch.setitem(encoding.ENCODERS, "aac", "absent")
    new, warnings, quality = exported(path)
    assert [x.name for x in new.parent.iterdir()] == [wanted] and quality > 100 and "lossless" in warnings[-1]
    form, packets, _ = contents(new)
    assert form[bool(video)][1] == codec and len(packets) == 25 * bool(video)
