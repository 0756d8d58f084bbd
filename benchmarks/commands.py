"""Write recordings into a scratch folder, and run the whole command on them."""

import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir, closing, contextmanager
from pathlib import Path

from common import ROOT, speech, write

from sepkit import scenes
from sepkit.io.audio import StemWriter

# A child starts with its parent's peak memory, so a small process in between does the measuring.
MEASURE = """import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)"""


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        yield


def python(*words):
    """Seconds, and peak megabytes."""
    output = subprocess.check_output([sys.executable, "-c", MEASURE, sys.executable, *words], text=True)
    return tuple(map(float, output.split()[-2:]))


def separate(options, *keys):
    """`python` for the command, whose results are left in `out`."""
    shutil.rmtree("out", ignore_errors=True)
    return python(str(ROOT / "separate.py"), f"device={options.device}", "output=out", *keys)


def stun_scenes(options, rate, seconds, count=8, background=speech):
    """Scenes, whose examples are written to `known`."""
    drawn = [scenes.stun_scene(background(options, k, rate, seconds), rate, seed=k) for k in range(count)]
    for name, example in drawn[0].examples.items():
        write(Path(f"known/{name}.wav"), example, rate)
    return drawn


def pool(options, rate, seconds, count=8):
    return [0.1 * scene.mixture[None] for scene in stun_scenes(options, rate, seconds, count)]


def repeated(pieces, rate, count):
    with closing(StemWriter(Path("long.wav"), rate, len(pieces[0]), count * pieces[0].shape[1])) as writer:
        for k in range(count):
            writer.write(pieces[k % len(pieces)])
    return "input=long.wav"
