from itertools import pairwise

import pytest
import torch

from sepkit.methods.protocol import Parts
from sepkit.pipeline.streaming import Piece
from sepkit.reporting.clock import clock, ticks
from sepkit.reporting.overview import COLUMNS, RANGE_DB, ROWS, Overview
from sepkit.reporting.preview import BASE, BLOCK, Preview, encoded
from tests.second_device import FAR, SecondDevice

RATE = 8000


def overview_of(audio, cuts=()):
    overview = Overview(RATE, audio.shape[-1])
    for start, stop in pairwise([0, *cuts, audio.shape[-1]]):
        own = audio[:, start:stop]
        overview.add(Piece(start, own, Parts({"half": own / 2}, own)))
    return overview


@pytest.mark.parametrize("level", [1e-20, 1.0, 1e20])
def test_a_click_shows_wherever_it_falls_and_on_any_channel(level):
    audio = torch.zeros(3, COLUMNS * 640)
    places = torch.cat([torch.arange(160) * 3201, torch.tensor([550_399, 560_000, audio.shape[1] - 1])])
    audio[places % 3, places] = level
    overview = overview_of(audio, cuts=(550_400, 560_000))
    lit = torch.nn.functional.max_pool1d(overview.shades()[0].amin(0)[None], 3, 1, 1)[0] > 1 - 6.5 / RANGE_DB
    assert lit[places // 640].all() and not lit.all()
    assert (overview.peaks[0] > 0).nonzero()[:, 0].tolist() == (places // 640).tolist()
    assert overview.mean_squares()[1] == pytest.approx(len(places) * level**2 / 4 / audio.numel(), rel=1e-4, abs=0)


def test_a_short_quiet_tone_shows_beside_a_louder_sound_in_its_column():
    time = torch.arange(60 * RATE) / RATE
    audio = torch.sin(2 * torch.pi * 200 * time)
    audio[240_100:240_260] += 0.03 * torch.sin(2 * torch.pi * 3000 * time[:160])
    row = overview_of(audio[None]).shades()[0, ROWS // 4, 1:-1]
    assert row.argmax() + 1 == COLUMNS // 2 and row.max() > row.median() + 20 / RANGE_DB


@pytest.mark.parametrize("length", [1, 300, 200_000])
def test_the_pictures_do_not_depend_on_the_blocks(length):
    audio = torch.randn(2, length)
    cuts = sorted({x for x in (7, 100, length // 2, length - 3) if 0 < x < length})
    torch.testing.assert_close(overview_of(audio, cuts).shades(), overview_of(audio).shades(), atol=1e-3, rtol=0)


def test_the_preview_takes_a_byte_a_sample_and_next_to_nothing_for_silence():
    loud = torch.stack([torch.randn(100 * BLOCK), torch.ones(100 * BLOCK), (-1.0) ** torch.arange(100 * BLOCK)])
    data = encoded(torch.cat([loud, torch.zeros(3, 900 * BLOCK)], 1))[1]
    assert len(data) < 1.2 * loud.numel() and min(data) >= 1 and max(data) <= BASE


def test_the_pictures_and_the_preview_are_the_same_from_a_second_device(tmp_path):
    audio = torch.randn(2, 5000)

    def made(audio):
        preview = Preview(tmp_path)
        preview.add(Piece(0, audio, Parts({"half": audio / 2}, audio)))
        return [x.tobytes() for x in overview_of(audio, cuts=(2000,)).spectrograms()], preview.described()

    with SecondDevice():
        far = made(audio.to(FAR))
    assert far == made(audio)


def test_times_read_as_hours_minutes_and_seconds():
    assert [clock(59.9996, 3), clock(3725.26, 1), clock(420)] == ["0:01:00.000", "1:02:05.3", "0:07:00"]
    assert ticks(30, 600) == [(15 + 20 * k, f"0:{2 * k + 2:02}:00") for k in range(5)]
