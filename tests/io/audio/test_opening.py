"""Which files are taken for audio, and what opening one may touch."""

import io
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save

from sepkit import InputError
from sepkit.io.audio.files import holds_audio, open_audio
from tests.io.audio.samples import (
    DAMAGEABLE,
    EXACT_FORMATS,
    SOUND,
    coded,
    resized,
)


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
    audio = [make() for make in (*DAMAGEABLE.values(), EXACT_FORMATS["wav"], lambda: coded("mpeg", "mp2"))]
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
