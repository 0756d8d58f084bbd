import numpy as np
import pytest

from sepkit import InputError
from sepkit.io.matrix import read_matrix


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


@pytest.mark.parametrize(
    "text",
    [
        "# bob alice\n0.2 1\n0.9 0.3\n",
        "# Take 2\n# columns: Bob, Alice\n0.2 1\n0.9 0.3\n",
        "bob,alice\ngain,gain\n0.2,1\n0.9,0.3\n",
        "Gains for alice and bob\nbob (gain);alice (gain)\n0,2;1\n0,9;0,3\n",
        "| bob | alice |\n|---:|:--|\n| 0.2 | 1 |\n| 0.9 | 0.3 |\n",
        "| | bob | alice |\n|--|--|--|\n| left | 0.2 | 1 |\n| right | 0.9 | 0.3 |\n",
        "models/bob.safetensors,models/alice.safetensors\n0.2,1\n0.9,0.3\n",
        "channel,bob,alice\n1,0.2,1\n2,0.9,0.3\n",
        "#,bob,alice\n1,0.2,1\n2,0.9,0.3\n",
        "Mic.;bob;alice\n3;0,2;1\n4;0,9;0,3\n",
        ",bob,alice\n0,0.2,1\n1,0.9,0.3\n",
        "   bob  alice\n0  0.2    1.0\n1  0.9    0.3\n",
        '"bob" "alice"\n"1" 0.2 1\n"2" 0.9 0.3\n',
        "bob,alice\nalice mic,0.2,1\nbob mic,0.9,0.3\n",
        "bob,alice,note\n0.2,1,left\n0.9,0.3,right\n",
        ",0,1\n0,1,0.2\n1,0.3,0.9\n",
        "Gains for alice and bob\n1,0.2\n0.3,0.9\n",
    ],
)
def test_each_dictionary_gets_its_own_column(tmp_path, text):
    (tmp_path / "m.csv").write_text(text)
    assert read_matrix(tmp_path / "m.csv", ["alice", "bob"]) == [[1, 0.2], [0.3, 0.9]]


def test_numpys_own_heading_is_read(tmp_path):
    np.savetxt(tmp_path / "m.txt", [[0.2, 1]], delimiter=",", header="ann2 ann")
    assert read_matrix(tmp_path / "m.txt", ["ann", "ann2"]) == [[1, 0.2]]


@pytest.mark.parametrize("heading", ["", "Mixing matrix\n", "alice,bob,radio\n"])
def test_a_source_panned_hard_right_is_not_taken_for_row_numbers(tmp_path, heading):
    (tmp_path / "m.csv").write_text(heading + "0,0.5,1\n1,0.5,0\n")
    assert read_matrix(tmp_path / "m.csv", ["alice", "bob"]) == [[0, 0.5, 1], [1, 0.5, 0]]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("1,0.2,1\n2,0.9,0.3\n", "may number the rows"),
        ("Kanal,bob,alice\n1,0.2,1\n2,0.9,0.3\n", "may number the rows"),
        ("alice,0.2,1\nbob,0.9,0.3\n", "sources in rows"),
        ("# first bob and then alice\n0.2 1\n0.9 0.3\n", "not one per column"),
        ("bob,alice\ndB,dB\n-6,0\n0,-12\n", "in dB"),
        ("(1+2j) (0.5+0j)\n(1+0j) (2+1j)\n", "no rows of numbers"),
        ("1,2j\n3,4\n", "'2j' is not a number"),
    ],
)
def test_what_stays_ambiguous_is_refused(tmp_path, text, words):
    (tmp_path / "m.csv").write_text(text)
    with pytest.raises(InputError, match=words):
        read_matrix(tmp_path / "m.csv", ["alice", "bob"])
