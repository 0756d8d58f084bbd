"""The default command, from starting Python to its last file, beside ffmpeg's click remover if that is installed."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import soundfile
import torch
from commands import python, repeated, scratch, separate, stun_scenes
from common import adeclick, mean_snr, music, speech, timed, write

import sepkit
from races import HEADER, THREADS, aim, duration, race

__all__ = ["HEADER", "rows"]
RATE, GPU_PACE = 16_000, 5000
"""The pace is the target for a large batch on a GPU, in times real time."""


def mixtures(drawn):
    return [0.1 * scene.mixture[None] for scene in drawn]


def clips(drawn, count):
    return [0.1 * drawn[k % len(drawn)].mixture.roll(97 * k) for k in range(count)]


def accuracy(scene, *paths):
    """Of the background, in the first scene."""
    truth = 0.1 * scene.background
    found = (mean_snr(truth, torch.tensor(soundfile.read(path, len(truth), dtype="f4")[0])) for path in paths)
    return " against ".join(f"{x:.1f}{' dB' * (k == 0)}" for k, x in enumerate(found))


def alone(work, seconds, ours, pace, quality):
    """A row with no peer. `pace` is the target in times real time, if any."""
    verdict = f"{pace}× real time" + " **missed**" * (seconds / ours < pace) if pace else ""
    return f"{work} ({seconds / ours:.0f}× real time)", duration(ours), "", "", "", verdict, quality


def beside_adeclick(work, seconds, ours, paths, scene, *, lead=None, pace=None):
    """ffmpeg gets as many processes as there are threads."""
    result = f"out/{paths[0].stem}/background.wav"
    row = alone(work, seconds, ours, pace, accuracy(scene, result))
    if not shutil.which("ffmpeg"):
        return row
    with ThreadPoolExecutor(THREADS) as runners:
        theirs = timed(lambda: list(runners.map(lambda path: adeclick(path, f"peer{path.name}"), paths)), 2)[0]
    raced = race(row[0], ours, "`adeclick`", theirs, lead, accuracy(scene, result, f"peer{paths[0].name}"))
    return *raced[:5], raced[5] or row[5], raced[6]


def least(options, *keys):
    """A GPU's commands take long to start, so each runs once."""
    return min(separate(options, *keys, "known=known")[0] for _ in range(aim(options, 2, 1)))


def start(options):
    ours = least(options, repeated(mixtures(stun_scenes(options, RATE, 10, 1)), RATE, 1))
    floor = min(python("-c", "import torch")[0] for _ in range(aim(options, 2, 1)))
    verdict = aim(options, "2 s more" + " **missed**" * (ours > floor + 2), "")
    return (
        "10 s at 16 kHz",
        duration(ours),
        "`import torch`",
        duration(floor),
        f"{abs(ours - floor):.1f} s {'more' if ours > floor else 'less'}",
        verdict,
        "",
    )


def one_file(options, name, rate, minutes, background, lead):
    drawn = stun_scenes(options, rate, 10, background=background)
    ours = least(options, repeated(mixtures(drawn), rate, 6 * minutes))
    work = f"{minutes} minutes of {name} at {rate / 1000:g} kHz"
    return beside_adeclick(work, 60 * minutes, ours, [Path("long.wav")], drawn[0], lead=lead)


def many_files(options, count, seconds, **targets):
    drawn, folder = stun_scenes(options, RATE, seconds), Path(f"{count}x{seconds}")
    paths = [write(folder / f"{k}.wav", clip, RATE) for k, clip in enumerate(clips(drawn, count))]
    ours = least(options, f"input={folder}")
    return beside_adeclick(f"{count} files of {seconds} s", count * seconds, ours, paths, drawn[0], **targets)


def many_arrays(options, count, seconds, pace=None):
    """In a process that has already run the method, on tensors that are on the device."""
    drawn = stun_scenes(options, RATE, seconds)
    audios = clips(drawn, count)
    ours, results = timed(lambda: sepkit.separate_many(audios, RATE, known=drawn[0].examples), 2)
    quality = mean_snr(0.1 * drawn[0].background, results[0].stems["background"])
    return alone(f"`separate_many`, {count} clips of {seconds} s", count * seconds, ours, pace, f"{quality:.1f} dB")


def rows(options):
    with scratch():
        yield start(options)
        yield one_file(options, "speech", RATE, options.minutes, speech, aim(options, 1))
        if aim(options, True):
            yield one_file(options, "music", 44_100, max(1, options.minutes // 4), music, None)
        yield many_files(options, aim(options, 40, 400), 60, pace=aim(options, None, GPU_PACE))
        yield many_files(options, 128, 5, lead=aim(options, 0.4))
        yield many_arrays(options, aim(options, 32, 256), 5)
        yield many_arrays(options, aim(options, 8, 64), 60, aim(options, None, GPU_PACE))
