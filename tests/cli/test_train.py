import json
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sepkit.cli import train
from sepkit.io import models
from tests.helpers import run, summary, table, voice, write

SMALL = ("frame_s=0.004", "steps=8", "n_exemplars=100")


@pytest.fixture(autouse=True)
def speech(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("alice/1.wav", voice("high", 16_000, 3), 16_000)
    write("alice/more/2.flac", voice("high", 8000, 3, 5).repeat(2, 1), 8000, "PCM_16")
    write("bob.wav", voice("low", 8000), 8000)


def test_training_logs_its_stages_and_never_silently_replaces_a_model():
    assert not run("train", "input=alice", *SMALL, "n_atoms=20")
    model, saved = models.load_model(Path("models/alice.safetensors")), Path("models/alice.safetensors").read_bytes()
    assert (model.atoms.shape, model.rate, model.atom_rate) == ((20, 32), 16_000, 8000)
    tags = EventAccumulator(str(next(Path("outputs").rglob("*tfevents*")).parent)).Reload().Tags()
    assert (
        {"atoms/kept", "pruning/curve"} <= set(tags["images"])
        and len(tags["histograms"]) == 3
        and "convergence/loss" in tags["scalars"]
    )
    assert not run("train", "input=alice", *SMALL, "n_atoms=20")
    assert "overwrite=true" in run("train", "input=alice", *SMALL)
    assert Path("models/alice.safetensors").read_bytes() == saved


@pytest.mark.parametrize("learner", ["online", "lewicki"])
def test_an_interrupted_run_resumes_to_the_same_model(learner, monkeypatch, capsys):
    arguments, write_file = ("input=bob.wav", f"learner={learner}", *SMALL), models.write

    def interrupt(path, kind, tensors, **facts):
        write_file(path, kind, tensors, **facts)
        if facts["step"] == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(train, "CHECKPOINT_S", 0)
        patch.setattr(models, "write", interrupt)
        assert run("train", *arguments) == "130" and not Path("models/bob.safetensors").exists()
    assert not run("train", *arguments) and "Resuming at step 3" in capsys.readouterr().out
    assert not run("train", *arguments, "output=whole.safetensors")
    assert torch.equal(*(models.load_model(Path(x)).atoms for x in ("models/bob.safetensors", "whole.safetensors")))
    assert [path.name for path in Path("models").iterdir()] == ["bob.safetensors"]


def test_finetuning_writes_a_model_per_source_and_reports_its_gain(capsys):
    for name in ("alice", "bob.wav"):
        assert not run("train", f"input={name}", *SMALL)
    assert "one input for each" in run("train", "task=finetune", "dictionaries=models", "input=alice")
    assert not run(
        "train", "task=finetune", "dictionaries=models", "input=[alice,bob.wav]", "output=tuned", "finetune.steps=60"
    )
    with models.opened(Path("tuned/bob.safetensors"), "source") as (_, facts):
        assert facts["figures"]["snr_gain_db"] > 0 and "dB after" in capsys.readouterr().out


def test_saved_templates_stand_in_for_the_examples(case):
    assert not run("train", "task=templates", "input=known", "output=stun.safetensors")
    for known in ("known", "stun.safetensors"):
        assert not run("separate", "input=mix.wav", f"known={known}", f"output=from {known}")
    assert table("from known/mix/events.csv") == table("from stun.safetensors/mix/events.csv")
    assert summary("from known/mix")["pulses"] == len(case.onsets_s)
    assert "templates file" in run("separate", "input=mix.wav", "dictionaries=stun.safetensors")


def test_a_sweep_ranks_by_held_out_error():
    assert not run("train", "-m", "input=bob.wav", *SMALL, "n_atoms=4,40")
    rows = table("models/sweep.csv")
    assert [row["n_atoms"] for row in rows] == ["40", "4"] and len(list(Path("models").glob("*/bob.safetensors"))) == 2
    scores = sorted(
        json.loads(path.read_text())["figures"]["held_out_error"] for path in Path("multirun").rglob("score.json")
    )
    assert [float(row["held_out_error"]) for row in rows] == pytest.approx(scores, abs=1e-4)


@pytest.mark.parametrize("setting", ["n_atoms=100000", "redundancy=1000", "penalty=inf", "finetune.smoothing=nan"])
def test_a_setting_past_its_limit_is_refused(setting):
    assert setting.partition("=")[0] in run("train", "input=bob.wav", setting)
