import itertools
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from distributed import Client

from sepkit.batch import running, workers
from sepkit.methods.protocol import Given
from sepkit.methods.pulse import FittedPulse
from tests.batch.deadly import Deadly
from tests.helpers import finish, read, run, snr, start, stun, summary, table, voice, write

BATCH = ("input=in", "known=known")


@pytest.fixture
def clips(case):
    """Twenty short recordings in in/, and their pulses' sound."""
    scenes = [stun(seconds=2, seed=seed) for seed in range(20)]
    for k, scene in enumerate(scenes):
        write(f"in/{k:02}.wav", scene.mixture)
    return [scene.known for scene in scenes]


def wait_for(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def results(output="separated"):
    return sorted(path.parent for path in Path(output).glob("[!.]*/summary.json"))


def assert_complete(clips):
    assert sorted(path.name for path in Path("separated").iterdir()) == [
        ".sepkit-tables.json",
        *(f"{k:02}" for k in range(20)),
        "index.html",
        "results.csv",
    ]
    assert all(snr(known, read(folder / "known.wav")) > 12 for known, folder in zip(clips, results(), strict=True))


def test_a_bad_file_is_named_and_its_companions_come_out_as_they_would_alone(clips):
    Path("in/03.wav").write_bytes(b"RIFF")
    Path("in/notes.txt").write_text("not audio")
    for _ in range(2):  # the second time, the output lies in the input
        assert "03.wav: cannot be read" in run("separate", *BATCH, "output=in/out", "workers=1")
    assert [row["status"] for row in table("in/out/results.csv")] == ["kept"] * 3 + ["failed"] + ["kept"] * 16
    assert summary("in/out/05")["timing"]["together"] == 19
    assert not run("separate", "input=in/05.wav", "known=known")
    assert snr(read("separated/05/known.wav"), read("in/out/05/known.wav")) > 80


def test_two_runs_at_once_share_the_work_and_a_third_gives_the_same_bytes(clips):
    for process in [start("separate", *BATCH, "workers=2") for _ in range(2)]:
        finish(process)
    assert_complete(clips)
    finish(start("separate", *BATCH, "workers=2", "output=again"))
    for first, second in zip(results(), results("again"), strict=True):
        assert (first / "known.wav").read_bytes() == (second / "known.wav").read_bytes()


@pytest.mark.parametrize(("stop", "count"), list(itertools.product([signal.SIGINT, signal.SIGKILL], [1, 2])))
def test_a_stopped_run_leaves_only_whole_results_and_carries_on(clips, stop, count):
    process = start(
        "separate",
        *BATCH,
        f"workers={count}",
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    wait_for(lambda: results() and list(Path("separated").glob(".*.partial")))
    process.send_signal(stop)
    assert "Traceback" not in process.communicate(timeout=60)[0]
    made = {folder: summary(folder)["timing"] for folder in Path("separated").glob("[!.]*")}
    assert stop != signal.SIGINT or not [*Path("separated").glob(".*.partial"), *Path("separated").glob(".*.lock")]
    assert 0 < len(made) < 20 and all(len(read(folder / "known.wav")) == 32_000 for folder in made)
    assert not run("separate", *BATCH, "workers=1")
    assert_complete(clips)
    assert all(summary(folder)["timing"] == timing for folder, timing in made.items())


def test_a_write_that_the_system_refuses_leaves_no_result(case):
    process = start(
        "separate",
        "input=mix.wav",
        "known=known",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
    )
    output = process.communicate(timeout=60)[0]
    assert process.returncode and "mix.wav: File too large" in output and "Traceback" not in output
    assert not list(Path("separated").iterdir())
    assert not run("separate", "input=mix.wav", "known=known")


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuFFT error: CUFFT_INTERNAL_ERROR"),
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes."),
    ],
)
def test_blocks_shrink_when_memory_runs_out(case, monkeypatch, error):
    scene, apply = stun(seconds=20), FittedPulse.apply

    def cramped(self, audio, start):
        if audio.shape[-1] > 12 * scene.rate:
            raise error
        return apply(self, audio, start)

    monkeypatch.setattr(FittedPulse, "apply", cramped)
    assert not run("separate", f"input={write('long.wav', scene.mixture)}", "known=known")
    assert summary("separated/long")["pulses"] == len(scene.onsets_s)


def test_the_processes_of_a_machine_take_its_gpus_in_turn(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(workers, "choose_device", lambda name: torch.device("cuda"))
    monkeypatch.setattr(workers, "usable_gpus", lambda: [0, 2, 3])
    processes, taken = [{} for _ in range(5)], []
    for claims in (*processes, processes[1]):
        monkeypatch.setattr(workers, "_claims", claims)
        taken.append(workers.own_device("auto").index)
    assert taken == [0, 2, 3, 0, 2, 2]


def test_a_killed_worker_fails_only_the_file_that_kills_again(case):
    rates = {"a": 16_000, "b": 8000, "c": 12_000, "d": 16_000}
    output = Path("out").absolute()
    items = [running.Item(write(f"{x}.wav", torch.randn(16 * rate), rate), output / x) for x, rate in rates.items()]
    outcomes = running.run_batch(running.Job(Deadly(), Given(), output), items, "cpu", n_workers=2)
    assert {x.item.path.stem: x.message for x in outcomes if x.message} == {"b": "b.wav: its worker was killed twice"}
    assert [x.name for x in results("out")] == ["a", "c", "d"]


@pytest.mark.parametrize("victim", ["worker", "scheduler"])
def test_a_cluster_finishes_without_a_worker_and_gives_its_table_without_its_scheduler(clips, victim):
    def dask(*words):
        return subprocess.Popen(
            [sys.executable, "-m", "dask", *words, "--host", "127.0.0.1", "--no-dashboard"], stderr=subprocess.DEVNULL
        )

    found = ("--scheduler-file", "scheduler.json")
    processes = [dask("scheduler", "--port", "0", "--dashboard-address", "127.0.0.1:0", *found)]
    processes += [
        dask("worker", "--no-nanny", "--nthreads", "1", "--dashboard-address", "127.0.0.1:0", *found) for _ in range(2)
    ]
    try:
        with Client(scheduler_file="scheduler.json", timeout=60) as client:
            client.wait_for_workers(2, timeout=60)
            command = start("separate", *BATCH, f"cluster={client.scheduler.address}", "workers=5")
            wait_for(results)
            busy = next(worker for worker, tasks in client.processing().items() if tasks)
            pid = client.run(os.getpid)[busy] if victim == "worker" else processes[0].pid
        os.kill(pid, signal.SIGKILL)
        output = command.communicate(timeout=120)[0]
    finally:
        for process in processes:
            process.kill()
    assert "Traceback" not in output and len(table("separated/results.csv")) == 20, output
    if victim == "worker":
        assert_complete(clips)
    assert command.returncode == ("scheduler stopped" in output) == (victim == "scheduler")


def test_many_sources_are_scored_in_a_worker_with_several_threads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sources = torch.stack([voice(name, 8000, 1) for name in ("low", "high")])
    for name, source in zip("ab", sources, strict=True):
        write(f"truth/{name}.wav", source, 8000)
        write(f"in/{name}.wav", torch.tensor([[1, 0.3], [0.2, 1]]) @ sources, 8000)
    four_cores = os.environ | {"OMP_NUM_THREADS": "4", "MKL_DYNAMIC": "false"}
    finish(start("separate", "input=in", "mixing=[[1,0.3],[0.2,1]]", "reference=truth", "workers=2", env=four_cores))
    assert summary("separated/a")["scores"]["stems"]["source1"]["sir_db"] > 40


def test_a_local_cluster_gives_the_local_result(case):
    finish(start("separate", "input=mix.wav", "known=known", "cluster=local", "workers=1", "output=far"))
    assert not run("separate", "input=mix.wav", "known=known")
    np.testing.assert_allclose(read("far/mix/known.wav"), read("separated/mix/known.wav"), atol=1e-4)
