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
    # Where the source is absent or rare, every window is searched.
    scene = scenes.stun_scene(speech(options, 2, 16_000, 60), 16_000)
    for name, known in (("with examples", scene.examples), ("with none", None)):
        times = [timed(lambda: sepkit.separate(scene.background.repeat(n), 16_000, known=known))[0] for n in MINUTES]
        yield f"16 kHz, no source, {name}", *(f"{x:.2f}" for x in times)
