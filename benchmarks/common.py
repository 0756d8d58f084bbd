"""What the benchmarks share: their arguments, their recordings, a timer and a Markdown table."""

import argparse
import subprocess
import time
from pathlib import Path

import numpy as np
import soundfile
import torch

from sepkit.cli import demo
from sepkit.dsp.metrics import snr
from sepkit.dsp.resampling import resample
from sepkit.io.audio import open_audio

ROOT = Path(__file__).resolve().parents[1]
ANGLES = torch.tensor([17.0, 77, 137]).deg2rad()
MIXING = {
    "4 from 3": torch.tensor([[1.0, 1, -1, -1], [1, -1, 1, -1], [1, -1, -1, 1]]) / 3**0.5,
    "3 from 2": torch.stack([ANGLES.cos(), ANGLES.sin()]),
    "2 from 1": torch.ones(1, 2),
}


def arguments(description, parts=(), **extra):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--speech", type=Path, help="a folder with a file or subfolder per speaker (default: built-in)")
    parser.add_argument("--music", type=Path, help="a folder of pieces, each over 40 s long")
    parser.add_argument("--device", default="cpu")
    if parts:
        parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    for name, default in extra.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    options = parser.parse_args()
    options.speech, options.music = (path and path.resolve() for path in (options.speech, options.music))
    return options


def speakers(options):
    return [str(path) for path in sorted(options.speech.iterdir())] if options.speech else ["low", "high"]


def speech(options, k, rate, seconds):
    """The k-th speaker, at an RMS of 1."""
    names = speakers(options)
    audio = demo.speech(names[k % len(names)], rate, seconds, k // len(names))
    return (audio / audio.std()).to(options.device)


def whole(source, rate):
    parts = []
    for path in demo.speaker_files(str(source)):
        with open_audio(path) as file:
            parts.append(resample(file.recording.read(0, file.recording.length).mean(0), file.recording.rate, rate))
    return torch.cat(parts)


def music(options, k, rate, seconds):
    """The k-th piece, at an RMS of 1; without `--music`, a speaker stands in."""
    if not options.music:
        return speech(options, k, rate, seconds)
    pieces = sorted(options.music.iterdir())
    audio = demo.speech(str(pieces[k % len(pieces)]), rate, seconds, k // len(pieces))
    return (audio / audio.std()).to(options.device)


def cast(options, k, rate, seconds=6):
    """Three speakers and a piece of music: each one's training audio (up to a minute), and its last seconds."""
    names = speakers(options)
    pieces = sorted(options.music.iterdir()) if options.music else names
    sources = [whole(names[(2 * k + j) % len(names)], rate) for j in range(3)] + [whole(pieces[k % len(pieces)], rate)]
    tests = torch.stack([x[-(seconds + 1) * rate : -rate] for x in sources]).to(options.device)
    heard = [x[: -(seconds + 2) * rate][: 60 * rate].to(options.device) for x in sources]
    return heard, 0.05 * tests / tests.std(1, keepdim=True)


def timed(work, repeats=1):
    """The least time of some runs, and the last result."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return min(seconds), result


def mean_snr(truth, estimate):
    """In dB, each capped at 60 so that one exact result cannot carry a mean."""
    return float(snr(truth.cpu(), torch.as_tensor(estimate).cpu()).clamp(max=60).mean())


def sources_of(result):
    return torch.stack([x for name, x in result.stems.items() if name != "residual"])


def write(path, samples, rate):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.asarray(samples.cpu()).T, rate, "FLOAT")
    return path


def adeclick(source, target):
    subprocess.run(
        ["ffmpeg", "-v", "error", "-y", "-i", source, "-af", "adeclick", "-c:a", "pcm_f32le", target], check=True
    )


def table(title, header, rows):
    """Print rows as they come, and return the whole table."""
    lines = [f"\n### {title}\n\n| {' | '.join(header)} |\n|{' --- |' * len(header)}"]
    print(lines[0], flush=True)
    for row in rows:
        lines.append(f"| {' | '.join(f'{x:.1f}' if isinstance(x, float) else str(x) for x in row)} |")
        print(lines[-1], flush=True)
    return "\n".join(lines) + "\n"
