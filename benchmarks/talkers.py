"""The Wiener method beside the linear programme, binary masking, supervised NMF, FastMNMF and an oracle."""

import itertools
from collections import defaultdict

import numpy as np
import pyroomacoustics
import torch
from common import MIXING, arguments, cast, mean_snr, sources_of, table, timed
from sklearn.decomposition import NMF, non_negative_factorization

import sepkit
from sepkit.dsp.framing import Frames
from sepkit.dsp.metrics import best_pairs
from sepkit.dsp.tensors import power
from sepkit.mixtures.filtering import Mixing

OPTIONS = arguments(__doc__, casts=2)
RATE, FRAMES, KL = 8000, Frames(512), {"solver": "mu", "beta_loss": "kullback-leibler", "max_iter": 100, "tol": 0}


def filtered(audio, mixing, variances):
    mixing = Mixing.of(mixing)
    return FRAMES.istft(mixing.filter(FRAMES.stft(mixing.inverse @ audio), variances), audio.shape[1])


def binary_masking(audio, mixing):
    """Each bin goes to the source whose direction is nearest."""
    beams = FRAMES.stft(mixing.T @ audio)
    return FRAMES.istft(beams * (power(beams) == power(beams).amax(0)), audio.shape[1])


def supervised_nmf(audio, mixing, bases):
    """Explain each source's beam by the bases, weighted as that beam hears them; then a Wiener filter."""
    variances, leaks = [], (mixing.T @ mixing).abs().cpu().numpy()
    for k, beam in enumerate(FRAMES.stft(mixing.T @ audio).abs().cpu().numpy()):
        atoms = np.vstack([leak * own for leak, own in zip(leaks[k], bases, strict=True)])
        gains = non_negative_factorization(beam, H=atoms, n_components=len(atoms), update_H=False, **KL)[0]
        variances.append(np.split(gains, len(bases), 1)[k] @ bases[k])
    return filtered(audio, mixing, torch.tensor(np.stack(variances)).to(audio).square())


def fast_mnmf(audio, truth):
    """Blind, so its outputs get the best pairing and gains."""
    np.random.seed(0)
    spectra = FRAMES.stft(audio).permute(1, 2, 0).cpu().numpy()
    found = pyroomacoustics.bss.fastmnmf2(spectra, n_src=len(truth), n_iter=30)
    found = FRAMES.istft(torch.tensor(found).permute(2, 0, 1), audio.shape[1]).to(truth)
    gains = truth @ found.T / found.square().sum(1)
    return torch.stack([gains[j, k] * found[k] for j, k in best_pairs(gains * (truth @ found.T))])


def ours(audio, mixing, models, method):
    return sources_of(sepkit.separate(audio, RATE, mixing=mixing, dictionaries=models, method=method))


def measure():
    figures, seconds = defaultdict(list), defaultdict(list)
    for heard, tests in (cast(OPTIONS, k, RATE, 4) for k in range(OPTIONS.casts)):
        models = [sepkit.train(x, RATE) for x in heard]
        bases = [
            NMF(40, init="random", random_state=0, **KL).fit(FRAMES.stft(x).abs().cpu().numpy()).components_
            for x in heard
        ]
        for scenario, mixing in MIXING.items():
            mixing, count = mixing.to(tests), mixing.shape[1]
            truth, found = tests[:count], {}
            audio = mixing @ truth
            works = {
                "`wiener`": lambda: ours(audio, mixing, models[:count], "wiener"),
                "`basis_pursuit`": lambda: ours(audio, mixing, models[:count], "basis_pursuit"),
                "0.8 `wiener` + 0.2 `basis_pursuit`": lambda: found["`wiener`"].lerp(found["`basis_pursuit`"], 0.2),
                "supervised NMF": lambda: supervised_nmf(audio, mixing, bases[:count]),
                "oracle Wiener filter": lambda: filtered(audio, mixing, power(FRAMES.stft(truth))),
            }
            if len(mixing) > 1:
                works["`wiener`, no dictionaries"] = lambda: ours(audio, mixing, None, "wiener")
                works["binary masking"] = lambda: binary_masking(audio, mixing)
                works["FastMNMF (blind)"] = lambda: fast_mnmf(audio, truth)
            for name, work in works.items():
                spent, found[name] = timed(work)
                figures[name, scenario].append(mean_snr(truth, found[name]))
                seconds[name].append(spent * RATE / audio.shape[1])
    for name, spent in seconds.items():
        cells = [float(np.mean(figures[name, x])) if figures[name, x] else "" for x in MIXING]
        yield name, *cells, "" if "+" in name else f"{np.mean(spent):.3f}"


def real_time():
    heard, tests = cast(OPTIONS, 0, 16_000)
    training_s, first = timed(lambda: sepkit.train(heard[0], 16_000))
    yield f"training on {len(heard[0]) / 16_000:.0f} s of speech", f"{training_s:.1f} s"
    models, truth = [first, *(sepkit.train(x, 16_000, steps=1) for x in heard[1:3])], tests[:3].repeat(1, 10)
    for mixing, given in itertools.product((MIXING["3 from 2"], torch.ones(1, 3)), (models, None)):
        if given or len(mixing) > 1:
            spent, _ = timed(lambda: sepkit.separate(mixing.to(truth) @ truth, 16_000, dictionaries=given, n_sources=3))
            yield (
                f"3 from {len(mixing)}, {'with' if given else 'no'} dictionaries, matrix estimated",
                f"{60 / spent:.0f}× real time",
            )


if __name__ == "__main__":
    table("SNR in dB", ("method", *MIXING, "s per s of audio"), measure())
    table("At 16 kHz", ("work", "speed"), real_time())
