from pathlib import Path

import pytest
import torch

from sepkit.batch import sharing
from sepkit.batch.job import Item
from sepkit.methods import Pulse, Wiener
from sepkit.pipeline.streaming import batch_samples

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
CLIP, MINUTE, HOUR = 80_000, 960_000, 57_600_000


@pytest.fixture(autouse=True)
def large_machine(monkeypatch):
    """Sixteen cores and cards of 80 GB, with files that are named for their samples."""
    monkeypatch.setattr(sharing.machine, "cores", lambda: 16)
    monkeypatch.setattr(sharing.machine, "free_memory", lambda: 2**37)
    monkeypatch.setattr(sharing.machine, "gpu_memory", lambda device: 80 * 2**30)
    monkeypatch.setattr(sharing, "likely_samples", lambda item: int(item.path.name))


def files(*sizes):
    return [Item(Path(str(size)), Path(str(k))) for k, size in enumerate(sizes)]


@pytest.mark.parametrize("n_workers", [1, 2, 7])
def test_groups_hold_every_file_once_within_the_budget_and_long_files_go_first_and_alone(n_workers):
    items = files(*torch.randint(MINUTE, (300,)).tolist(), HOUR, 0, 2 * HOUR, *[10] * 500)
    groups = sharing.groups_of(items, n_workers, 2**22)
    assert sorted((x for group in groups for x in group), key=items.index) == items
    assert groups[:2] == [[items[302]], [items[300]]]
    sums = [sum(map(sharing.likely_samples, group)) for group in groups[2:]]
    assert max(sums) <= 2**22 < 2 * sum(sums) / len(sums) and max(map(len, groups)) <= sharing.MOST_IN_LOCKSTEP


def test_workers_get_equal_shares_in_as_few_rounds_as_fit():
    assert [len(x) for x in sharing.groups_of(files(*[CLIP] * 128), 2, 2**22)] == [32] * 4
    assert [len(x) for x in sharing.groups_of(files(*[CLIP] * 3), 2, 2**22)] in ([1, 2], [2, 1])
    assert [len(x) for x in sharing.groups_of(files(*[CLIP] * 32), 2, sharing.group_samples(Wiener(), CPU))] == [8] * 4


def test_a_card_gets_more_workers_only_with_a_large_batch_for_each():
    def count(method, items, n_gpus):
        return sharing.count_workers(method, items, CUDA, n_gpus, cheap=True)

    assert [count(Pulse(), files(*[CLIP] * n), 1) for n in (20, 128, 5000)] == [1, 2, 16]
    assert count(Pulse(), files(*[CLIP] * 3), 3) == 3 and count(Wiener(), files(*[MINUTE] * 400), 1) == 2
    assert count(Pulse(), files(*[2 * HOUR] * 20), 1) == 2
    assert 100 * CLIP < sharing.group_samples(Pulse(), CUDA, 16) < sharing.group_samples(Pulse(), CUDA, 1)
    assert sharing.group_samples(Pulse(), CUDA, 1) == batch_samples(CUDA)


def test_a_few_clips_get_a_process_each_only_if_it_starts_at_once():
    counts = [sharing.count_workers(Pulse(), files(*[CLIP] * 4), CPU, 0, cheap=x) for x in (True, False)]
    assert counts == [4, 1]
