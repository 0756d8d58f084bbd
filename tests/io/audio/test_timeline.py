"""Samples keep their times, whatever a file's timestamps say."""

import numpy as np
import pytest

from sepkit.io.audio.files import open_audio
from tests.io.audio.samples import EXACT, is_called_healthy, stamped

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
