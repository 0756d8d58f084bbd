import re
import shlex
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch

from sepkit.cli.config import Separate, Train
from sepkit.methods import METHODS
from tests.helpers import ROOT, read, run, snr, stun, summary, voice, write
from tests.io.audio.test_files import write_container

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BRIEFLY = {
    "train": ["steps=2", "n_exemplars=100", "frame_s=0.008", "finetune.steps=2"],
    "separate": ["scene.seconds=1"],
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.fixture
def users_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scene = stun(seconds=3, rate=32_000)
    write_container(Path("bodycam.mp4"), "pcm_f32le", 0.1 * scene.mixture[None].numpy())
    signals = {"podcast": scene.known + 0.01 * scene.background, "field/a": scene.mixture, "field/b": -scene.mixture}
    signals |= scene.examples | {"truth/known": 0.1 * scene.known}
    for name, samples in signals.items():
        write(f"{name}.wav", samples, 32_000)
    voices = torch.stack([voice("high", 8000, 3), voice("low", 8000, 3), voice("high", 8000, 3, 7)])
    stereo = torch.tensor([[0.95, 0.22, -0.73], [0.3, 0.98, 0.68]]) @ voices
    for name, samples in {"alice/1": voices[0], "bob/1": voices[1], "mix": voices[:2].sum(0), "stereo": stereo}.items():
        write(f"{name}.wav", samples, 8000)
    Path("mixing.csv").write_text(blocks(ROOT / "docs/talkers.md", "csv")[0])
    return scene, voices


def check_result(folder, scene, voices):
    """Every example must do what its page says, on the files that `users_files` made."""
    facts = summary(folder)
    name, start = Path(facts["input"]).stem, facts["audio"]["start_s"]
    if name == "example":
        assert facts["scores"]["stems"]["known"]["snr_db"] > (0 if facts["method"] == "nnsc" else 8)
    elif name in ("stereo", "mix"):
        stems = {path.stem: read(path) for path in folder.glob("*.wav") if path.stem != "residual"}
        likeness = np.abs(np.corrcoef(np.vstack([voices, *stems.values()]))[: len(voices), len(voices) :])
        assert len(stems) == 2 + (name == "stereo") and likeness.max(0).min() > (0.9 if name == "stereo" else 0.6)
        assert "alice" not in stems or likeness[:, list(stems).index("alice")].argmax() == 0
    else:
        inside = (scene.onsets_s >= start) & (scene.onsets_s < start + facts["audio"]["duration_s"])
        assert facts["pulses"] == pytest.approx(int(inside.sum()), abs=1), folder


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_commands_examples_and_links_work(page, users_files):
    for line in "".join(blocks(page, "sh")).splitlines():
        if match := re.search(r"(?:^|&& )sepkit-(separate|train)(.*)", line):
            assert not run(match[1], *shlex.split(match[2], comments=True), *BRIEFLY[match[1]]), line
    for path in Path().rglob("summary.json"):
        check_result(path.parent, *users_files)
    names = {}
    for code in blocks(page, "python"):
        exec(code, names)
    if names:
        assert snr(0.01 * users_files[0].background, names["background"]) > 0 and Path("alice.safetensors").exists()
        assert names["result"].converged.all() and names["atoms"].grad.any()
    for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / link).exists()


def test_the_reference_names_every_key():
    text = (ROOT / "docs/reference.md").read_text("utf-8")
    names = {x.name for kind in (Separate, Train, *METHODS.values()) for x in fields(kind)}
    assert not [name for name in names if f"`{name}`" not in text]
