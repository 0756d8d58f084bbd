from dataclasses import replace

import pytest
import torch

from sepkit import scenes
from sepkit.dsp.lockstep import in_lockstep
from sepkit.dsp.wiener import Noise
from sepkit.pulses.fits import Fits
from sepkit.pulses.remove.alignment import aligned
from sepkit.pulses.remove.leftover import NEGLIGIBLE, left_over
from sepkit.pulses.remove.responses import Room, shared_sounds
from sepkit.pulses.remove.steady import Drone, Lines
from sepkit.pulses.remove.variances import unshared_sound
from sepkit.scenes.sounds import Draw
from tests.helpers import snr, voice
from tests.test_devices import Launches

RATE = 8000


def clips(sound, **options):
    """Unequal in length and in pulses, at about unit level: (mixture, truth, pulses)."""
    for seed in range(3):
        speech = voice(rate=RATE, seconds=2, seed=seed)[: 2 * RATE - 777 * seed]
        scene = scenes.drawn_scene(speech, RATE, sound, seed=seed, count=12 + seed, period_s=0.1, **options)
        times, level = scene.onsets_s * RATE, scene.mixture.std()
        yield scene.mixture / level, scene.known / level, Fits.at(times, scene.kinds, torch.ones(len(times)))


def as_alone(function, items, least_db=40):
    """Its results in a batch, which must be those that it gives alone, in fewer than twice one item's launches."""
    with Launches() as alone:
        expected = [function(item) for item in items]
    with Launches() as together:
        found = in_lockstep(function, items)
    assert min(map(snr, expected, found, strict=True)) > least_db
    assert together.counts["launches"] < 2 * alone.counts["launches"] / len(items)
    return found


def test_echoing_sounds_give_in_a_batch_what_they_give_alone(monkeypatch):
    monkeypatch.setattr("sepkit.pulses.remove.responses.ROUNDS", 3)

    def sound(clip):
        audio, _, pulses = clip
        return shared_sounds(
            audio, RATE, pulses, Room(0 * pulses.kind, 800, None, 96, 80, None, False), 1e9, relabel=False
        ).sound

    given = list(clips("click", echo_s=0.2, level_db=20))
    assert all(snr(truth, found) > 10 for (_, truth, _), found in zip(given, as_alone(sound, given), strict=True))


@pytest.mark.parametrize("shown", [False, True])
def test_varying_sounds_give_in_a_batch_what_they_give_alone(shown):
    def sound(clip):
        audio, truth, pulses = clip
        examples = truth[int(pulses.time[0]) - 640 :][None, :1400] if shown else None
        return unshared_sound(audio, RATE, pulses, 200 + 9 * len(pulses), examples, 0 * audio, sharp=False)[0]

    given = list(clips("burst", level_db=15))
    assert all(snr(truth, found) > 6 for (_, truth, _), found in zip(given, as_alone(sound, given), strict=True))


def test_rough_times_come_into_step_in_a_batch():
    def errors(clip):
        audio, _, pulses = clip
        rough = replace(pulses, time=pulses.time + 5 * torch.arange(len(pulses)).sin())
        return aligned(audio, RATE, rough, 80) - pulses.time + 100

    assert all(x.std() < 0.3 for x in as_alone(errors, list(clips("click", level_db=20)), 80))


def test_what_templates_leave_is_judged_for_each_recording_of_a_batch():
    given = [(*clip, share) for clip, share in zip(clips("click", level_db=20), (1, 0.5, 0), strict=True)]
    exact, half, silent = in_lockstep(lambda x: left_over(x[0], x[3] * x[1], x[2], rate=RATE), given)
    assert exact < NEGLIGIBLE < half and silent is None


def test_steady_sounds_give_in_a_batch_what_they_give_alone():
    draw = Draw(3, RATE, torch.zeros(0))
    engine = draw.coloured(draw.normal(3 * RATE), 200, 1) + torch.sin(0.1 * torch.arange(3 * RATE))
    drone, lines = Drone.of(engine[:RATE], RATE, vouched=False), Lines.of(engine[None], RATE, 0.1)
    given = [engine[None, RATE + 999 * k :] * (1 + k) for k in range(3)]
    for function in (drone.heard_in, lines.heard_in, lambda x: Noise.of(x, RATE).removed_from(x + x.flip(1), RATE)):
        assert all(x.any() for x in as_alone(function, given))
