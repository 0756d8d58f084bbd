"""Each feature on a short and a long recording, at a rate and on scenes that nothing was tuned to."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import av
import numpy as np
import torch
from commands import scratch, separate
from common import speech, timed, write

import sepkit
from sepkit import scenes
from sepkit.dsp.tensors import gaussian, generator
from sepkit.scenes.rooms import talkers_in_a_room

RATE, SHORT_S, LONG_S, FRAME_RATE = 22_050, 6, 30, 25
HEADER = (
    f"seconds, at {RATE / 1000:g} kHz",
    f"Python, {SHORT_S} s",
    f"Python, {LONG_S} s",
    f"the command with its report, {LONG_S} s",
    "found in that",
)


@dataclass
class Case:
    """`options` are both Python's arguments and the command's keys. With a `container`, the command exports."""

    audio: torch.Tensor
    known: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    container: str | None = None


def beeps(voice):
    """Two notes that last 1.9 s together, every 3 s."""
    time = torch.arange(round(1.9 * RATE)).to(voice) / RATE
    beep = torch.sin(2 * torch.pi * torch.where(time < 1, 880, 660) * time) * torch.sin(torch.pi * time / 1.9) ** 0.2
    onsets_s = torch.arange(0.5, len(voice) / RATE - 2, 3).to(voice)
    return scenes.pulses_over(voice, RATE, {"beep": beep}, onsets_s, torch.zeros_like(onsets_s).long(), level_db=0)


def cases(options, seconds):
    voice = speech(options, 3, RATE, seconds)
    dry, long = scenes.stun_scene(voice, RATE, seed=5), beeps(voice)
    audio, hiss = 0.1 * dry.mixture, 0.003 * gaussian((len(voice),), generator(0), voice)
    names, pulses = list(dry.examples), zip(dry.onsets_s.tolist(), dry.kinds.tolist(), strict=True)
    Path(table := f"{seconds}.csv").write_text("time_s,template\n" + "".join(f"{s},{names[k]}\n" for s, k in pulses))
    talkers = 0.05 * torch.stack([speech(options, k, RATE, seconds) for k in (4, 5)])
    return {
        "dry pulses": Case(audio, dry.examples),
        "no source in the recording": Case(0.03 * voice, dry.examples),
        "a template of 1.9 s": Case(0.1 * long.mixture, long.examples),
        "a room": Case(0.1 * scenes.with_a_room(dry, 0.45, seed=5).mixture, dry.examples),
        "`events=`": Case(audio, dry.examples, {"events": table}),
        "`denoise=true`": Case(audio + hiss, dry.examples, {"denoise": True}),
        "`export=true`, MP3": Case(audio, dry.examples, container="mp3"),
        "`export=true`, video": Case(audio, dry.examples, container="mp4"),
        "two talkers in a room": Case(
            talkers_in_a_room(talkers, RATE, "desk", 2, 0.35, 5).sum(0), {}, {"n_sources": 2}
        ),
    }


def encode(path, audio):
    """An MP3, or an MP4 with AAC and a small picture."""
    with av.open(path, "w") as file:
        sound = file.add_stream("libmp3lame" if path.endswith("mp3") else "aac", RATE, layout="mono", bit_rate=64_000)
        if path.endswith("mp4"):
            video = file.add_stream("mpeg4", FRAME_RATE, width=160, height=96)
            for k in range(len(audio) * FRAME_RATE // RATE):
                file.mux(video.encode(av.VideoFrame.from_ndarray(np.full((96, 160, 3), k % 256, "u1"))))
            file.mux(video.encode(None))
        frame = av.AudioFrame.from_ndarray(audio[None].cpu().numpy(), "fltp", "mono")
        frame.rate, frame.pts = RATE, 0
        file.mux([*sound.encode(frame), *sound.encode(None)])


def keys_for(case):
    """Write a case's files, and give the command's keys."""
    name = f"in.{case.container or 'wav'}"
    encode(name, case.audio) if case.container else write(Path(name), case.audio, RATE)
    known = ",".join(str(write(Path(f"{own}.wav"), x, RATE)) for own, x in case.known.items())
    keys = {"input": name, "known": f"[{known}]" if known else "null", "export": bool(case.container), **case.options}
    return [f"{key}={value}" for key, value in keys.items()]


def in_python(case):
    if case.container:  # only the command exports
        return ""
    return f"{timed(lambda: sepkit.separate(case.audio, RATE, known=case.known, **case.options))[0]:.2f}"


def found():
    summary = json.loads(Path("out/in/summary.json").read_text("utf-8"))
    count = summary["pulses"]
    return f"{len(summary['details']['sources'])} talkers" if count is None else f"{count} pulses"


def rows(options):
    with scratch():
        short, long = cases(options, SHORT_S), cases(options, LONG_S)
        in_python(short["dry pulses"])  # which loads what a first call needs
        for name, case in long.items():
            yield name, in_python(short[name]), in_python(case), f"{separate(options, *keys_for(case))[0]:.2f}", found()
