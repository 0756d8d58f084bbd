"""The whole command: many short files, and time and memory against length."""

from pathlib import Path

import torch
from commands import pool, repeated, scratch, separate
from common import MIXING, arguments, speech, table, write

import sepkit
from sepkit.io.models import save_model
from sepkit.methods import METHODS

OPTIONS = arguments(__doc__, ("clips", "lengths", "memory"), clips=1000, seconds=30, minutes=60)
RATE = 16_000


def clips():
    pieces = pool(OPTIONS, RATE, 5, 40)
    for k in range(OPTIONS.clips):
        write(Path(f"clips/{k}.wav"), pieces[k % 40].roll(97 * k), RATE)
    seconds, _ = separate(OPTIONS, "input=clips", "known=known")
    table(
        "Many files",
        ("5 s clips at 16 kHz", "seconds", "files per second"),
        [(OPTIONS.clips, seconds, OPTIONS.clips / seconds)],
    )


def lengths():
    pulses, voices = pool(OPTIONS, RATE, 10), torch.stack([speech(OPTIONS, k, RATE, 10) for k in range(3)])
    for k, voice in enumerate(voices):
        save_model(sepkit.train(voice, RATE, n_atoms=200, steps=5), Path(f"models/{k}.safetensors"))
    talkers, counts = [0.05 * MIXING["3 from 2"].to(voices) @ voices], [OPTIONS.seconds // 10 * n for n in (1, 4)]

    def row(method):
        many = method in ("wiener", "basis_pursuit")
        keys = (f"method={method}", "dictionaries=models" if many else "known=known")
        figures = [separate(OPTIONS, repeated(talkers if many else pulses, RATE, count), *keys) for count in counts]
        return f"`{method}`", *(f"{seconds:.1f} s, {peak:.0f} MB" for seconds, peak in figures)

    table(
        "Time and peak memory at 16 kHz",
        ("method", *(f"{10 * count} s of audio" for count in counts)),
        map(row, METHODS),
    )


def memory():
    stereo = [torch.cat([x, 0.5 * x.roll(9) + 0.002 * torch.randn_like(x)]) for x in pool(OPTIONS, 48_000, 10)]
    figures = (
        (n, *separate(OPTIONS, repeated(stereo, 48_000, 6 * n), "known=known"))
        for n in (OPTIONS.minutes // 6, OPTIONS.minutes)
    )
    table(
        "The default command at 48 kHz in stereo",
        ("minutes", "seconds", "peak MB"),
        ((n, s, round(peak)) for n, s, peak in figures),
    )


if __name__ == "__main__":
    with scratch():
        for part in OPTIONS.only:
            globals()[part]()
