import os
from pathlib import Path

import pytest
from hydra.experimental.callback import Callback
from omegaconf import OmegaConf

from tests.helpers import ROOT, finish, run, start, summary, table

SWEEP = (
    "-m",
    "scene.kind=paper",
    "scene.seconds=1",
    "method=mca_identity,mca_dct",
    "method.grid=true",
    "method.first_shift=3",
)


class Returns(Callback):
    def on_job_end(self, config, job_return, **kwargs):
        with Path("returned.txt").open("a") as file:
            print(job_return.return_value, file=file)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def ranked():
    rows = table("separated/sweep.csv")
    for row in rows:
        assert float(row["snr_db"]) == pytest.approx(
            summary(Path(row["output"], "example"))["scores"]["mean_snr_db"], abs=1e-3
        )
    return [row["method.name"] for row in rows]


def test_a_sweep_returns_its_scores_to_hydra_and_ranks_them():
    assert not run("separate", *SWEEP, f"+hydra.callbacks.spy._target_={__name__}.Returns")
    assert ranked() == ["mca_dct", "mca_identity"]
    returned = [float(line) for line in Path("returned.txt").read_text().split()]
    assert returned[::-1] == pytest.approx([float(row["snr_db"]) for row in table("separated/sweep.csv")], abs=1e-3)


def test_one_failing_job_fails_the_sweep_but_not_the_others(case):
    message = run(
        "separate", "-m", "input=absent.wav,mix.wav", "known=[known/open.wav,known/loaded.wav]", "reference=truth"
    )
    assert "absent.wav" in message and [bool(row["failure"]) for row in table("separated/sweep.csv")] == [False, True]


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_jobs_run_through_a_launcher_and_share_the_cores(launcher):
    environment = {key: x for key, x in os.environ.items() if key != "OMP_NUM_THREADS" or launcher != "joblib"}
    finish(start("separate", *SWEEP, f"hydra/launcher={launcher}", env=environment))
    assert ranked() == ["mca_dct", "mca_identity"]
    assert {summary(path.parent)["timing"]["threads"] for path in Path("separated").rglob("summary.json")} == {1}


@pytest.mark.parametrize("preset", sorted(path.stem for path in (ROOT / "conf/experiment").iterdir()))
def test_every_preset_runs(preset):
    training = "train.py" in (ROOT / f"conf/experiment/{preset}.yaml").read_text()
    brief = ("steps=2", "n_exemplars=20") if training else ("scene.seconds=1", "denoise=false")
    assert not run("train" if training else "separate", f"experiment={preset}", *brief)
    assert len(table("models/sweep.csv" if training else "separated/sweep.csv")) >= 3


@pytest.mark.parametrize(
    ("command", "arguments", "best"),
    [
        (
            "separate",
            ["scene.seconds=1", "scene.speaker=absent.wav,low", "scene.level_db=-10,10"],
            {"scene.speaker": "'low'"},
        ),
        ("train", ["frame_s=0.004", "steps=2", "n_exemplars=20", "n_atoms=2,40"], {"n_atoms": 40}),
    ],
)
def test_optuna_reports_the_best_trial_and_outlives_failed_ones(command, arguments, best):
    message = run(command, "-m", "hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", *arguments)
    assert ("2 of the sweep's 4 jobs failed" in message) if command == "separate" else not message
    found = OmegaConf.load(next(Path("multirun").rglob("optimization_results.yaml")))
    first = table(next(Path("multirun").rglob("sweep.csv")))[0]
    assert best.items() <= dict(found.best_params).items()
    assert found.best_value == pytest.approx(float(first.get("snr_db") or first["held_out_error"]), abs=1e-3)


@pytest.mark.parametrize(
    ("command", "arguments", "words"),
    [
        ("separate", "method=pulse method.sensitivity=1,-1", "method.sensitivity is -1"),
        ("separate", "scene.kind=paper,stunn", "stunn"),
        ("separate", "hydra/sweeper=optuna method.block_s=interval(-1,5)", "method.block_s"),
        ("separate", "hydra/sweeper=optuna input=mix.wav seed=1,2", "give reference"),
        ("train", "n_atoms=10,100000", "n_atoms"),
    ],
)
def test_a_mistake_in_any_job_stops_the_sweep_before_the_first(command, arguments, words):
    assert words in run(command, "-m", *arguments.split()) and not list(Path().iterdir())


def test_the_users_own_sweep_table_stays():
    Path("separated").mkdir()
    Path("separated/sweep.csv").write_text("mine")
    assert not run("separate", "-m", "scene.seconds=1")
    assert Path("separated/sweep.csv").read_text() == "mine" and len(table("separated/sweep-2.csv")) == 1
