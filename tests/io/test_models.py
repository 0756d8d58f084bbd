import pytest
import torch

from sepkit import InputError
from sepkit.io import models


def test_a_model_survives_saving(talkers, model_folder):
    saved, loaded = talkers[0]["low"], models.load_model(model_folder / "low.safetensors")
    assert torch.equal(loaded.atoms, saved.atoms) and (loaded.rate, loaded.atom_rate) == (8000, 8000)
    torch.testing.assert_close(loaded.exemplars, saved.exemplars, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:-100], "damaged"),
        (lambda data: data[:-100] + bytes(99) + b"1", "checksum"),
        (lambda data: data.replace(b'version\\": 2', b'version\\": 9'), "version 9.*upgrade"),
        (lambda data: data.replace(b'version\\": 2', b'version\\": 1'), "checksum"),
        (lambda data: data.replace(b'atom_rate\\": 8', b'atom_rate\\": 9'), "checksum"),
        (lambda data: data.replace(b'"F32"', b'"I32"'), "checksum"),
        (lambda data: b"\x80\x02}q\x00.", "not a model"),
    ],
)
def test_a_damaged_newer_or_foreign_model_gets_a_clear_message(model_folder, tmp_path, damage, words):
    (tmp_path / "x.safetensors").write_bytes(damage((model_folder / "low.safetensors").read_bytes()))
    with pytest.raises(InputError, match=rf"x\.safetensors: .*{words}"):
        models.load_model(tmp_path / "x.safetensors")
