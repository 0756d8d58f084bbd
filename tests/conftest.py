import os

import pytest
import torch
from hypothesis import settings

import sepkit
from sepkit.io.models import save_model
from tests import helpers

settings.register_profile("quick", max_examples=15, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def talkers():
    """Models of the two built-in voices, and three seconds of each that they never heard, at 8 kHz."""
    voices = {name: helpers.voice(name, 8000, 14) for name in ("low", "high")}
    models = {name: sepkit.train(x[:88_000], 8000, steps=12, n_exemplars=1200) for name, x in voices.items()}
    unheard = torch.stack([x[88_000:] / x[88_000:].std() for x in voices.values()])
    return models, 0.05 * unheard


@pytest.fixture(scope="session")
def model_folder(talkers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, model in talkers[0].items():
        save_model(model, folder / f"{name}.safetensors")
    return folder


@pytest.fixture
def case(tmp_path, monkeypatch):
    """A working folder with mix.wav, its examples in known/ and its true stems in truth/."""
    monkeypatch.chdir(tmp_path)
    scene = helpers.stun(seconds=3)
    signals = {"mix": scene.mixture, "truth/known": scene.known, "truth/background": scene.background}
    for name, samples in (signals | {f"known/{name}": x for name, x in scene.examples.items()}).items():
        helpers.write(tmp_path / f"{name}.wav", samples, scene.rate)
    return scene
