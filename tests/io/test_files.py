from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sepkit import InputError
from sepkit.io import models
from sepkit.io.matrix import read_matrix
from sepkit.io.results import result_folders


@pytest.mark.parametrize(
    "text",
    [
        "1,-0.5,0\n0.25,2,3e-1\n",
        "\ufeffMixing matrix, take 2\r\n\r\nalice,bob,carol\r\n1,-0.5,0\r\n,,\r\n0.25,2,0.3\r\n",
        "sep=;\n1;-0,5;0;\n0,25;2;0,3;\n",
        ";a;b;c\nleft;1;−0.5;0\nright;.25;2;.3\n",
        "# gains\n  1   -0.5  0 \n0.25 2 0.3  # right\n",
        "1,0 -0,5 0,0\n0,25 2,0 0,3",
        '"1"\t"-0,5"\t"0"\r"0,25"\t"2"\t"0,3"',
        "[[1, -0.5, 0],\n [0.25, 2, 0.3]]",
    ],
)
def test_a_matrix_reads_the_same_however_it_was_saved(tmp_path, text):
    (tmp_path / "m.csv").write_bytes(text.encode())
    assert read_matrix(tmp_path / "m.csv") == [[1, -0.5, 0], [0.25, 2, 0.3]]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"1,2,3\n4,5\n", "line 2 has 2"),
        (b"1,2\n3,4x\n", "line 2: '4x'"),
        (b"1,,3\n4,5,6\n", "line 1: ''"),
        (b"O.5,2\n3,4\n", "line 1: 'O.5'"),
        (b"#REF!,2\n3,4\n", "line 1: '#REF!'"),
        (b"words\n", "no rows"),
        ("1,2".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_doubtful_matrix_is_refused_with_its_cause(tmp_path, content, words):
    (tmp_path / "m.csv").write_bytes(content)
    with pytest.raises(InputError, match=rf"m\.csv: .*{words}"):
        read_matrix(tmp_path / "m.csv")


def test_a_heading_that_names_the_dictionaries_sets_the_columns_order(tmp_path):
    (tmp_path / "m.csv").write_text(",Bob,radio,alice\nleft,1,2,3\nright,4,5,6\n")
    assert read_matrix(tmp_path / "m.csv", ["alice", "bob"]) == [[3, 1, 2], [6, 4, 5]]
    with pytest.raises(InputError, match="not carol"):
        read_matrix(tmp_path / "m.csv", ["alice", "carol"])


def test_result_folders_keep_a_suffix_only_to_avoid_a_clash():
    inputs = [Path("/in", name) for name in ("a.wav", "a.flac", "b.wav", "b/c.wav", "d.e.wav")]
    assert [x.as_posix() for x in result_folders(inputs, Path())] == ["a.wav", "a.flac", "b.wav", "b/c", "d.e"]


@given(st.sets(st.from_regex(r"([ab]/){0,2}[abA](\.wav)?\.(wav|flac)", fullmatch=True), min_size=1, max_size=12))
def test_no_result_folder_is_or_lies_in_another(names):
    folders = result_folders([Path("/in", name) for name in names], Path("/out"))
    assert not any(a.is_relative_to(b) for i, a in enumerate(folders) for j, b in enumerate(folders) if i != j)


def test_a_model_survives_saving(talkers, model_folder):
    saved, loaded = talkers[0]["low"], models.load_model(model_folder / "low.safetensors")
    assert torch.equal(loaded.atoms, saved.atoms) and (loaded.rate, loaded.atom_rate) == (8000, 8000)
    torch.testing.assert_close(loaded.exemplars, saved.exemplars, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:-100], "damaged"),
        (lambda data: data[:-100] + bytes(99) + b"1", "checksum"),
        (lambda data: data.replace(b'version\\": 1', b'version\\": 9'), "version 9.*upgrade"),
        (lambda data: b"\x80\x02}q\x00.", "not a model"),
    ],
)
def test_a_damaged_newer_or_foreign_model_gets_a_clear_message(model_folder, tmp_path, damage, words):
    (tmp_path / "x.safetensors").write_bytes(damage((model_folder / "low.safetensors").read_bytes()))
    with pytest.raises(InputError, match=rf"x\.safetensors: .*{words}"):
        models.load_model(tmp_path / "x.safetensors")
