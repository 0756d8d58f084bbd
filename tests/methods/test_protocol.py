"""A method of each sort, added as the manual says."""

from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import sepkit
from sepkit.cli import config
from sepkit.methods import METHODS
from sepkit.methods.protocol import Blocks, Notes, Parts
from tests.helpers import RATE, read, run, summary, voice, write


@dataclass(frozen=True)
class Gate:
    """Whatever passes a share of the example's peak is the known sound."""

    share: float = 0.5

    def fit(self, recording, given):
        return FittedGate(
            self.share * float(given.examples[0].audio.max()), Blocks.lasting(1, 0.1, recording.rate), Notes()
        )


@dataclass(frozen=True)
class FittedGate:
    level: float
    blocks: Blocks
    notes: Notes

    def apply(self, audio):
        background = audio.clamp(-self.level, self.level)
        return Parts({"known": audio - background, "background": background}, background)


@dataclass(frozen=True)
class Inverse:
    """Undo a square mixing matrix."""

    def fit(self, recording, given):
        return FittedInverse(given.mixing.inverse(), Blocks.lasting(1, 0.1, recording.rate), Notes(sources=("a", "b")))


@dataclass(frozen=True)
class FittedInverse:
    matrix: torch.Tensor
    blocks: Blocks
    notes: Notes

    def apply(self, audio):
        return Parts(dict(zip("ab", (self.matrix @ audio)[:, None], strict=True)), 0 * audio)


@pytest.fixture(autouse=True)
def added(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(METHODS, "gate", Gate)
        patch.setitem(METHODS, "inverse", Inverse)
        config.register()
        yield
    config.register()


def test_a_method_for_a_repeating_sound(case):
    assert not run("separate", "input=mix.wav", "known=known/open.wav", "method=gate", "method.share=0.1")
    level = 0.1 * float(case.examples["open"].max())
    assert read("separated/mix/background.wav") == pytest.approx(case.mixture.clamp(-level, level).numpy(), abs=1e-4)
    assert summary("separated/mix")["method"] == "gate" and Path("separated/mix/report.html").exists()


def test_a_method_for_many_sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sources, mixing = (
        torch.stack([voice("low", seconds=3), voice("high", seconds=3)]),
        torch.tensor([[1, 0.5], [0.2, 1]]),
    )
    stems = sepkit.separate(mixing @ sources, RATE, mixing=mixing, method=Inverse()).stems
    torch.testing.assert_close(stems, dict(zip("ab", sources, strict=True)))
    for name, signal in {"mix": mixing @ sources, "truth/a": sources[0], "truth/b": sources[1]}.items():
        write(f"{name}.wav", signal)
    assert not run("separate", "input=mix.wav", "mixing=[[1,0.5],[0.2,1]]", "method=inverse", "reference=truth")
    assert summary("separated/mix")["scores"]["stems"]["b"]["sir_db"] > 80
