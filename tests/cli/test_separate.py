import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.helpers import RATE, read, run, snr, summary, table, voice, write

MIX = ("input=mix.wav", "known=known")


def test_a_result_holds_stems_tables_scores_and_provenance(case):
    assert not run("separate", *MIX, "reference=truth", "method=sbmca")
    folder, facts = Path("separated/mix"), summary("separated/mix")
    known, events, bursts = read(folder / "known.wav"), table(folder / "events.csv"), table(folder / "bursts.csv")
    np.testing.assert_allclose(known + read(folder / "background.wav"), case.mixture, atol=1e-6)
    np.testing.assert_allclose([float(row["time_s"]) for row in events], case.onsets_s, atol=3e-4)
    assert [row["template"] for row in events] == [list(case.examples)[k] for k in case.kinds]
    assert len(bursts) == 1 and float(bursts[0]["open_s"]) + float(bursts[0]["loaded_s"]) == pytest.approx(
        float(bursts[0]["duration_s"]), abs=1e-5
    )
    assert (folder / "labels.txt").read_text().splitlines()[0].split("\t")[::2] == [events[0]["time_s"], "burst 1"]
    assert facts["scores"]["stems"]["known"]["snr_db"] == pytest.approx(snr(case.known, known), abs=0.01)
    assert list(facts["scores"]["snr_db_by_stage"])[:2] == ["start", "iteration 1"]
    assert facts["input_sha256"] == hashlib.sha256(Path("mix.wav").read_bytes()).hexdigest() and len(facts["used"]) == 2


@pytest.mark.parametrize("name", ["take (1), é=録音 #2 ${x}.WAV", "2024_01.wav", "[a] 'b' \\c%20.wav", "=1+1.wav"])
def test_names_are_taken_literally_and_stay_text(case, name):
    shutil.copy("mix.wav", name)
    shutil.copy("known/open.wav", "=cmd, x.wav")
    assert not run("separate", f"input={name}", 'known=["=cmd, x.wav", known/loaded.wav]', "output=2024_01")
    assert {row["template"] for row in table(Path("2024_01", Path(name).stem, "events.csv"))} == {"'=cmd, x", "loaded"}


def test_times_stay_on_the_whole_files_timeline(case):
    assert not run("separate", *MIX, "start=1", "end=2.01", "reference=truth")
    inside = case.onsets_s[(case.onsets_s > 1) & (case.onsets_s < 2.01)]
    np.testing.assert_allclose([float(row["time_s"]) for row in table("separated/mix/events.csv")], inside, atol=3e-4)
    assert len(read("separated/mix/known.wav")) == 16_160 and summary("separated/mix")["scores"]["mean_snr_db"] > 20


def test_a_rerun_skips_and_only_overwrite_replaces(case):
    assert not run("separate", *MIX)
    made = Path("separated/mix/known.wav").stat().st_mtime_ns
    assert not run("separate", *MIX, "method=pulse")
    assert "overwrite=true" in run("separate", *MIX, "method.sensitivity=2")
    Path("separated/mix/my notes.txt").write_text("keep")
    assert "my notes.txt" in run("separate", *MIX, "overwrite=true")
    assert "would replace" in run("separate", "input=mix.wav", "known=separated/mix/known.wav", "overwrite=true")
    assert Path("separated/mix/known.wav").stat().st_mtime_ns == made
    Path("separated/mix/my notes.txt").unlink()
    assert not run("separate", *MIX, "denoise=true", "overwrite=true") and Path("separated/mix/residual.wav").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("input=absent.wav", "absent.wav does not exist"),
        ("input=nan.wav known=known", "nan.wav: holds NaN"),
        ("input=mix.wav known=silent.wav", "silent.wav"),
        ("input=mix.wav knwon=known", "did you mean known?"),
        ("input=mix.wav method.pentaly=1", "method.pentaly"),
        ("input=mix.wav method=sbmca method.n_atoms=0", "method.n_atoms"),
        ("input=mix.wav device=cuda:63", "device cuda:63"),
        ("input=mix.wav method=magic", "must be one of"),
        ("input=mix.wav seed=one", "seed"),
        ("input=mix.wav known_span=[9,10]", "known_span"),
        ("input=mix.wav start=99", "start is 99"),
        ("input=mix.wav reference=known", "no true stem"),
        ("input=mix.wav mixing=[[1,2],[3]]", "mixing must be"),
        ("input=mix.wav method.block_s=nan", "method.block_s is nan"),
        ("input=mix.wav n_sources=2 method.block_s=-1", "method.block_s is -1"),
        ("input=mix.wav workers=0", "workers is 0"),
        ("input=mix.wav n_sources=1000000000", "from 1 to 8"),
        ("input=mix.wav method=sbmca method.n_atoms=100000", "the limit is 8192"),
        ("input=mix.wav seed=99999999999999999999", "seed"),
        ("scene.noise=nan", "scene.noise"),
        ("mix.wav", "input=mix.wav"),
        ("known=known", "input is missing"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_result(case, arguments, words):
    write("silent.wav", np.zeros(500))
    write("nan.wav", np.where(np.arange(len(case.mixture)) == 40_000, np.nan, case.mixture))
    message = run("separate", *arguments.split())
    assert words in message and "\n" not in message
    assert not [path for path in Path("separated").rglob("*") if path.is_file()]


def test_sources_are_named_after_their_models_and_scored(talkers, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("mix.wav", talkers[1].sum(0), 8000)
    for name, source in zip(("low", "high"), talkers[1], strict=True):
        write(f"truth/{name}.wav", source, 8000)
    Path("mixing.csv").write_text("high;low\n1,0;1,0\n")
    assert not run("separate", "input=mix.wav", f"dictionaries={model_folder}", "mixing=mixing.csv", "reference=truth")
    scores = summary("separated/mix")["scores"]["stems"]["low"]
    assert scores["snr_db"] == pytest.approx(snr(talkers[1][0], read("separated/mix/low.wav")), abs=0.01)
    assert 8 < scores["sdr_db"] < min(scores["sir_db"], scores["sar_db"])


def test_blind_sources_are_scored_under_the_best_pairing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sources = {"b": voice("low", seconds=3), "a": voice("high", seconds=3)}
    write("mix.wav", torch.tensor([[0.9, 0.3], [0.2, 1.0]]) @ torch.stack(list(sources.values())), RATE)
    for name, source in sources.items():
        write(f"truth/{name}.wav", source)
    assert not run("separate", "input=mix.wav", "n_sources=auto", "reference=truth")
    stems = summary("separated/mix")["scores"]["stems"]
    assert {name: x["reference"] for name, x in stems.items()} == {"source1": "b", "source2": "a"}
    assert min(x["si_sdr_db"] for x in stems.values()) > 30
