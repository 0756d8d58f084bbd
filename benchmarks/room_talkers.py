"""Talkers in rooms, beside pyroomacoustics' AuxIVA, ILRMA and FastMNMF2, each at its best window length."""

import hashlib
import time
from pathlib import Path

import numpy as np
import soundfile
import torch
from common import arguments, speakers, speech, table, whole
from pyroomacoustics import bss
from scipy import signal

import sepkit
from sepkit.dsp.metrics import Tally, best_pairs
from sepkit.dsp.resampling import resample
from sepkit.dsp.tensors import gaussian, generator
from sepkit.scenes.rooms import conversation, heard_through, talkers_in_a_room

# `responses` is a folder with a multichannel impulse response for each seat. `cache` keeps the peers' results.
PARTS = ("peers", "limits", "dictionaries", "long", "rates")
OPTIONS = arguments(__doc__, PARTS, draws=2, minutes=5, responses="", cache="")
RATE, SECONDS, WINDOWS = 16_000, 10, (2048, 4096, 8192, 16_384)
BESIDE_PEERS = [
    ("array", 2, 2, 0.3),
    ("array", 3, 2, 0.3),
    ("array", 3, 4, 0.4),
    ("desk", 2, 2, 0.4),
    ("desk", 3, 3, 0.4),
    ("lavalier", 3, 3, 0.4),
    *[("measured", 2, 2, 0)] * bool(OPTIONS.responses),
]


def label(setup, n_sources, n_channels, echo_s):
    return f"{setup}, {n_sources} from {n_channels}" + f", {echo_s} s" * bool(echo_s)


def voices(count, draw, seconds=SECONDS):
    return 0.05 * torch.stack([speech(OPTIONS, 3 * draw + k, RATE, seconds) for k in range(count)])


def images(setup, n_sources, n_channels, echo_s, draw):
    if setup != "measured":
        return talkers_in_a_room(voices(n_sources, draw), RATE, setup, n_channels, echo_s, draw)
    files = [soundfile.read(path, dtype="float32") for path in sorted(Path(OPTIONS.responses).iterdir())]
    responses = torch.stack([resample(torch.tensor(x.T), rate, RATE) for x, rate in files]).roll(draw, 0)[:n_sources]
    responses = responses / responses.norm(dim=(1, 2), keepdim=True)
    return heard_through(voices(n_sources, draw)[:, None], responses.to(OPTIONS.device))


def recorded(truth, noise_db=-60):
    mixture = truth.sum(0)
    return mixture + 10 ** (noise_db / 20) * mixture.std() * gaussian(tuple(mixture.shape), generator(0), mixture)


def scores(truth, estimates):
    """Each source's SI-SDR at the microphone that hears it best, under the best pairing."""
    merit = []
    for own, channel in zip(truth, truth.square().sum(-1).argmax(1), strict=True):
        (tally := Tally(RATE, own.shape[-1])).add(own[None, channel, None], estimates[:, channel, None].to(own))
        merit.append(tally.si_sdr[0])
    return [float(merit[j][k]) for j, k in best_pairs(torch.stack(merit))]


def measured(truth, work):
    """The mean SI-SDR of the images that `work` returns, and its processor time."""
    start = time.process_time()
    estimates = work()
    spent = time.process_time() - start
    return np.mean(scores(truth, estimates)), spent


def ours(audio, n_sources, rate=RATE, **options):
    result = sepkit.separate(audio, rate, n_sources=n_sources, images=True, **options)
    return torch.stack(list(result.stems.values()))


def theirs(name, audio, n_sources, window):
    """AuxIVA and ILRMA give an output for each microphone, of which the best are scored."""
    np.random.seed(0)
    stft = {"nperseg": window, "noverlap": window * 3 // 4}
    spectra = 100 * signal.stft(audio.double().cpu().numpy(), **stft)[2].T
    if name == "FastMNMF2":
        found = bss.fastmnmf2(spectra, n_src=n_sources, n_iter=60, mic_index="all").transpose(3, 0, 2, 1)
    else:
        found = {"AuxIVA": bss.auxiva, "ILRMA": bss.ilrma}[name](spectra, n_iter=60, proj_back=False)
        gains = np.stack([bss.projection_back(found, channel).conj() for channel in spectra.transpose(2, 0, 1)])
        found = np.einsum("tfn,cfn->ncft", found, gains)
    return torch.tensor(signal.istft(found, **stft)[1][..., : audio.shape[1]])


def peer(name, truth, window):
    key = hashlib.sha256(truth.cpu().numpy().tobytes()).hexdigest()[:16]
    path = Path(OPTIONS.cache, f"{name}-{window}-{key}.npy")
    if OPTIONS.cache and path.exists():
        return np.load(path)
    try:
        figures = measured(truth, lambda: theirs(name, recorded(truth), len(truth), window))
    except np.linalg.LinAlgError:
        figures = np.nan, np.nan
    if OPTIONS.cache:
        np.save(path, figures)
    return figures


def unseparated(truths, noise_db=-60):
    return float(np.mean([scores(x, recorded(x, noise_db).expand_as(x)) for x in truths]))


def peers():
    for case in BESIDE_PEERS:
        truths, cells = [images(*case, draw) for draw in range(OPTIONS.draws)], []
        for name in ("AuxIVA", "ILRMA", "FastMNMF2"):
            if name != "FastMNMF2" and case[1] > case[2]:
                cells.append("")
                continue
            figures = np.array([np.mean([peer(name, x, window) for x in truths], 0) for window in WINDOWS])
            best = np.nanargmax(figures[:, 0])
            cells.append(f"{figures[best, 0]:.1f} ({1000 * WINDOWS[best] // RATE} ms)")
        our_db, our_s = np.mean([measured(x, lambda: ours(recorded(x), len(x))) for x in truths], 0)
        yield label(*case), unseparated(truths), *cells, float(our_db), float(our_s), float(figures[best, 1])


def limits():
    cases = [("array", 2, 2, 0.8), ("array", 4, 2, 0.3), ("array", 4, 4, 0.3), ("array", 6, 8, 0.3)]
    noisy = [(("array", 2, 2, 0.3), -20), (("array", 2, 2, 0.3), -10)]
    for case, noise_db in [*((x, -60) for x in (*BESIDE_PEERS, *cases, ("lavalier", 8, 8, 0.3))), *noisy]:
        truths = [images(*case, draw) for draw in range(OPTIONS.draws)]
        found = [ours(recorded(x, noise_db), "auto") for x in truths]
        told = [
            y if len(y) == len(x) else ours(recorded(x, noise_db), len(x)) for x, y in zip(truths, found, strict=True)
        ]
        name = label(*case) + f", noise at {noise_db} dB" * (noise_db > -60)
        gained = float(np.mean([scores(x, y) for x, y in zip(truths, told, strict=True)]))
        yield name, unseparated(truths, noise_db), gained, ", ".join(str(len(x)) for x in found)


def dictionaries():
    heard = [whole(name, RATE).to(OPTIONS.device) for name in (2 * speakers(OPTIONS))[:4]]
    models = [sepkit.train(x[: -(SECONDS + 1) * RATE][: 60 * RATE], RATE, steps=1) for x in heard]
    said = torch.stack([0.05 * x[-SECONDS * RATE :] / x[-SECONDS * RATE :].std() for x in heard])
    for count in (2, 3, 4):
        figures, named = [], 0
        for draw in range(OPTIONS.draws):
            truth = talkers_in_a_room(said[:count], RATE, "array", 2, 0.3, draw)
            blind, guided = (ours(recorded(truth), count, dictionaries=x) for x in (None, models[:count]))
            figures.append([np.mean(scores(truth, x)) for x in (blind, guided)])
            named += sum(j == k for j, k in best_pairs(truth.flatten(1) @ guided.flatten(1).T))
        yield label("array", count, 2, 0.3), *np.mean(figures, 0).tolist(), f"{named} of {count * OPTIONS.draws}"


def long():
    """Two people take turns of 5 s, with silences. A third speaks four times, in the middle."""
    turns, size = [0, 1, 0, 1, -1, 1, 0, 0, 1, 1, 0, -1] * OPTIONS.minutes, 5 * RATE
    turns[len(turns) // 2 + 1 : len(turns) // 2 + 8 : 2] = [2] * 4
    for setup, n_channels, sway in (("array", 2, 0.05), ("desk", 3, 0.05)):
        truth = conversation(voices(3, 0, 60 * OPTIONS.minutes), RATE, turns, setup, n_channels, 0.35, sway=sway)
        start = time.process_time()
        found = ours(recorded(truth, -40), "auto")
        speed = 60 * OPTIONS.minutes / (time.process_time() - start)
        stem = dict(best_pairs(truth.flatten(1) @ found.flatten(1).T))
        loudest = found.unflatten(-1, (-1, size)).square().sum((1, 3)).argmax(0)
        right = [int(loudest[k]) == stem.get(talker) for k, talker in enumerate(turns) if talker >= 0]
        figures = ", ".join(f"{x:.1f}" for x in scores(truth, found))
        yield label(setup, 3, n_channels, 0.35), len(found), f"{sum(right)} of {len(right)}", figures, f"{speed:.0f}×"


def rates():
    truth = images("array", 3, 2, 0.3, 0)
    for rate in (16_000, 44_100, 48_000):
        audio = resample(recorded(truth), RATE, rate)
        work = (measured(resample(truth, RATE, rate), lambda: ours(audio, 3, rate)) for _ in range(3))
        figure, spent = min(work, key=lambda x: x[1])
        yield rate, float(figure), f"{spent:.2f}"


if __name__ == "__main__":
    headers = {
        peers: ("room", "input", "AuxIVA", "ILRMA", "FastMNMF2", "sepkit", "sepkit, s", "FastMNMF2, s"),
        limits: ("room", "input", "sepkit", "`auto` counts"),
        dictionaries: ("room", "without", "with", "named right"),
        long: ("room", "stems", "turns in the right stem", "SI-SDR of each", "real time"),
        rates: ("rate, Hz", "SI-SDR", "s"),
    }
    for part, header in headers.items():
        if part.__name__ in OPTIONS.only:
            table(part.__name__, header, part())
