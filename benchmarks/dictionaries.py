"""The reduced-dictionary paper's experiments: three scenarios, its Fig. 5, and its closing ideas."""

from dataclasses import replace

import numpy as np
import torch
from common import MIXING, arguments, cast, mean_snr, sources_of, speakers, table, timed, whole
from matplotlib.figure import Figure

import sepkit
from sepkit.dictionaries.finetuning import Finetuning, Tuner
from sepkit.dictionaries.library import Library, Training
from sepkit.methods import BasisPursuit

OPTIONS = arguments(__doc__, ("paper", "ideas"), casts=2, figure="fig5.png")
RATE, SIZES = 8000, (75, 100, 150, 300, 500)
PAPER = Training(learner="lewicki", frame_s=0.008, redundancy=2, n_bases=6, steps=60, n_exemplars=1)
AS_PRINTED = BasisPursuit(completed=False, overlap=2)
PRINTED = {
    "full": ("28 to 30.2", "", ""),
    "reduced": ("26.5 to 28", "15.1 to 19.5", "11.5 to 14.6"),
    "own": ("26.8 to 28.6", "17.0 to 21.1", "13.1 to 16.2"),
}
CASTS = [cast(OPTIONS, k, RATE, 4) for k in range(OPTIONS.casts)]


def library(audio, settings):
    """A function from a size to the model with that many atoms."""
    made = Library.of(list(audio.tensor_split(max(8, len(audio) // (4 * RATE)))), RATE, settings)
    state = made.first_state()
    list(made.learn(state))
    reduction = made.reduce(state.atoms)
    model = made.model(reduction)
    return lambda size: replace(model, atoms=reduction.at(size))


def scores(models, method, scenarios=tuple(MIXING)):
    """Mean SNR over the casts in each scenario, and the seconds taken for each second of audio."""
    figures = []
    for own, (_, tests) in zip(models, CASTS, strict=True):
        for mixing in (MIXING[name].to(tests) for name in scenarios):
            truth, used = tests[: mixing.shape[1]], own[: mixing.shape[1]]
            seconds, result = timed(
                lambda: sepkit.separate(mixing @ truth, RATE, dictionaries=used, mixing=mixing, method=method)
            )
            figures.append((mean_snr(truth, sources_of(result)), seconds * RATE / truth.shape[1]))
    figures = np.reshape(figures, (len(CASTS), -1, 2)).mean(0)
    return figures[:, 0].tolist(), float(figures[:, 1].mean())


def paper():
    libraries = [[library(x, PAPER) for x in heard] for heard, _ in CASTS]
    learning_s, own = timed(
        lambda: [[library(x, replace(PAPER, n_bases=1))(10**6) for x in tests] for _, tests in CASTS]
    )
    at = {size: [[sized(size) for sized in each] for each in libraries] for size in (*SIZES, 10**6)}
    results = {size: scores(models, AS_PRINTED) for size, models in at.items()}
    snrs, seconds = scores(own, AS_PRINTED)
    named = [
        (f"full library ({len(at[10**6][0][0].atoms)} atoms)", "full", results[10**6]),
        ("reduced to 150", "reduced", results[150]),
        ("learned on the test signals", "own", (snrs, seconds + learning_s * RATE / sum(x.shape[1] for _, x in CASTS))),
    ]
    rows = [
        (
            name,
            *(f"{x:.1f} ({printed or 'none'})" for x, printed in zip(snrs, PRINTED[key], strict=True)),
            f"{seconds:.2f}",
        )
        for name, key, (snrs, seconds) in named
    ]
    table("As in the paper: SNR in dB (printed)", ("dictionary", *MIXING, "s per s of audio"), rows)
    table("Fig. 5: SNR in dB against size", ("atoms", *MIXING), [(size, *results[size][0]) for size in SIZES])
    figure = Figure(figsize=(6, 3.5), layout="tight")
    axes = figure.subplots()
    axes.plot(SIZES, [results[size][0] for size in SIZES], ".-", label=list(MIXING))
    axes.set(xlabel="atoms per source", ylabel="mean SNR, dB")
    axes.legend()
    figure.savefig(OPTIONS.figure, dpi=80)


def tuned(models, heard):
    tuner = Tuner(models, torch.ones(1, 2, device=OPTIONS.device), Finetuning())
    list(tuner.learn([x / x.std() for x in heard]))
    with torch.no_grad():
        return tuner.models()


def ideas():
    """Half the default overlap, to save time; it costs every row alike."""
    method, scenarios, names = BasisPursuit(overlap=2), ("3 from 2", "2 from 1"), speakers(OPTIONS)
    models = [[sepkit.train(x, RATE, n_exemplars=1) for x in heard[:3]] for heard, _ in CASTS]
    yield "each speaker's own model", *scores(models, method, scenarios)[0]
    for tol in (0.03, 0.004):
        yield f"the same at `tol={tol}`", *scores(models, replace(method, tol=tol), scenarios[:1])[0], ""
    yield "with `feedback=1`", *scores(models, replace(method, feedback=1), scenarios)[0]
    pairs = [tuned(own[:2], heard[:2]) for own, (heard, _) in zip(models, CASTS, strict=True)]
    yield "fine-tuned in pairs", "", *scores(pairs, method, scenarios[1:])[0]
    others = names[2 * OPTIONS.casts + 1 :] or names
    general = sepkit.train([whole(name, RATE).to(OPTIONS.device) for name in others], RATE, n_exemplars=1)
    yield f"one library from {len(others)} other speakers", *scores([[general] * 3] * len(CASTS), method, scenarios)[0]
    if OPTIONS.music:
        music = sepkit.train([heard[3] for heard, _ in CASTS], RATE, n_exemplars=1)
        pairs = [
            (tests[[0, 3]], sepkit.separate(tests[[0, 3]].sum(0), RATE, dictionaries=[general, music], method=method))
            for _, tests in CASTS
        ]
        yield (
            "that library against a music library",
            "",
            float(np.mean([mean_snr(x, sources_of(result)) for x, result in pairs])),
        )


if __name__ == "__main__":
    if "paper" in OPTIONS.only:
        paper()
    if "ideas" in OPTIONS.only:
        table("On sepkit's defaults: SNR in dB", ("dictionaries", "3 from 2", "2 from 1"), ideas())
