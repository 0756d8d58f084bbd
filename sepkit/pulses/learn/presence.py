"""The one decision: how likely it is that some pulses are really a source's, and not the background's own sounds.

A guess is described by a few measures, and their weighted sum is its log odds. The weights are in `weights.py`.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sepkit.pulses.detect.matched import CLEAR
from sepkit.pulses.detect.patterns import onset_frames
from sepkit.pulses.fits import Fits
from sepkit.pulses.learn.patterns import Guess
from sepkit.pulses.learn.waveforms import FAINT
from sepkit.pulses.learn.weights import WEIGHTS
from sepkit.pulses.rhythm import regularity, same_beat
from sepkit.pulses.spectrogram import BEFORE, Spectrogram

PRESENT = 1.0
"""Log odds from which a source counts as present. To invent one is taken to be e times as bad as to miss one."""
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


def _of_train(pulses: Fits, rate: int, precision_s: float) -> dict[str, float]:
    beat = regularity(pulses.time / rate, precision_s)
    steps = pulses.gain.clamp(min=1e-9).log().diff().abs()
    return {
        "count": math.log(len(pulses)),
        "regularity": math.log1p(beat),
        "regularity_per_pulse": beat / len(pulses),
        "level_steps": math.log(0.05 + float(torch.cat([steps, steps.new_tensor([0.3])]).median())),
    }


def by_waveform(pulses: Fits, marked: Tensor, gaps: Tensor, rate: int, sensitivity: float, *, aided: bool) -> Presence:
    """`marked` pulses are those that the templates were cut from, which prove nothing. `gaps` are the example's."""
    by, evidence = "waveform" + ", unaided" * (not aided), pulses.evidence[~marked].clamp(min=0)
    if len(evidence) < (1 if aided else FEWEST_UNAIDED):
        return Presence(by, {})
    measures = {
        "evidence": math.log1p(float((evidence - FAINT).clamp(min=0).sum())),
        "clear_evidence": math.log1p(float((evidence - CLEAR).clamp(min=0).sum()) / CLEAR),
        "usual_evidence": math.log1p(float(evidence.median())),
    }
    beat = same_beat(pulses.time[~marked] / rate, gaps, 0.001)
    return Presence(by, measures | _of_train(pulses, rate, 0.0002), sensitivity, beat=beat)


def by_pattern(guess: Guess, heard: Spectrogram, gaps: Tensor, *, aided: bool) -> Presence:
    by, own, detector = "pattern" + ", unaided" * (not aided), ~guess.marked, guess.detector
    if own.sum() < (1 if aided else FEWEST_UNAIDED) or not (aided or detector.learned is not None):
        return Presence(by, {})
    place = onset_frames(heard, guess.pulses)[:64] + detector.late
    usual = heard.patches(place, BEFORE + max(8, min(64, detector.lasts))).median(0).values
    contrast = (usual - usual[:, : BEFORE - 2].mean(1, keepdim=True)).clamp(min=0)
    powers = heard.levels.expm1().mean(1, keepdim=True) * heard.floor
    loudness = (usual.expm1() * -(-contrast).expm1() * heard.floor).sum(0).max() / powers.sum().clamp(min=1e-30)
    values = torch.cat([guess.likeness[:, own].mean(1), guess.agreement[:, own].mean(1)]).clamp(0.02, 1.2).log()
    scores = detector.scores
    measures = dict(zip(("likeness", "plain_likeness", "agreement", "plain_agreement"), values.tolist(), strict=True))
    measures |= {
        "separation": math.log1p(max(0.0, (scores.usual - scores.chance) / scores.tail)),
        "scatter": math.log(scores.spread / scores.usual),
        "contrast": math.log(0.2 + float(contrast.flatten().topk(8).values.mean())),
        "loudness": float(loudness.clamp(1e-4, 30).log()),
    }
    if aided:
        # An echo blurs a sound's shape in time, but leaves its colour.
        colours = torch.stack([detector.patterns.amax((0, 2)), usual[:, BEFORE:].expm1().mean(1).log1p()])
        measures["colour"] = float(colours.corrcoef()[0, 1].nan_to_num(0).clamp(-0.98, 0.98).atanh())
    if detector.learned is None:
        by, measures = "pattern, few pulses", {name: x for name, x in measures.items() if "agreement" not in name}
        measures["least_likeness"] = float(guess.likeness[:, own].mean(0).min().clamp(0.02, 1.2).log())
    beat = same_beat(guess.pulses.time[own] / heard.rate, gaps, heard.hop / heard.rate)
    return Presence(by, measures | _of_train(guess.pulses, heard.rate, 0.001), detector.sensitivity, beat=beat)
