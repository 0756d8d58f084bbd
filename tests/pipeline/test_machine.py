import pytest
import torch

from sepkit import InputError
from sepkit.pipeline import machine


@pytest.mark.parametrize(
    "files",
    [
        {
            "self": "0::/job/step\n",
            "job/cpu.max": "150000 100000",
            "job/step/cpu.max": "max 100000",
            "job/memory.max": "5000",
            "job/memory.stat": "anon 1000\nfile 3000",
            "job/step/memory.max": "max",
            "job/step/memory.stat": "anon 1000",
        },
        {
            "self": "4:cpu,cpuacct:/docker/1\n3:memory:/docker/1\n",
            "cpu/cpu.cfs_quota_us": "200000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "5000",
            "memory/memory.stat": "total_rss 1000\ntotal_cache 3000",
        },
    ],
    ids=["version 2", "version 1"],
)
def test_a_containers_limits_are_obeyed(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    assert (machine.cores(), machine.free_memory()) == (2, 4000)


@pytest.mark.parametrize(
    ("cards", "chosen"), [([(6, 1)], "cpu"), ([(6, 1), (8, 9)], "cuda:1"), ([(13, 0), (7, 0)], "cuda")]
)
def test_auto_passes_over_cards_that_this_torch_has_no_kernels_for(cards, chosen, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "get_device_capability", cards.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_86", "sm_90a", "compute_120"])
    assert machine.choose_device("auto") == torch.device(chosen)
    with pytest.raises(InputError, match="built for"):
        machine.choose_device(f"cuda:{cards.index(min(cards))}")
