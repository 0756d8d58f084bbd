import pytest
import torch

from sepkit.scenes.rooms import SOUND_M_S, Room


def test_the_direct_sound_comes_after_its_flight_and_falls_with_distance():
    room, distances = Room.drawn(0.2), torch.tensor([20.0, 40]) * SOUND_M_S / 16_000
    responses = room.response(
        room.around(distances, torch.tensor([10.0, 100])), room.around(0, torch.zeros(())), 16_000
    )
    peaks, places = responses.max(-1)
    assert places.tolist() == [20, 40]
    torch.testing.assert_close(peaks, 1 / distances, rtol=0.03, atol=0)


@pytest.mark.parametrize(("echo_s", "seed"), [(0.2, 0), (0.4, 1), (0.6, 2)])
def test_the_echo_lasts_as_long_as_was_asked(echo_s, seed):
    room = Room.drawn(echo_s, seed)
    response = room.response(room.around(1.5, torch.tensor(30.0)), room.around(0, torch.zeros(())), 8000)
    left = response.square().flip(0).cumsum(0).flip(0)
    left_db = 10 * (left / left[0]).log10()
    assert 3 * float(((left_db < -10) & (left_db > -30)).sum()) / 8000 == pytest.approx(echo_s, rel=0.25)
