"""Table I and Fig. 2 of the semi-blind MCA paper: its grid, its start and its tuning against the truth."""

import itertools

import numpy as np
import torch
from common import arguments, mean_snr, speech, table
from matplotlib.figure import Figure

import sepkit
from sepkit import scenes
from sepkit.dsp.metrics import block_errors
from sepkit.methods import McaDct, McaIdentity, Nnsc, Pulse, Sbmca

OPTIONS = arguments(__doc__, speakers=4, figure="fig2.png")
GRID = {"grid": True, "first_shift": 3}
PRINTED = {
    "SBMCA": ("23.84 / 29.33", "20.33 / 17.14"),
    "MCA-DCT": ("20.53 / 26.05", "18.44 / 17.10"),
    "MCA-Identity": ("11.91 / 16.25", "11.83 / 11.96"),
    "NNSC": ("8.89 / 13.12", "6.57 / 11.77"),
}
PENALTIES = (0.003, 0.03, 0.1, 0.3)
TRIED = {
    "SBMCA": [
        Sbmca(
            **GRID,
            start="omp",
            start_penalty=start,
            learning_penalty=0.05,
            penalty=last,
            n_atoms=n_atoms,
            max_iter=2,
            wiener=False,
        )
        for start, (n_atoms, last) in itertools.product((0.01, 0.1), ((1000, 0.0005), (110, 0.05)))
    ],
    "MCA-DCT": [McaDct(**GRID, penalty=x, wiener=False) for x in PENALTIES],
    "MCA-Identity": [McaIdentity(**GRID, penalty=x, wiener=False) for x in PENALTIES],
    "NNSC": [Nnsc(**GRID, n_atoms=n, penalty=x) for n, x in itertools.product((4, 12), (0.0, 0.1))],
    "`sbmca`, defaults": [Sbmca()],
    "`pulse`, defaults": [Pulse()],
}


def best_case(scene, name, noise):
    """Each stem's best SNR and block errors. As in the paper, SBMCA's two come from one run."""
    truth = torch.stack([scene.known, scene.background])
    runs = []
    for method in TRIED[name]:
        denoise = noise > 0 and name != "NNSC"
        stems = sepkit.separate(scene.mixture, scene.rate, known=scene.examples, method=method, denoise=denoise).stems
        found = torch.stack([stems["known"], stems["background"]])
        runs.append(
            [(mean_snr(a, b), block_errors((b - a)[None], scene.rate, 0)) for a, b in zip(truth, found, strict=True)]
        )
    if name == "SBMCA":
        return max(runs, key=lambda run: run[0][0] + run[1][0])
    return [max(stem, key=lambda pair: pair[0]) for stem in zip(*runs, strict=True)]


def rows(axes):
    voices = [speech(OPTIONS, k, scenes.PAPER_RATE, 275 * 400 / scenes.PAPER_RATE) for k in range(OPTIONS.speakers)]
    for name, own_axes in zip(TRIED, axes, strict=True):
        cells = [name]
        for column, noise in enumerate((0.0, 0.1)):
            results = [best_case(scenes.paper_scene(x, noise=noise, seed=k), name, noise) for k, x in enumerate(voices)]
            for stem, (title, each) in enumerate(zip(("pulses", "speech"), zip(*results, strict=True), strict=True)):
                panel = own_axes[2 * column + stem]
                panel.hist(
                    torch.cat([errors for _, errors in each]).clamp(max=0.006).numpy(), np.linspace(0, 0.006, 50)
                )
                panel.set_title(f"{name.replace('`', '')}: {title}, σ = {noise:g}", fontsize=9)
            means = np.mean([[snr for snr, _ in result] for result in results], 0)
            cells += [f"{means[0]:.1f} / {means[1]:.1f}", PRINTED.get(name, ("", ""))[column]]
        yield cells


if __name__ == "__main__":
    figure = Figure(figsize=(11, 9), layout="constrained")
    header = ("pulse / speech SNR, dB", "σ = 0", "printed", "σ = 0.1", "printed")
    table("Table I", header, rows(figure.subplots(len(TRIED), 4, sharex=True)))
    figure.supxlabel("error per block (ℓ2 norm over the block's length)")
    figure.savefig(OPTIONS.figure, dpi=80)
