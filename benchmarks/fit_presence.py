"""Fit the weights of the decision whether a source is present, and rewrite sepkit/pulses/learn/weights.py.

Every guess that the search makes in a drawn scene is one case. It is right if it lists the scene's pulses.
`--only` keeps the other sort's weights.
"""

import pickle
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from common import ROOT, arguments, drawn_case, onset_f1
from sklearn.linear_model import LogisticRegression
from tqdm import tqdm

from sepkit.dsp.lockstep import in_lockstep
from sepkit.dsp.recording import Recording
from sepkit.pulses.learn.presence import PRESENT
from sepkit.pulses.learn.search import searches
from sepkit.pulses.learn.weights import WEIGHTS
from sepkit.pulses.spectrogram import hop_at
from sepkit.scenes.sounds import Draw

OPTIONS = arguments(
    __doc__, ("waveform", "pattern"), scenes=1200, clicks=1200, edits=600, crackles=150, rooms=240, first=0, cases=""
)
RATE = 16_000


def cases(seed, by_pattern=True, **fixed):
    """The measures of each guess, and whether it is right."""
    scene, audio, examples = drawn_case(OPTIONS, seed, RATE, **fixed)
    onsets_s = scene.onsets_s.numpy() if scene else np.zeros(0)
    (search,) = searches(examples, RATE, 1.0, by_pattern=by_pattern)
    looks = search.through(Recording.of(audio[None], RATE))
    for presence, look, _ in looks.waveforms:
        lags = look.pulses.time.numpy()[:, None] / RATE - onsets_s
        right = presence.measures and (np.abs(lags - 0.01) < 0.03).any(1).mean() > 0.6
        if right or not (scene and examples):  # an example's waveform may also match late in its own pulses
            yield presence.by, presence.measures, right
    for presence, guess, *_ in looks.patterns if "pattern" in OPTIONS.only else ():
        times = (guess.pulses.time.numpy() + guess.detector.late * hop_at(RATE)) / RATE
        score = onset_f1(times, onsets_s, 0.03)
        # A guess that lists only a few pulses, but true ones, says nothing either way.
        partial = scene and len(times) and (np.abs(times[:, None] - onsets_s) < 0.04).any(1).mean() > 0.8
        if score >= 0.9 or (score <= 0.6 and not partial):
            yield presence.by, presence.measures, score > 0.6


def crackle_cases(seed):
    draw = Draw(seed, RATE, torch.zeros(0))
    audio = draw.crackle(round(draw.scale(3, 12) * RATE))
    audio = audio / audio.std() + draw.scale(0.01, 0.5) * draw.normal(len(audio))
    looks = searches((), RATE, 1.0, by_pattern=False)[0].through(Recording.of(audio[None], RATE))
    return [(presence.by, presence.measures, False) for presence, *_ in looks.waveforms]


def room_cases(seed):
    """In a live room, little of a dry example is left."""
    live = {"told": "file", "speed": 0.0, "steady": True, "count": 150, "sound": "click", "far": True}
    period_s = (0.04, 0.06, 0.09, None)[seed % 4]
    return cases(2 * 10**5 + seed, echo_s=0.5 + seed % 6 / 10, level_db=seed % 11 - 3, period_s=period_s, **live)


def gathered(cases_of, count):
    groups = [range(first, min(count, first + 30)) for first in range(0, count, 30)]
    return [x for seeds in tqdm(groups) for own in in_lockstep(lambda seed: list(cases_of(seed)), seeds) for x in own]


def fitted(rows):
    names, values = list(rows[0][0]), np.array([list(measures.values()) for measures, _ in rows])
    right, spread = np.array([x for _, x in rows], bool), values.std(0) + 1e-9
    model = LogisticRegression(C=1.0, max_iter=1000).fit(values / spread, right)
    odds = model.decision_function(values / spread)
    passed = odds > PRESENT
    print(
        f"{len(right)} guesses: {passed[right].mean():.3f} of the right pass, {passed[~right].mean():.3f} of the wrong"
    )
    return {"constant": round(float(model.intercept_[0]), 2)} | dict(
        zip(names, (model.coef_[0] / spread).round(2).tolist(), strict=True)
    )


if __name__ == "__main__":
    store = Path(OPTIONS.cases) if OPTIONS.cases else None
    found = pickle.loads(store.read_bytes()) if store and store.exists() else []
    # Clicks are what the waveform is for, and most of what a background can be taken for.
    clicks = {"sound": "click", "told": "file", "absent": 0.7, "speed": 0.0}
    with torch.inference_mode():
        found += gathered(lambda seed: cases(OPTIONS.first + seed), OPTIONS.scenes)
        found += gathered(lambda seed: cases(10**5 + seed, False, **clicks), OPTIONS.clicks)
        found += gathered(lambda seed: cases(4 * 10**5 + seed, False, edits=True, **clicks), OPTIONS.edits)
        found += gathered(room_cases, OPTIONS.rooms) + gathered(crackle_cases, OPTIONS.crackles)
    if store:
        store.write_bytes(pickle.dumps(found))
    groups = defaultdict(list)
    for by, measures, right in found:
        if measures and by.startswith(tuple(OPTIONS.only)):
            groups[by].append((measures, right))
    weights = WEIGHTS | {by: fitted(rows) for by, rows in sorted(groups.items()) if not print(by, end=": ")}
    heading = (
        '"""Log odds that a source is present, per unit of each measure. Written by benchmarks/fit_presence.py."""'
    )
    (ROOT / "sepkit/pulses/learn/weights.py").write_text(f"{heading}\n\nWEIGHTS = {weights}\n")
