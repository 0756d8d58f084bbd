"""The pulse method in rooms, on recorded and drawn sounds of every sort, and on recordings that hold no source."""

import itertools
from pathlib import Path

import noisereduce
import numpy as np
import torch
from common import arguments, background_of, drawn_case, edited, mean_snr, onset_f1, speech, table, whole
from pystoi import stoi
from scipy import signal
from sklearn.decomposition import non_negative_factorization

import sepkit
from sepkit import scenes
from sepkit.scenes.sounds import SOUNDS, Draw

OPTIONS = arguments(__doc__, ("rooms", "recorded", "drawn", "absent"), scenes=3, sounds="", draws=20, minutes=20)
RATE = 16_000
UNSEEN = 5 * 10**5
"""Added to seeds, so that no scene here is one that fit_presence.py saw."""
FRAMES = {"nperseg": 512, "noverlap": 384}
ROOMS = {
    "no room": (0, 0),
    "0.3 s of echo": (0.3, 0),
    "0.6 s of echo": (0.6, 0),
    "0.3 s, moving at 5 cm/s": (0.3, 0.05),
    "0.3 s, moving at 30 cm/s": (0.3, 0.3),
}


def spectra(audio):
    return signal.stft(audio.cpu().numpy(), **FRAMES)[2]


def masked(mixture, wanted, unwanted):
    gain = wanted**2 / (wanted**2 + unwanted**2 + 1e-30)
    return signal.istft(spectra(mixture) * gain, **FRAMES)[1][: len(mixture)]


def by_nmf(mixture, alone):
    """Semi-supervised: 12 spectra are learned from the source alone and held, and 24 are free."""
    options = {
        "solver": "mu",
        "beta_loss": "kullback-leibler",
        "init": "random",
        "random_state": 0,
        "tol": 0,
        "max_iter": 60,
    }
    heard, rng = np.abs(spectra(mixture)) + 1e-9, np.random.default_rng(0)
    held = non_negative_factorization(np.abs(spectra(alone)) + 1e-9, n_components=12, **options)[0]
    atoms, codes = np.hstack([held, rng.random((len(held), 24))]), rng.random((36, heard.shape[1]))
    for _ in range(60):
        codes *= atoms.T @ (heard / (atoms @ codes)) / (atoms.sum(0)[:, None] + 1e-12)
        atoms[:, 12:] *= (heard / (atoms @ codes)) @ codes[12:].T / (codes[12:].sum(1) + 1e-12)
    return masked(mixture, atoms[:, 12:] @ codes[12:], atoms[:, :12] @ codes[:12])


def compared(known, background, examples, alone):
    """SNR and STOI of each method's background; and by how much sepkit's own estimate of the lowering is too high."""
    mixture = known + background
    result = sepkit.separate(mixture, RATE, known=examples)
    estimates = [
        result.stems["background"].cpu().numpy(),
        noisereduce.reduce_noise(mixture.cpu().numpy(), RATE, True, alone.cpu().numpy()),
        by_nmf(mixture, alone),
        masked(mixture, np.abs(spectra(background)), np.abs(spectra(known))),
    ]
    stated = [x.lowered_db for x in result.events.bursts() if x.lowered_db is not None]
    excess = np.mean(stated) - mean_snr(known, result.stems["known"]) if stated else np.nan
    return [*((mean_snr(background, x), stoi(background.cpu().numpy(), x, RATE)) for x in estimates), (excess, 0)]


def row(name, figures):
    *scores, (excess, _) = np.nanmean(figures, 0)
    return name, *(f"{snr:.1f} / {clarity:.2f}" for snr, clarity in scores), f"{excess:+.1f}"


def rooms():
    dry = [scenes.stun_scene(speech(OPTIONS, 2 * k, RATE, 8), RATE, level_db=0, seed=k) for k in range(OPTIONS.scenes)]
    for name, (echo_s, speed) in ROOMS.items():
        heard = [scenes.with_a_room(x, echo_s, speed, UNSEEN + k) if echo_s else x for k, x in enumerate(dry)]
        yield row(name, [compared(x.known, x.background, x.examples, x.known[RATE // 2 : 3 * RATE]) for x in heard])


def recorded():
    """Each file's first 2 s are the example, and its next 3 s lie over speech of equal level."""
    figures = []
    for k, path in enumerate(sorted(Path(OPTIONS.sounds).glob("*.flac"))):
        alone, known = whole(path, RATE)[: 5 * RATE].tensor_split([2 * RATE])
        voice = speech(OPTIONS, k, RATE, 3)[: len(known)]
        figures.append(compared(known, voice * known.std() / voice.std(), alone, alone))
    yield row(f"{len(figures)} recorded sounds", figures)


def drawn(marks):
    for number, sound in enumerate(SOUNDS):
        shares = []
        for told in ("file", "mark", "nothing"):
            scores = []
            for seed in range(OPTIONS.draws):
                scene, audio, examples = drawn_case(
                    OPTIONS, UNSEEN + 1000 * number + seed, RATE, 0, sound=sound, told=told, speed=0.0
                )
                if scene:
                    span = told == "mark" and [examples[0].start_s, examples[0].start_s + len(examples[0].audio) / RATE]
                    events = sepkit.separate(
                        audio, RATE, known=scene.examples if told == "file" else None, known_span=span or None
                    ).events
                    times, onsets_s = events.rows["time_s"], scene.onsets_s.cpu().numpy()
                    scores.append(onset_f1(times, onsets_s, 0.03) >= 0.9)
                    marks += zip(
                        events.rows["confidence"], (np.abs(times[:, None] - onsets_s) < 0.03).any(1), strict=True
                    )
            shares.append(f"{sum(scores)} of {len(scores)}")
        yield sound, *shares


def calibration(marks):
    sure, right = np.array(marks).T
    for low, high in itertools.pairwise((0, 0.7, 0.9, 0.99, 1)):
        if (own := (sure > low) & (sure <= high)).any():
            yield f"{low} to {high}", int(own.sum()), f"{sure[own].mean():.3f}", f"{right[own].mean():.3f}"


def absent():
    for aided in (True, False):
        counts = []
        for seed in range(5 * OPTIONS.minutes):
            draw = Draw(2 * 10**6 + seed, RATE, torch.zeros(0, device=OPTIONS.device))
            audio, example = (
                background_of(OPTIONS, draw, 12, with_music=aided),
                list(SOUNDS.values())[seed % len(SOUNDS)](draw, 1)[0],
            )
            audio = edited(audio, draw) if seed // len(SOUNDS) % 2 else audio
            counts.append(len(sepkit.separate(audio, RATE, known=example if aided else None).events))
        yield (
            "an example" if aided else "nothing",
            f"{np.count_nonzero(counts)} of {len(counts)}",
            round(60 * sum(counts) / OPTIONS.minutes),
        )


if __name__ == "__main__":
    peers = ("`pulse`", "noisereduce", "semi-supervised NMF", "oracle Wiener filter", "`lowered_db` less the truth")
    if "rooms" in OPTIONS.only:
        table("Speech SNR in dB / STOI", ("stun gun", *peers), rooms())
    if "recorded" in OPTIONS.only and OPTIONS.sounds:
        table("Speech SNR in dB / STOI", ("", *peers), recorded())
    if "drawn" in OPTIONS.only:
        table(
            "Scenes with an onset F1 of 0.9",
            ("sound", "one pulse as a file", "one marked", "no example"),
            drawn(marks := []),
        )
        table("Calibration", ("confidence", "pulses", "mean confidence", "share right"), calibration(marks))
    if "absent" in OPTIONS.only:
        table("False alarms", ("told", "recordings with any pulse", "false pulses per hour"), absent())
