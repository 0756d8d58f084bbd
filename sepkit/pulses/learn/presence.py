"""The one decision: how likely it is that some pulses are really a source's, and not the background's own sounds.

A guess is described by a few measures, and their weighted sum is its log odds. The weights are in `weights.py`.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sepkit.dsp.lockstep import batched
from sepkit.dsp.ragged import Signals, each, stacked
from sepkit.dsp.tensors import unit
from sepkit.pulses.detect.matched import CLEAR
from sepkit.pulses.fits import Fits
from sepkit.pulses.learn.patterns import Guess
from sepkit.pulses.learn.waveforms import FAINT, Detection
from sepkit.pulses.learn.weights import WEIGHTS
from sepkit.pulses.rhythm import regularity, same_beat
from sepkit.pulses.series import columns, distinct, middle
from sepkit.pulses.spectrogram import BEFORE, Spectrogram, usual_patches

PRESENT = 1.0
"""Log odds from which a source counts as present. To invent one is taken to be e times as bad as to miss one."""
CLICK_S = 0.025
"""A sound with most of its energy within this is also looked for by its waveform."""
ENOUGH_LEAD = 0.3
"""Over plain clicks, which shows that pulses are not edits. More says no more (by cross-validation)."""
FEWEST_UNAIDED = 5
"""Repeats needed to call a sound a source when there is no example."""


@dataclass(frozen=True)
class Presence:
    """`by` is "waveform" or "pattern", followed by ", unaided" if there was no example.

    `beat` is the log odds that keeping the example's own rhythm adds.
    """

    by: str
    measures: dict[str, float]
    sensitivity: float = 1.0
    tries: float = 1.0
    beat: float = 0.0

    @property
    def log_odds(self) -> float:
        if not self.measures:
            return -math.inf
        weights = WEIGHTS[self.by]
        return (
            weights["constant"]
            + sum(weights[name] * x for name, x in self.measures.items())
            + self.beat
            + math.log(self.sensitivity / self.tries)
        )


@batched(lambda pulses, *_: pulses.time.device)
def _of_train(
    trains: list[Fits], own: list[np.ndarray], gaps: list[np.ndarray], *, rate: int, precision_s: float, beat_s: float
) -> list[tuple[dict[str, float], float]]:
    """The measures of a train; and the odds that its `own` pulses keep the beat, to within `beat_s`."""
    pulses = Fits.packed(trains)
    rows, times = pulses.rows, pulses.time / rate
    index = torch.as_tensor(np.flatnonzero(np.concatenate(own)), device=times.device)
    steps = rows.steps(pulses.gain.clamp(min=1e-9).log(), 0.3).abs()
    table = torch.stack([regularity(times, rows, precision_s), rows.median(steps)], 1).tolist()
    measures = [
        {
            "count": math.log(len(train)),
            "regularity": math.log1p(beat),
            "regularity_per_pulse": beat / len(train),
            "level_steps": math.log(0.05 + step),
        }
        for train, (beat, step) in zip(trains, table, strict=True)
    ]
    return list(zip(measures, same_beat(times[index], rows[index], gaps, beat_s), strict=True))


def by_waveform(
    look: Detection, marks: np.ndarray, gaps: np.ndarray, rate: int, sensitivity: float, *, aided: bool
) -> Presence:
    """Pulses at the `marks` are those that the templates were cut from, and prove nothing. `gaps` are the example's."""
    by, (time, evidence) = "waveform" + ", unaided" * (not aided), columns(look.pulses, names=("time", "evidence"))
    own = (np.abs(time[:, None] - marks) >= CLICK_S * rate).all(1)
    if len(evidence := evidence[own].clip(min=0)) < (1 if aided else FEWEST_UNAIDED):
        return Presence(by, {})
    measures = {
        "evidence": math.log1p((evidence - FAINT).clip(min=0).sum()),
        "clear_evidence": math.log1p((evidence - CLEAR).clip(min=0).sum() / CLEAR),
        "usual_evidence": math.log1p(middle(evidence)),
    }
    if aided:
        beyond = 2 * max(0.0, look.lead) / (1 + abs(look.lead)) * math.expm1(measures["clear_evidence"])
        measures |= {"lead_over_clicks": min(look.lead, ENOUGH_LEAD), "evidence_beyond_clicks": math.log1p(beyond)}
    train, beat = _of_train(look.pulses, own, gaps, rate=rate, precision_s=0.0002, beat_s=0.001)
    return Presence(by, measures | train, sensitivity, beat=beat)


@batched(lambda heard, _, first: (heard.key, len(first)))
def _of_pulse(heard: list[Spectrogram], usual: list[Tensor], first: list[Tensor]) -> list[dict[str, float]]:
    """How a (1, n_bands, size) usual pulse stands out of the recording, and how like the `first` guess it is."""
    pulse, floors = Signals.of(usual), torch.stack([x.floor for x in heard])
    levels, rows = distinct([x.levels for x in heard])
    values, ratios = pulse.samples[:, 0], pulse.samples[:, 0].expm1()
    contrast = (values - values[..., : BEFORE - 2].mean(2, keepdim=True)).clamp(min=0)
    power = (levels.expm1().sum(2, keepdim=True)[rows] * floors).sum((1, 2)) / each([x.count for x in heard], floors)
    loudness = (ratios * -(-contrast).expm1() * floors).sum(1).amax(1) / power.clamp(min=1e-30)
    # An echo blurs a sound's shape in time, but leaves its colour.
    after = ratios[..., BEFORE:].sum(2) / (pulse.ends[:, None] - BEFORE)
    colours = torch.stack([stacked(first).amax((1, 3)), after.log1p()])
    measures = {
        "contrast": (0.2 + contrast.flatten(1).topk(8).values.mean(1)).log(),
        "loudness": loudness.clamp(1e-4, 30).log(),
        "colour": unit(colours - colours.mean(2, keepdim=True)).prod(0).sum(1).clamp(-0.98, 0.98).atanh(),
    }
    return [dict(zip(measures, x, strict=True)) for x in torch.stack(list(measures.values()), 1).tolist()]


def by_pattern(guess: Guess, heard: Spectrogram, gaps: np.ndarray, *, aided: bool) -> Presence:
    by, own, detector = "pattern" + ", unaided" * (not aided), ~guess.marked, guess.detector
    if own.sum() < (1 if aided else FEWEST_UNAIDED) or not (aided or detector.learned is not None):
        return Presence(by, {})
    usual = usual_patches(heard.levels, [guess.frames[:64] + detector.late], BEFORE + max(8, min(64, detector.lasts)))
    values = np.log(np.concatenate([guess.likeness, guess.agreement])[:, own].mean(1).clip(0.02, 1.2))
    scores = detector.scores
    measures = dict(zip(("likeness", "plain_likeness", "agreement", "plain_agreement"), values.tolist(), strict=True))
    measures |= {
        "separation": math.log1p(max(0.0, (scores.usual - scores.chance) / scores.tail)),
        "scatter": math.log(scores.spread / scores.usual),
    }
    measures |= {name: x for name, x in _of_pulse(heard, usual, detector.patterns).items() if aided or name != "colour"}
    if detector.learned is None:
        by, measures = "pattern, few pulses", {name: x for name, x in measures.items() if "agreement" not in name}
        measures["least_likeness"] = math.log(guess.likeness[:, own].mean(0).min().clip(0.02, 1.2))
    train, beat = _of_train(guess.pulses, own, gaps, rate=heard.rate, precision_s=0.001, beat_s=heard.hop / heard.rate)
    return Presence(by, measures | train, detector.sensitivity, beat=beat)
