"""Files written by version 0.1.0 must go on opening. Never make them again with a later one."""

import shutil
from pathlib import Path

import pytest

import sepkit
from sepkit.io import models, results
from tests.helpers import ROOT, read, run, snr, table, voice

STORED = ROOT / "tests/stored/1"


def test_a_source_model_opens_whole_and_separates():
    model = models.load_model(STORED / "source.safetensors")
    assert (model.atoms.shape, model.fourier_gains.shape, model.rate) == ((16, 32), (32,), 8000)
    assert [x.shape for x in model.exemplars] == [(8, 3, 89), (8, 3, 178)]
    audio = voice("low", 8000, 1) + voice("high", 8000, 1)
    stems = sepkit.separate(audio, 8000, dictionaries={"low": model}).stems
    assert list(stems) == ["low", "source2"] and snr(audio, sum(stems.values())) > 80


def test_templates_find_the_pulses_that_they_found():
    events = sepkit.separate(read(STORED / "mix.wav"), 8000, known=STORED / "templates.safetensors").events
    stored = table(STORED / "result/events.csv")
    assert [x.template for x in events] == [row["template"] for row in stored]
    assert [x.time_s for x in events] == pytest.approx([float(row["time_s"]) for row in stored], abs=3e-4)


def test_a_result_opens_is_not_current_and_outlives_its_replacement(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED / "result", "separated/mix")
    shutil.copy(STORED / "mix.wav", "other.wav")
    assert results.stored_summary(Path("separated/mix"))["pulses"] == 18
    known = f"known={STORED / 'templates.safetensors'}"
    assert "made by sepkit 0.1.0" in run("separate", f"input={STORED / 'mix.wav'}", known)
    assert not run("separate", "input=other.wav", known)
    assert ("mix", "outdated", "18") in [
        (x["result"], x["status"], x["pulses"]) for x in table("separated/results.csv")
    ]
    assert not run("separate", f"input={STORED / 'mix.wav'}", known, "overwrite=true")
    for path in (STORED / "result").glob("[!.]*"):
        assert path.read_bytes() == Path("separated/mix/earlier-1", path.name).read_bytes()
    assert not run("separate", f"input={STORED / 'mix.wav'}", known)
