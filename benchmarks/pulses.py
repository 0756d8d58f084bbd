"""The pulse method on dry clicks, beside sbmca, adeclick and noisereduce; and how well its confidence is calibrated."""

import itertools
import tempfile
from pathlib import Path

import noisereduce
import numpy as np
import soundfile
import torch
from common import adeclick, arguments, mean_snr, speech, table, write

import sepkit
from sepkit import scenes
from sepkit.dsp.tensors import generator
from sepkit.scenes.pulses import pulses_over

OPTIONS = arguments(__doc__, ("levels", "calibration", "grid"), scenes=3)
RATE, LEVELS_DB = 16_000, (-20, -10, 0, 10, 20)


def by_adeclick(scene):
    with tempfile.TemporaryDirectory() as folder:
        scale = float(scene.mixture.abs().max())
        adeclick(write(Path(folder, "in.wav"), scene.mixture / scale, RATE), Path(folder, "out.wav"))
        return scale * soundfile.read(Path(folder, "out.wav"), len(scene.mixture), fill_value=0)[0]


def by_noisereduce(scene):
    """Given a stretch of the source alone, at its true level."""
    return noisereduce.reduce_noise(
        scene.mixture.cpu().numpy(), RATE, True, scene.known[RATE // 2 : 3 * RATE].cpu().numpy()
    )


def by_sepkit(method):
    return lambda scene: sepkit.separate(scene.mixture, RATE, known=scene.examples, method=method).stems["background"]


def levels():
    voices = [speech(OPTIONS, 2 * k + 1, RATE, 8) for k in range(OPTIONS.scenes)]
    methods = {
        "`pulse`": by_sepkit("pulse"),
        "`sbmca`": by_sepkit("sbmca"),
        "adeclick": by_adeclick,
        "noisereduce": by_noisereduce,
    }
    for name, method in (methods | {"untreated": lambda scene: scene.mixture}).items():
        drawn = [
            [scenes.stun_scene(x, RATE, level_db=level, seed=k) for k, x in enumerate(voices)] for level in LEVELS_DB
        ]
        yield name, *(float(np.mean([mean_snr(scene.background, method(scene)) for scene in own])) for own in drawn)


def calibration():
    """On scenes made hard by noise. A pulse is right if a true one of its kind lies within 1 ms."""
    marks, rights = [], []
    for seed, (noise, level) in enumerate(itertools.product((0.0, 0.15, 0.25, 0.35), (-28, -22, -16, -10, -5) * 3)):
        scene = scenes.stun_scene(speech(OPTIONS, seed, RATE, 8), RATE, noise=noise, level_db=level, seed=seed)
        if events := sepkit.separate(scene.mixture, RATE, known=scene.examples).events:
            near = np.abs(events.rows["time_s"][:, None] - scene.onsets_s.cpu().numpy()) < 0.001
            rights.append((near & (events.rows["kind"][:, None] == scene.kinds.cpu().numpy())).any(1))
            marks.append(events.rows["confidence"])
    marks, rights = np.concatenate(marks), np.concatenate(rights)
    for low, high in itertools.pairwise((0, 0.5, 0.7, 0.85, 0.95, 0.99, 1)):
        if (own := (marks > low) & (marks <= high)).any():
            yield f"{low} to {high}", int(own.sum()), f"{marks[own].mean():.3f}", f"{rights[own].mean():.3f}"


def grid():
    """The paper's scene as printed, and with each onset moved by a random fraction of a sample."""
    figures = []
    for k in range(OPTIONS.scenes):
        scene = scenes.paper_scene(speech(OPTIONS, k, scenes.PAPER_RATE, 7.5), seed=k)
        moves = torch.rand(len(scene.onsets_s), generator=generator(k)).to(scene.onsets_s) / scene.rate
        moved = pulses_over(
            scene.background,
            scene.rate,
            scene.examples,
            scene.onsets_s + moves,
            scene.kinds,
            level_db=-5.5,
            noise=0,
            seed=k,
        )
        results = [(x, sepkit.separate(x.mixture, x.rate, known=x.examples)) for x in (scene, moved)]
        figures.append([mean_snr(x.known, result.stems["known"]) for x, result in results])
    yield np.mean(figures, 0).tolist()


if __name__ == "__main__":
    if "levels" in OPTIONS.only:
        table("Speech SNR in dB, against the pulses' level", ("method", *(f"{x:+} dB" for x in LEVELS_DB)), levels())
    if "calibration" in OPTIONS.only:
        table("Calibration", ("confidence", "pulses", "mean confidence", "share right"), calibration())
    if "grid" in OPTIONS.only:
        table("Pulse SNR in the paper's scene, dB", ("onsets on samples", "between samples"), grid())
