import pytest
import torch

from sepkit.dsp.recording import Recording
from sepkit.mixtures.choice import Choice
from sepkit.mixtures.sample import Sample
from sepkit.scenes.rooms import Room, heard_through
from tests.methods.test_many_sources import panned, three


def model_of(audio):
    return Choice.of(Sample.of(Recording.of(audio, 8000))).model


@pytest.mark.parametrize(
    "change",
    [lambda x: x + 0.2 * torch.randn(x.shape), lambda x: x[:, :8192].repeat(1, 4), lambda x: x[:, :6000]],
    ids=["noisy", "looped", "brief"],
)
def test_a_panned_mix_is_no_room(change):
    assert model_of(change(panned(15.0, 45, 75) @ three())) == "instantaneous"


@pytest.mark.parametrize("radius", [0.01, 0.06, 0.95])
def test_a_room_is_one_even_with_microphones_close_together_or_close_to_the_mouths(radius):
    room = Room.drawn(0.2)
    mouths, microphones = room.around(1.0, torch.tensor([0.0, 90, 180])), room.around(radius, torch.tensor([0.0, 180]))
    assert model_of(heard_through(three()[:, None], room.response(mouths[:, None], microphones, 8000)).sum(0)) == "room"
