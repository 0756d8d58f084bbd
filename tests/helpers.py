import csv
import functools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import soundfile
import torch

from sepkit import scenes
from sepkit.cli import demo, separate, train

ROOT = Path(__file__).resolve().parents[1]
RATE = 16_000


@functools.cache
def voice(name="low", rate=RATE, seconds=6, seed=0):
    """Built-in speech over a faint hiss, as any real recording has."""
    speech = demo.speech(name, rate, seconds, seed)
    return speech + 0.01 * speech.std() * torch.randn(len(speech), generator=torch.Generator().manual_seed(seed))


def stun(seconds=6, rate=RATE, seed=0, **options):
    return scenes.stun_scene(voice("low", rate, seconds, seed), rate, seed=seed, **options)


def scene_at(onsets_s, examples=None, kinds=None, seconds=6, level_db=-5, **options):
    examples = examples or {"tick": scenes.discharges(RATE, torch.zeros(0))["open"]}
    onsets_s = torch.as_tensor(onsets_s, dtype=torch.float64)
    kinds = torch.zeros(len(onsets_s), dtype=torch.long) if kinds is None else kinds
    return scenes.pulses_over(voice(seconds=seconds), RATE, examples, onsets_s, kinds, level_db=level_db, **options)


def ring(hertz, decay_s, seconds):
    time = torch.arange(round(seconds * RATE)) / RATE
    return torch.exp(-time / decay_s) * torch.sin(2 * torch.pi * hertz * time)


def snr(truth, estimate):
    truth, estimate = (np.asarray(torch.as_tensor(x).cpu(), float) for x in (truth, estimate))
    return 10 * np.log10(np.sum(truth**2) / (np.sum((truth - estimate) ** 2) + 1e-300))


def mistakes(onsets_s, events, within=0.001):
    """Pulses missed plus pulses added."""
    if not len(events):
        return len(onsets_s)
    near = np.abs(np.array([event.time_s for event in events])[:, None] - np.asarray(onsets_s)) < within
    return len(onsets_s) + len(events) - 2 * near.any(0).sum()


def share_labelled_right(scene, events):
    nearest = np.abs(events.rows["time_s"][:, None] - scene.onsets_s.numpy()).argmin(1)
    names = list(scene.examples)
    return np.mean([event.template == names[scene.kinds[k]] for event, k in zip(events, nearest, strict=True)])


def write(path, samples, rate=RATE, subtype="FLOAT"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.asarray(samples).T, rate, subtype)
    return Path(path)


def read(path):
    return soundfile.read(path)[0].T


def table(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def summary(folder):
    return json.loads((Path(folder) / "summary.json").read_text("utf-8"))


def run(command, *arguments):
    """Run a command in this process, which spares its start-up. Returns its error message, or ""."""
    before, sys.argv = sys.argv, [f"{command}.py", *map(str, arguments)]
    try:
        {"separate": separate.command, "train": train.main}[command]()
    except SystemExit as stop:
        return str(stop.code or "")
    finally:
        sys.argv = before
    return ""


def start(command, *arguments, **options):
    """Start a command in a process of its own."""
    words = [sys.executable, ROOT / f"{command}.py", *map(str, arguments)]
    return subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def finish(process):
    output = process.communicate(timeout=120)[0]
    assert process.returncode == 0, output
    return output
