"""The whole command: many short files, time and memory against length, and its pace beside ffmpeg's adeclick."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import torch
from common import MIXING, ROOT, adeclick, arguments, speech, table, timed, write

import sepkit
from sepkit import scenes
from sepkit.io.audio import StemWriter
from sepkit.io.models import save_model
from sepkit.methods import METHODS

OPTIONS = arguments(__doc__, ("clips", "lengths", "long"), clips=1000, seconds=30, minutes=40)
RATE = 16_000
# A child starts with its parent's peak memory, so a small process in between does the measuring.
MEASURE = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def run(*words):
    """Seconds, and peak megabytes."""
    seconds, output = timed(
        lambda: subprocess.check_output([sys.executable, "-c", MEASURE, sys.executable, *words], text=True)
    )
    return seconds, int(output.split()[-1]) / 1024


def separate(*keys):
    figures = run(str(ROOT / "separate.py"), f"device={OPTIONS.device}", "output=out", *keys)
    shutil.rmtree("out")
    return figures


def pool(rate, seconds, count=8):
    drawn = [scenes.stun_scene(speech(OPTIONS, k, rate, seconds), rate, seed=k) for k in range(count)]
    for name, example in drawn[0].examples.items():
        write(Path(f"known/{name}.wav"), example, rate)
    return [0.1 * scene.mixture[None] for scene in drawn]


def repeated(pieces, rate, count):
    with closing(StemWriter(Path("long.wav"), rate, len(pieces[0]), count * pieces[0].shape[1])) as writer:
        for k in range(count):
            writer.write(pieces[k % len(pieces)])
    return "input=long.wav"


def clips():
    pieces = pool(RATE, 5, 40)
    for k in range(OPTIONS.clips):
        write(Path(f"clips/{k}.wav"), pieces[k % 40].roll(97 * k), RATE)
    seconds, _ = separate("input=clips", "known=known")
    table(
        "Many files",
        ("5 s clips at 16 kHz", "seconds", "files per second"),
        [(OPTIONS.clips, seconds, OPTIONS.clips / seconds)],
    )


def lengths():
    pulses, voices = pool(RATE, 10), torch.stack([speech(OPTIONS, k, RATE, 10) for k in range(3)])
    for k, voice in enumerate(voices):
        save_model(sepkit.train(voice, RATE, n_atoms=200, steps=5), Path(f"models/{k}.safetensors"))
    talkers, counts = [0.05 * MIXING["3 from 2"].to(voices) @ voices], [OPTIONS.seconds // 10 * n for n in (1, 4)]

    def row(method):
        many = method in ("wiener", "basis_pursuit")
        keys = (f"method={method}", "dictionaries=models" if many else "known=known")
        figures = [separate(repeated(talkers if many else pulses, RATE, count), *keys) for count in counts]
        return f"`{method}`", *(f"{seconds:.1f} s, {peak:.0f} MB" for seconds, peak in figures)

    table(
        "Time and peak memory at 16 kHz",
        ("method", *(f"{10 * count} s of audio" for count in counts)),
        map(row, METHODS),
    )


def long():
    def rows():
        yield '`python -c "import torch"`', *run("-c", "import torch")
        pieces = pool(RATE, 10)
        yield "10 s at 16 kHz", *separate(repeated(pieces, RATE, 1), "known=known")
        yield (
            f"{OPTIONS.minutes} minutes at 16 kHz",
            *separate(repeated(pieces, RATE, 6 * OPTIONS.minutes), "known=known"),
        )
        yield "the same through ffmpeg's adeclick", timed(lambda: adeclick("long.wav", "peer.wav"))[0], ""
        pieces = pool(48_000, 10)
        stereo = [torch.cat([x, 0.5 * x.roll(9) + 0.002 * torch.randn_like(x)]) for x in pieces]
        for minutes in (OPTIONS.minutes // 8, OPTIONS.minutes // 2):
            yield (
                f"{minutes} minutes at 48 kHz in stereo",
                *separate(repeated(stereo, 48_000, 6 * minutes), "known=known"),
            )

    table("The default command", ("input", "seconds", "peak MB"), ((a, b, c and round(c)) for a, b, c in rows()))


if __name__ == "__main__":
    OPTIONS.speech = OPTIONS.speech and OPTIONS.speech.resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for part in OPTIONS.only:
            globals()[part]()
        os.chdir(ROOT)
