"""The default command, from starting Python to its last file, beside ffmpeg's click remover."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import soundfile
import torch
from commands import python, repeated, scratch, separate, stun_scenes
from common import adeclick, mean_snr, music, speech, timed, write

from races import HEADER, THREADS, aim, duration, race

__all__ = ["HEADER", "rows"]


def mixtures(drawn):
    return [0.1 * scene.mixture[None] for scene in drawn]


def accuracy(scene, ours, theirs):
    """Of the background, in the first scene."""
    truth = 0.1 * scene.background
    own, other = (
        mean_snr(truth, torch.tensor(soundfile.read(path, len(truth), dtype="f4")[0])) for path in (ours, theirs)
    )
    return f"{own:.1f} dB against {other:.1f}"


def one_file(options, name, rate, minutes, background, target):
    drawn = stun_scenes(options, rate, 10, background=background)
    key = repeated(mixtures(drawn), rate, 6 * minutes)
    ours = min(separate(options, key, "known=known")[0] for _ in range(2))
    theirs = timed(lambda: adeclick("long.wav", "peer.wav"), 2)[0]
    work = f"{minutes} minutes of {name} at {rate / 1000:g} kHz ({60 * minutes / ours:.0f}× real time)"
    return race(work, ours, "`adeclick`", theirs, target, accuracy(drawn[0], "out/long/background.wav", "peer.wav"))


def many_files(options, count, seconds, real_time):
    """ffmpeg gets as many processes as there are threads."""
    drawn, folder = stun_scenes(options, 16_000, seconds), Path(f"{count}x{seconds}")
    paths = [write(folder / f"{k}.wav", 0.1 * drawn[k % 8].mixture.roll(97 * k), 16_000) for k in range(count)]
    ours = separate(options, f"input={folder}", "known=known")[0]
    with ThreadPoolExecutor(THREADS) as runners:
        theirs = timed(lambda: list(runners.map(lambda path: adeclick(path, f"peer{path.name}"), paths)))[0]
    pace = count * seconds / ours
    row = race(f"{count} files of {seconds} s ({pace:.0f}× real time)", ours, "`adeclick`", theirs, None)
    verdict = f"{real_time}× real time" + " **missed**" * (pace < real_time) if real_time else ""
    return *row[:5], verdict, accuracy(drawn[0], "out/0/background.wav", "peer0.wav")


def rows(options):
    with scratch():
        key = repeated(mixtures(stun_scenes(options, 16_000, 10, 1)), 16_000, 1)
        ours = min(separate(options, key, "known=known")[0] for _ in range(3))
        floor = min(python("-c", "import torch")[0] for _ in range(3))
        verdict = aim(options, "2 s more" + " **missed**" * (ours > floor + 2), "")
        yield (
            "10 s at 16 kHz",
            duration(ours),
            "`import torch`",
            duration(floor),
            f"{ours - floor:.1f} s more",
            verdict,
            "",
        )
        yield one_file(options, "speech", 16_000, options.minutes, speech, aim(options, 0.5))
        yield one_file(options, "music", 44_100, max(1, options.minutes // 4), music, None)
        yield many_files(options, aim(options, 40, 400), 60, aim(options, None, 5000))
        yield many_files(options, 100, 5, None)
