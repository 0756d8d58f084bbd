"""The built-in scenes, written as files so that they take the same path as a user's."""

from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sepkit import scenes
from sepkit.dsp.resampling import resample
from sepkit.errors import require, require_seed
from sepkit.io.audio import StemWriter, holds_audio, open_audio
from sepkit.io.files import about, expand

VOICES = Path(__file__).resolve().parents[1] / "voices"
STUN_RATE = 16_000
ECHO_S = {"room": 0.3, "stun": 0.0, "paper": 0.0}
RANGES = {"seconds": (1, 3600), "level_db": (-200, 200), "noise": (0, 1000), "speed": (0, 1)}


def speaker_files(speaker: str) -> list[Path]:
    return (
        [VOICES / f"{speaker}.flac"]
        if speaker in ("low", "high")
        else expand([Path(speaker)], holds_audio, "scene.speaker").files
    )


def speech(speaker: str, rate: int, seconds: float, seed: int = 0) -> Tensor:
    """Mono audio of a built-in voice, a file or a folder, repeated if it is too short. The seed moves its start."""
    parts, files = [], speaker_files(speaker)
    for path in files[seed % len(files) :] + files[: seed % len(files)]:
        with about(path), open_audio(path) as file:
            parts.append(resample(file.recording.sample(2 * seconds, pieces=1).mean(0), file.recording.rate, rate))
        if sum(map(len, parts)) >= 2 * seconds * rate:
            break
    audio, length = torch.cat(parts), round(seconds * rate)
    return audio.roll(-seed * rate).repeat(length // len(audio) + 1)[:length]


def _echo_s(settings: dict[str, Any]) -> float:
    return float(ECHO_S[settings["kind"]] if settings["echo_s"] is None else settings["echo_s"])


def check_scene(settings: dict[str, Any]) -> None:
    require(settings["kind"] in ECHO_S, f"scene.kind is {settings['kind']}, but must be room, stun or paper")
    echo_s = _echo_s(settings)
    require(echo_s == 0 or 0.1 <= echo_s <= 2, f"scene.echo_s is {echo_s}, but must be 0 or from 0.1 to 2")
    require(bool(echo_s) or not settings["speed"], "scene.speed needs a room: set scene.echo_s")
    require(not settings["speed"] or settings["seconds"] <= 60, "with scene.speed, scene.seconds is at most 60")
    for key, (low, high) in RANGES.items():
        require(low <= settings[key] <= high, f"scene.{key} is {settings[key]}, but must be from {low} to {high}")
    require_seed(settings["seed"], "scene.seed")


def write_scene(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """Write the scene into a folder, and return the keys that separate it."""
    kind, seconds, options = (
        settings["kind"],
        settings["seconds"],
        {key: settings[key] for key in ("noise", "level_db", "seed")},
    )
    voice = speech(settings["speaker"], scenes.PAPER_RATE if kind == "paper" else STUN_RATE, seconds, settings["seed"])
    scene = scenes.paper_scene(voice, **options) if kind == "paper" else scenes.stun_scene(voice, STUN_RATE, **options)
    if echo_s := _echo_s(settings):
        scene = scenes.with_a_room(scene, echo_s, settings["speed"], settings["seed"])
    signals = {
        "example": scene.mixture,
        "truth/known": scene.known,
        "truth/background": scene.background,
    } | scene.examples
    (folder / "truth").mkdir(parents=True)
    for name, samples in signals.items():
        with closing(StemWriter(folder / f"{name}.wav", scene.rate, 1, len(samples))) as writer:
            writer.write(samples[None])
    return {
        "input": str(folder / "example.wav"),
        "known": [str(folder / f"{name}.wav") for name in scene.examples],
        "reference": str(folder / "truth"),
    }
