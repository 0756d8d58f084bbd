"""Learn a source from a bounded sample of the recording: is it there, and what does it sound like here?"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from sepkit.dsp.framing import fast_size
from sepkit.dsp.lockstep import batched, shared
from sepkit.dsp.ragged import stacked
from sepkit.dsp.tensors import power, ramp
from sepkit.pulses.detect.acceptance import CLEAR, Acceptance, strongest
from sepkit.pulses.detect.matched import Detector, Matching, search_key
from sepkit.pulses.detect.neighbours import around, neighbour_lags
from sepkit.pulses.detect.scan import compare
from sepkit.pulses.examples.reading import MOST_KINDS
from sepkit.pulses.fits import Fits
from sepkit.pulses.learn import adaptation
from sepkit.pulses.templates import LONGEST_S, Bank, Templates

FAINT = 14.0
ROOM_S = 0.012
"""How much longer a template may grow in each round, at least."""
ECHO_S = 0.03
ROUNDS = 6
MOST_PULSES = 400
MOST_FOR_POLARITY = 32


@dataclass(frozen=True)
class Detection:
    """A detector with the pulses that it found in the sample; and for a first look, their lead over plain clicks."""

    detector: Detector
    pulses: Fits
    lead: float = 0.0

    @cached_property
    def by_kind(self) -> tuple[list[float], list[float]]:
        """How many pulses each kind has, and their evidence beyond `FAINT`."""
        return _by_kind(self.pulses, n_kinds=len(self.detector.templates.names))

    @property
    def worth(self) -> float:
        return sum(self.by_kind[1])

    def with_templates(self, templates: Templates) -> Detection:
        return Detection(replace(self.detector, templates=templates), self.pulses)


@batched(lambda pulses: pulses.time.device)
def _by_kind(found: list[Fits], *, n_kinds: int) -> list[tuple[list[float], list[float]]]:
    pulses = Fits.packed(found)
    values = torch.ones_like(pulses.evidence), (pulses.evidence - FAINT).clamp(min=0)
    return list(zip(*(pulses.rows.by_kind(x, pulses.kind, n_kinds).tolist() for x in values), strict=True))


def without_echoes(pulses: Fits, bank: Bank) -> Fits:
    """Drop pulses that closely follow a louder one; adapting the templates will take them in."""
    size, since = bank.sizes(pulses), -neighbour_lags(pulses)
    earlier = around(size, 0.0) * ((since > 0) & (since < ECHO_S * bank.own[0].rate))
    return pulses[size >= 0.7 * earlier.amax(1)]


@batched(search_key)
def initial_detection(detectors: list[Detector], audio: list[Tensor], missing: list[Tensor | None]) -> list[Detection]:
    """Find pulses with nothing known of their gains or rhythm."""
    matching = Matching.of(detectors, audio, missing)
    found, lengths = matching.candidates(matching.audio), matching.audio.lengths
    alone = strongest(found, found.evidence, matching.width[found.owner, None])
    found = without_echoes(found[alone & (found.evidence > FAINT - 2)], matching.bank)
    # The best matches are the likeliest to be the source, and set the bar for the rest.
    bar = 0.2 * found.rows.mean(found.evidence.where(found.rows.rank(found.evidence) < 4, torch.nan))
    first = Acceptance(matching.learned_from(found[found.evidence > bar.clamp(max=CLEAR)[found.owner]], lengths))
    found = first.in_credible_bursts(first.accepted(found, matching.fitter.size))
    return list(map(Detection, first.learned_from(found, lengths), found.apart(), strict=True))


@shared
def muffled(templates: Templates) -> Templates:
    """Without the faint highs, which mislead where the recording never had them (a telephone, a codec)."""
    size = fast_size(2 * templates.length)
    spectra = torch.fft.rfft(templates.waves, size)
    so_far = power(spectra).sum((0, 1)).cumsum(0)
    edge = (so_far < 0.97 * so_far[-1]).sum() + 1
    keep = torch.exp(-((ramp(len(so_far), so_far) / edge / 1.1) ** 12))
    return replace(templates, waves=torch.fft.irfft(spectra * keep, size)[..., : templates.length])


def recognise(templates: Templates, audio: Tensor, missing: Tensor | None, sensitivity: float) -> Detection:
    """Look for one-channel templates in (1, length) audio, each kind in whichever polarity fits."""
    both = Templates(torch.cat([templates.waves, -templates.waves]), 2 * templates.names, templates.rate)
    if -1 in (signs := _polarities(Detector(both), audio, missing)):
        templates = replace(templates, waves=templates.waves * templates.waves.new_tensor(signs)[:, None, None])
    return initial_detection(Detector(templates, sensitivity=sensitivity), audio, missing)


@batched(search_key)
def _polarities(detectors: list[Detector], audio: list[Tensor], missing: list[Tensor | None]) -> list[list[int]]:
    """For detectors that have each kind twice, the second time inverted."""
    matching = Matching.of(detectors, audio, missing)
    found = matching.candidates(matching.audio, most=4 * MOST_FOR_POLARITY)
    found = matching.refit(found[found.rows.rank(found.evidence) < MOST_FOR_POLARITY])
    worth = found.rows.by_kind((found.evidence - FAINT).clamp(min=0), found.kind, matching.n_kinds)
    lead = torch.sub(*worth.chunk(2, 1))
    # A kind that is seldom heard keeps the polarity of the others.
    lead = lead.where(lead.abs() > 0.1 * worth.sum(1, keepdim=True), lead.sum(1, keepdim=True))
    return torch.where(lead < 0, -1, 1).tolist()


@batched(lambda old, _: old.key)
def _change(old: list[Templates], new: list[Templates], *, norm: float) -> list[float]:
    """The size of the difference over that of the old."""
    before, after = stacked([x.waves for x in (*old, *new)]).flatten(1).chunk(2)
    return ((after - before).norm(norm, 1) / before.norm(norm, 1)).tolist()


def settle(detection: Detection, audio: Tensor, missing: Tensor | None, rounds: int = ROUNDS) -> Detection:
    """Alternate between adapting the templates and refitting the pulses, until little changes."""
    detector, pulses = detection.detector, detection.pulses
    rate = detector.templates.rate
    for _ in range(rounds):
        old = detector.templates
        longest = max(old.length, round(min(LONGEST_S, detector.rhythm.period or LONGEST_S) * rate) + old.lead)
        length = min(longest, old.lead + max(2 * old.reach(0.99), old.reach(0.999) + round(ROOM_S * rate)))
        new = adaptation.adapted(old, audio, missing, pulses, length)
        detector = replace(detector, templates=new)
        pulses = detector.refined(audio, missing, pulses)
        if _change(old, new, norm=2) < 0.01:
            break
    return Detection(detector.learned_from(pulses, audio.shape[-1]), pulses)


def with_more_kinds(detection: Detection, audio: Tensor, missing: Tensor | None) -> Detection:
    """Split kinds for as long as that explains the pulses clearly better."""
    kind = 0
    while kind < len(detection.detector.templates.names) < MOST_KINDS:
        if detection.by_kind[0][kind] >= 12:
            templates, pulses = adaptation.split(detection.detector.templates, audio, missing, detection.pulses, kind)
            trial = settle(Detection(Detector(templates, rhythm=detection.detector.rhythm), pulses), audio, missing, 4)
            counts = trial.by_kind[0][kind], trial.by_kind[0][-1]
            gained = (trial.worth - detection.worth) / max(1, sum(counts))
            clearly = gained > max(6, 0.06 * detection.detector.usual_evidence) and min(counts) >= 3
            if clearly and _last_is_distinct(trial.detector.templates):
                detection = Detection(replace(trial.detector, sensitivity=detection.detector.sensitivity), trial.pulses)
                continue
        kind += 1
    return detection


def _last_is_distinct(templates: Templates) -> bool:
    waves = templates.waves[:, templates.waves[-1].norm(dim=1).argmax()]
    return bool(compare(waves, templates.lead)[0][-1, :-1].max() < 0.985)


def learn(detection: Detection, audio: Tensor, missing: Tensor | None, *, cluster: bool) -> Detection:
    """From a first look, reach templates, gains and a rhythm that fit the whole sample."""
    for last in (False, True):
        if len(detection.pulses) > MOST_PULSES:
            # Neighbours must stay together, so the bound is kept by dropping the end of the sample.
            length = int(detection.pulses.time[MOST_PULSES])
            audio, missing = audio[:, :length], None if missing is None else missing[:, :length]
            detection = replace(detection, pulses=detection.pulses[:MOST_PULSES])
        before = detection.detector.templates
        detection = settle(detection, audio, missing)
        if cluster:
            detection = with_more_kinds(detection, audio, missing)
        if last or (not cluster and _change(before, detection.detector.templates, norm=math.inf) < 0.01):
            break
        detection = replace(detection, pulses=detection.detector.find(audio, missing))
    return detection
