import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sepkit import InputError
from sepkit.io.audio import holds_audio
from sepkit.io.files import expand
from sepkit.io.results import result_folders


def test_result_folders_keep_a_suffix_only_to_avoid_a_clash():
    inputs = [Path("/in", name) for name in ("a.wav", "a.flac", "b.wav", "b/c.wav", "d.e.wav")]
    assert [x.as_posix() for x in result_folders(inputs, Path())] == ["a.wav", "a.flac", "b.wav", "b/c", "d.e"]


@given(st.sets(st.from_regex(r"([ab]/){0,2}[abA](\.wav)?\.(wav|flac)", fullmatch=True), min_size=1, max_size=12))
def test_no_result_folder_is_or_lies_in_another(names):
    folders = result_folders([Path("/in", name) for name in names], Path("/out"))
    assert not any(a.is_relative_to(b) for i, a in enumerate(folders) for j, b in enumerate(folders) if i != j)


def test_folders_that_link_to_each_other_give_each_file_once(tmp_path):
    for name in "abcdefghijkl":
        (tmp_path / name).mkdir()
        (tmp_path / name / "x.wav").touch()
        for other in "abcdefghijkl":
            (tmp_path / name / other).symlink_to(tmp_path / other)
    files = expand([tmp_path], holds_audio, "input").files
    assert sorted(path.resolve() for path in files) == [tmp_path / name / "x.wav" for name in "abcdefghijkl"]


def test_a_pipe_is_passed_over_in_a_folder_and_refused_by_name(tmp_path):
    os.mkfifo(tmp_path / "pipe.wav")
    (tmp_path / "x.wav").touch()
    assert expand([tmp_path], holds_audio, "input") == ([tmp_path / "x.wav"], [tmp_path / "pipe.wav"])
    with pytest.raises(InputError, match="not a regular file"):
        expand([tmp_path / "pipe.wav"], holds_audio, "input")
