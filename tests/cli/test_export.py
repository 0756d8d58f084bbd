from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import torch

from sepkit.io.audio.timecode import timecode_s
from tests.helpers import RATE, read, run, snr, summary, voice, write
from tests.io.export.test_files import broadcast_wav, media

MIX, RESULT = ("input=mix.wav", "known=known", "end=1.2"), Path("separated/mix")


def since_midnight(path):
    with av.open(path) as file:
        return int(file.metadata["time_reference"])


def test_a_range_is_cleaned_within_the_whole_file_and_the_stems_know_their_place(case):
    audio = read(broadcast_wav("take.wav", 0.1 * case.mixture, RATE, 10**9))
    assert not run("separate", "input=take.wav", "known=known", "export=true", "start=1", "end=2")
    facts, new = summary("separated/take"), read("separated/take/export/take.wav")
    assert "export/take.wav" in facts["files"] and "not cleaned" in facts["warnings"][-1]
    assert np.array_equal(new[:RATE], audio[:RATE]) and np.array_equal(new[2 * RATE :], audio[2 * RATE :])
    assert snr(read("separated/take/background.wav"), new[RATE : 2 * RATE]) > 90
    assert since_midnight("separated/take/known.wav") == 10**9 + RATE


def test_a_videos_timecode_goes_to_the_stems(case):
    media(
        "clip.mov",
        ["pcm_s16le"],
        audio=0.1 * case.mixture[None].numpy(),
        rate=RATE,
        video="mpeg4",
        timecode="10:00:00:05",
    )
    assert not run("separate", "input=clip.mov", "known=known", "end=1")
    assert since_midnight("separated/clip/background.wav") == 36_000.2 * RATE


def test_drop_frame_timecode_keeps_to_the_clock():
    rate = Fraction(30_000, 1001)
    assert timecode_s("00:01:00;02", rate) == 1800 / rate and timecode_s("01:00:00;00", rate) == 107_892 / rate


def test_an_export_is_kept_replaced_and_spared_as_the_stems_are(case):
    assert not run("separate", *MIX) and "overwrite=true" in run("separate", *MIX, "export=true")
    assert not run("separate", *MIX, "export=true", "overwrite=true") and not run("separate", *MIX, "export=true")
    assert not run("separate", *MIX, "export=known", "overwrite=true") and not list(RESULT.glob("earlier*"))
    assert np.array_equal(read(RESULT / "export/mix.wav"), np.pad(read(RESULT / "known.wav"), (0, 28_800)))
    (RESULT / "export/mine.txt").write_text("mine")
    assert "export/mine.txt" in run("separate", *MIX, "overwrite=true")
    (RESULT / "export/mine.txt").rename(RESULT / "export/mix.wav")
    assert "changed or cut-off export/mix.wav" in run("separate", *MIX, "export=known")
    assert not run("separate", *MIX, "overwrite=true") and not (RESULT / "export").exists()
    assert (RESULT / "earlier-1/export/mix.wav").read_text() == "mine"
    assert "no stem named residual; give one of background, known" in run("separate", *MIX, "export=residual")


def test_one_talker_of_a_mixture_is_exported_by_name(case):
    voices = torch.stack([voice("high", 8000, 2), voice("low", 8000, 2)])
    write("two.wav", torch.tensor([[0.9, 0.3], [0.3, 0.9]]) @ voices, 8000)
    keys = ("input=two.wav", "mixing=[[0.9,0.3],[0.3,0.9]]")
    assert "give one of source1, source2" in run("separate", *keys, "export=true")
    assert not run("separate", *keys, "export=source2")
    assert read("separated/two/export/two.wav") == pytest.approx(np.tile(read("separated/two/source2.wav"), (2, 1)))
