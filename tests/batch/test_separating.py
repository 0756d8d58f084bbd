"""Short files in lockstep."""

import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from sepkit.batch.job import Item, Job
from sepkit.batch.separating import separate_files
from sepkit.dsp.lockstep import batched
from sepkit.io.results import claimed
from sepkit.methods.protocol import Blocks, Given, Notes, Parts
from tests.helpers import read, summary, write
from tests.second_device import FAR, SecondDevice

RATE, CPU, ROOM = 8000, torch.device("cpu"), 10**6


@dataclass
class Halves:
    """A method that records how many recordings each joined call had, and runs out of memory past `most`."""

    calls: list
    most: int = 99
    blocks = Blocks.lasting(10, 0.1, RATE)

    def fit(self, recording, given):
        return self

    @property
    def notes(self):
        return Notes()

    def apply(self, audio):
        assert torch.is_inference_mode_enabled()
        half = halved(audio, self)
        return Parts({"known": half, "background": audio - half}, half)


@batched(lambda audio, method: None)
def halved(audios, methods):
    methods[0].calls.append(len(audios))
    if len(audios) > methods[0].most:
        raise torch.OutOfMemoryError
    return [x / 2 for x in audios]


@pytest.fixture
def items(tmp_path):
    paths = [write(tmp_path / f"{k}.wav", 0.1 * torch.randn(1 + k % 2, 1000 + k), RATE) for k in range(6)]
    return [Item(path, tmp_path / "out" / path.stem) for path in paths]


def statuses(method, items, most_samples=ROOM, device=CPU, **options):
    job = Job(method, Given(), items[0].folder.parent, **options)
    outcomes = {x.item: x.message or x.status for x in separate_files(job, items, device, most_samples)}
    return [outcomes[item] for item in items]


def assert_halved(items):
    for item in items:
        np.testing.assert_allclose(read(item.folder / "known.wav"), read(item.path) / 2, atol=1e-7)
    assert not list(items[0].folder.parent.glob(".*"))


def test_kept_files_are_left_out_and_the_times_of_the_others_add_up_to_the_groups(items):
    assert statuses(Halves(calls := []), items[:2]) == ["done"] * 2
    began = time.perf_counter()
    assert statuses(Halves(calls), items) == ["kept"] * 2 + ["done"] * 4 and calls == [2, 4]
    elapsed, timings = time.perf_counter() - began, [summary(item.folder)["timing"] for item in items[2:]]
    assert all(x["together"] == 4 and 0 < x["fit_s"] < x["total_s"] for x in timings)
    assert sum(x["total_s"] for x in timings) < elapsed and not torch.is_inference_mode_enabled()
    assert_halved(items)


def test_files_of_a_joined_call_that_fails_are_done_alone(items):
    assert statuses(Halves(calls := [], most=1), items) == ["done"] * 6 and calls == [6] + [1] * 6
    assert_halved(items)


def test_a_group_is_divided_by_the_samples_that_its_files_turn_out_to_hold(items):
    items[2] = replace(items[2], path=items[2].path.with_suffix(".flac"))
    soundfile.write(items[2].path, np.zeros(5 * RATE), RATE)
    assert items[2].path.stat().st_size < 1000
    write(items[0].path, torch.randn(2000), RATE)
    assert statuses(Halves(calls := []), items, 8100) == ["done"] * 6 and calls == [1, 4, 1]
    assert_halved(items)


def test_a_fault_fails_only_its_file_and_only_inside_the_range(items):
    for k, place in ((1, 10), (3, 900)):
        write(items[k].path, torch.zeros(1000).index_fill(0, torch.tensor(place), torch.nan), RATE)
    found = statuses(Halves([]), items, end=0.1)
    assert "1.wav: holds NaN" in found.pop(1) and found == ["done"] * 5


def test_a_group_goes_to_a_second_device_and_back(items):
    with SecondDevice():
        assert statuses(Halves(calls := []), items, device=FAR) == ["done"] * 6 and calls == [6]
    assert_halved(items)


def test_two_runs_with_their_files_in_opposite_orders_both_finish(items):
    found = []
    runs = [
        threading.Thread(target=lambda x=x: found.extend(statuses(Halves([]), x)), daemon=True)
        for x in (items, items[::-1])
    ]
    with claimed(items[3].folder):  # so that each has claimed all that it can
        for run in runs:
            run.start()
        time.sleep(0.2)
    for run in runs:
        run.join(30)
    assert sorted(found) == ["done"] * 6 + ["kept"] * 6


def test_an_interruption_leaves_nothing_but_whole_results(items, monkeypatch):
    def report(path, *others):
        if len(list(Path(path).parents[1].glob("[!.]*"))) == 2:
            raise KeyboardInterrupt
        path.touch()

    monkeypatch.setattr("sepkit.batch.writing.write_report", report)
    with pytest.raises(KeyboardInterrupt):
        statuses(Halves([]), items)
    assert_halved(items[:2])
    assert not items[2].folder.exists()
