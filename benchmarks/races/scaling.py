"""How the default method's time grows, through the Python API."""

from common import speech, timed

import sepkit
from sepkit import scenes

MINUTES = (1, 4, 16)
HEADER = ("`sepkit.separate`, seconds", *(f"{n} min" for n in MINUTES))


def rows(options):
    for rate in (8000, 16_000, 48_000, 96_000):
        scene = scenes.stun_scene(speech(options, 2, rate, 60), rate)
        audios = (scene.mixture.repeat(n) for n in MINUTES)
        times = [timed(lambda: sepkit.separate(audio, rate, known=scene.examples), 2)[0] for audio in audios]
        yield f"{rate // 1000} kHz", *(f"{x:.2f}" for x in times)
