"""sepkit removes only what it wrote and what is unchanged since, and its tables describe the whole output folder."""

import os
import shutil
from pathlib import Path

import pytest

from sepkit.io import results
from tests.helpers import run, summary, table

MIX = ("input=mix.wav", "known=known", "end=1.2")
BATCH = ("input=in", "known=known", "end=1.2")


@pytest.fixture(autouse=True)
def inputs(case):
    Path("in").mkdir()
    for name in "ab":
        shutil.copy("mix.wav", f"in/{name}.wav")


def rows(name="results.csv"):
    return {row["result"] or row["input"]: (row["status"], row["duration_s"]) for row in table(Path("separated", name))}


def test_the_users_own_or_edited_tables_stay_and_sepkits_take_another_name():
    Path("separated").mkdir()
    Path("separated/results.csv").write_text("mine")
    assert not run("separate", *BATCH)
    with Path("separated/index.html").open("a") as page:
        page.write("my remark")
    assert not run("separate", *BATCH)
    assert Path("separated/results.csv").read_text() == "mine"
    assert Path("separated/index.html").read_text().endswith("my remark")
    assert rows("results-2.csv") == {"a": ("kept", "1.2"), "b": ("kept", "1.2")}
    Path("separated/results.csv").unlink()
    assert not run("separate", *BATCH)
    assert sorted(x.name for x in Path("separated").glob("[!.]*.*")) == ["index-2.html", "index.html", "results.csv"]


def test_the_tables_describe_every_result_after_a_refusal_a_second_batch_and_a_redo():
    Path("in/c.wav").write_text("broken")
    assert "c.wav" in run("separate", *BATCH)
    assert "overwrite=true" in run("separate", *BATCH, "seed=1")
    assert rows() == {"a": ("earlier", "1.2"), "b": ("earlier", "1.2"), "c.wav": ("failed", "")}
    assert not run("separate", *MIX)
    assert not run("separate", "input=in/b.wav", "known=known", "end=1", "overwrite=true")
    assert rows() == {
        "a": ("earlier", "1.2"),
        "b": ("done", "1.0"),
        "in/c.wav": ("failed", ""),
        "mix": ("earlier", "1.2"),
    }
    assert Path("separated/index.html").read_text().count("report.html") == 3


def test_overwriting_keeps_hidden_and_edited_files_and_nothing_else():
    folder = Path("separated/mix")
    assert not run("separate", *MIX)
    for turn in (1, 2):
        (folder / f".notes{turn}").write_text("mine")
        (folder / "events.csv").write_text(f"edit {turn}")
        assert not run("separate", *MIX)  # an edited table does not make the stems stale
        assert not run("separate", *MIX, "overwrite=true")
    kept = {x.relative_to(folder).as_posix(): x.read_text() for x in (*folder.glob("*/*"), *folder.glob(".n*"))}
    assert kept == {
        ".notes1": "mine",
        ".notes2": "mine",
        "earlier-1/events.csv": "edit 1",
        "earlier-2/events.csv": "edit 2",
    }
    assert len(table(folder / "events.csv")) == summary(folder)["pulses"] > 0


def test_a_replacement_that_is_killed_halfway_loses_nothing(monkeypatch):
    def killed(old, folder):
        raise KeyboardInterrupt

    assert not run("separate", *MIX)
    Path("separated/mix/.notes").write_text("mine")
    with monkeypatch.context() as patch:
        patch.setattr(results, "_clear", killed)
        assert run("separate", *MIX, "overwrite=true") == "130"
    assert not run("separate", *MIX) and Path("separated/mix/.notes").read_text() == "mine"


@pytest.mark.parametrize("linked", [False, True])
def test_another_input_of_the_batch_is_not_replaced(linked):
    assert not run("separate", *MIX)
    stem = Path("separated/mix/background.wav")
    before = stem.read_bytes()
    Path("link.wav").symlink_to(stem)
    message = run("separate", f"input=[mix.wav,{'link.wav' if linked else stem}]", "end=1", "overwrite=true")
    assert "would replace" in message and stem.read_bytes() == before


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 1000)])
def test_a_result_with_a_missing_or_cut_off_stem_is_not_kept(damage):
    assert not run("separate", *MIX)
    damage("separated/mix/known.wav")
    assert "known.wav" in run("separate", *MIX)
    assert not run("separate", *MIX, "overwrite=true") and not run("separate", *MIX)


def test_a_folder_run_counts_what_it_passes_over_and_reads_audio_under_any_name(capsys):
    Path("in/b.wav").rename("in/b.001")
    for name in ("notes.txt", "photo.jpg"):
        Path("in", name).write_text("no audio")
    assert not run("separate", *BATCH) and list(rows()) == ["a", "b"]
    assert "passed over 2 files" in capsys.readouterr().out


def test_training_never_replaces_a_file_that_is_not_its_own():
    Path("mine.safetensors").write_text("mine")
    assert "left alone" in run("train", "input=mix.wav", "output=mine.safetensors", "overwrite=true")
    assert Path("mine.safetensors").read_text() == "mine"


def test_a_working_folder_that_cannot_be_written_stops_nothing(monkeypatch, tmp_path):
    access = os.access
    monkeypatch.setattr(os, "access", lambda path, *rest, **more: path != Path() and access(path, *rest, **more))
    monkeypatch.setenv("SEPKIT_LOGS", "so that it is taken out again afterwards")
    monkeypatch.delenv("SEPKIT_LOGS")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "truth"))
    assert not run("separate", *MIX, "output=in/out") and summary("in/out/mix")["pulses"]
    assert not Path("outputs").exists() and list(Path("truth").rglob("*tfevents*"))
