"""What the benchmarks share: their arguments, their recordings, a timer and a Markdown table."""

import argparse
import functools
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import soundfile
import torch

from sepkit.cli import demo
from sepkit.dsp.metrics import snr
from sepkit.dsp.recording import Example
from sepkit.dsp.resampling import resample
from sepkit.io.audio import open_audio
from sepkit.scenes.sounds import SOUNDS, Draw, drawn_scene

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


def onset_f1(times_s, onsets_s, within_s):
    """One common offset of up to `within_s` is allowed."""
    if not (len(times_s) and len(onsets_s)):
        return 0.0
    lags = np.asarray(times_s)[:, None] - np.asarray(onsets_s)
    offset = np.median(np.take_along_axis(lags, np.abs(lags).argmin(0)[None], 0))
    near = np.abs(lags - np.clip(offset, -within_s, within_s)) < within_s
    return 2 * min(near.any(0).sum(), near.any(1).sum()) / sum(near.shape)


@functools.cache
def _collection(source, rate):
    return whole(source, rate)


def background_of(options, draw, seconds, *, with_music):
    """One speaker, several at once, music, or clutter with or without a speaker; over a faint hiss."""
    length, sort = round(seconds * draw.rate), draw.between(0, 1)

    def excerpt(sources):
        audio = _collection(sources[int(draw.between(0, len(sources)))], draw.rate)
        audio = audio.roll(int(draw.between(0, len(audio)))).repeat(length // len(audio) + 1)[:length]
        return (audio / audio.std()).to(draw.like)

    voices = speakers(options)
    if sort < 0.25:
        audio = draw.clutter(length) + (excerpt(voices) if sort < 0.08 else 0)
    elif sort < 0.45 and with_music and options.music:
        audio = excerpt(sorted(options.music.iterdir()))
    else:
        audio = sum(excerpt(voices) for _ in range(round(draw.scale(2, 6)) if sort > 0.85 else 1))
    if draw.between(0, 1) < 0.12:  # a hum, whose partials beat within a band
        turn = 2 * torch.pi * draw.scale(30, 250) * draw.clock(seconds).double()
        hum = sum(draw.normal(1) / k * torch.sin(k * turn + k * k) for k in range(1, 9)).float()
        audio = audio / audio.std() + draw.scale(0.1, 30) * hum
    return 0.03 * (audio / audio.std() + draw.scale(1e-4, 0.03) * draw.normal(length))


def edited(audio, draw):
    """As if it had been made at a lower rate, and then cut and joined a few times."""
    spectrum = torch.fft.rfft(audio)
    band = torch.linspace(0, 1 / draw.between(0.4, 1.2), len(spectrum)).to(audio)
    audio = torch.fft.irfft(spectrum * (40 * (1 - band)).sigmoid(), len(audio))
    cuts = sorted(int(draw.between(0, len(audio))) for _ in range(round(draw.scale(2, 12))))
    return torch.cat(audio.tensor_split(cuts)[::-1])


def drawn_case(options, seed, rate, absent=0.35, edits=False, **fixed):
    """A scene of any sort, or None if the source is absent; the audio; and the examples, as a user might give them."""
    draw = Draw(10**6 + seed, rate, torch.zeros(0, device=options.device))
    told = ("file", "mark", "nothing", "file", "nothing", "stretch", "mark")[seed % 7]
    told = fixed.pop("told", told)
    background = background_of(options, draw, draw.scale(3, 14), with_music=told != "nothing")
    background = edited(background, draw) if edits else background
    sound, place = list(SOUNDS)[int(draw.between(0, len(SOUNDS)))], draw.between(0, 1)
    sound = fixed.pop("sound", sound)
    settings = {
        "seed": seed,
        "level_db": draw.between(-20 if sound == "click" else -4, 16),
        "echo_s": draw.between(0.15, 0.5) * (place > 0.4),
        "speed": draw.scale(0.03, 0.3) * (place > 0.8),
        "steady": told in ("nothing", "stretch") or draw.between(0, 1) < 0.5,
        "count": round(draw.scale(5 if told == "nothing" else 1.5, 40 if place > 0.8 else 150)),
    }
    scene = drawn_scene(background, rate, sound, **settings | fixed)
    there = draw.between(0, 1) > absent and len(scene.onsets_s) > (4 if told == "nothing" else told != "file")
    audio, first = scene.mixture if there else background, float(scene.onsets_s[0])
    start, stop = (
        max(0.0, first - draw.scale(0.01, 0.1)),
        first + len(scene.examples[sound]) / rate + draw.scale(0.02, 0.2),
    )
    if told == "stretch" and there:  # from other pulses than the recording's
        audio = audio[round(start * rate) + 2 * rate :] if len(audio) > (start + 4) * rate else audio
        cut_s = (len(background) - len(audio)) / rate
        onsets_s = scene.onsets_s[scene.onsets_s > cut_s] - cut_s
        there, scene = len(onsets_s) > 0, replace(scene, onsets_s=onsets_s)
    examples = {
        "nothing": (),
        "file": (Example(sound, scene.examples[sound], rate),),
        "mark": (
            Example(sound, (audio if there else scene.mixture)[round(start * rate) : round(stop * rate)], rate, start),
        ),
        "stretch": (Example(sound, scene.known[round(start * rate) :][: 2 * rate], rate),),
    }[told]
    if not there and told == "mark":  # the marked sound is heard once
        audio = audio.clone()
        audio[round(start * rate) : round(stop * rate)] = examples[0].audio
    return scene if there else None, audio, examples
