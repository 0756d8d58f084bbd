"""Learn a source from a bounded sample of the recording: is it there, and what does it sound like here?"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sepkit.dsp.framing import fast_size
from sepkit.dsp.tensors import add_at, power, ramp
from sepkit.pulses.detect.matched import CLEAR, Detector, strongest
from sepkit.pulses.detect.neighbours import around, neighbour_lags
from sepkit.pulses.examples.reading import MOST_KINDS, compare
from sepkit.pulses.fits import Fits
from sepkit.pulses.learn import adaptation
from sepkit.pulses.templates import LONGEST_S, Templates

FAINT = 14.0
ROOM_S = 0.012
"""How much longer a template may grow in each round, at least."""
ECHO_S = 0.03
ROUNDS = 6
MOST_PULSES = 400


@dataclass(frozen=True)
class Detection:
    """A detector with the pulses that it found in the sample."""

    detector: Detector
    pulses: Fits

    @property
    def worth(self) -> float:
        return float((self.pulses.evidence - FAINT).clamp(min=0).sum())

    def with_templates(self, templates: Templates) -> "Detection":
        return Detection(replace(self.detector, templates=templates), self.pulses)


def without_echoes(pulses: Fits, templates: Templates) -> Fits:
    """Drop pulses that closely follow a louder one; adapting the templates will take them in."""
    size, since = templates.sizes(pulses), -neighbour_lags(pulses)
    earlier = around(size, 0.0) * ((since > 0) & (since < ECHO_S * templates.rate))
    return pulses[size >= 0.7 * earlier.amax(1)]


def initial_detection(detector: Detector, audio: Tensor, missing: Tensor | None) -> Detection:
    """Find pulses with nothing known of their gains or rhythm."""
    found = detector.candidates(audio, missing)
    found = found[strongest(found, found.evidence, detector.width)]
    found = found[found.evidence > FAINT - 2]
    if len(found):
        found = without_echoes(found, detector.templates)
        # The best matches are the likeliest to be the source, and set the bar for the rest.
        bar = 0.2 * found.evidence.topk(min(len(found), 4)).values.mean()
        detector = detector.learned_from(found[found.evidence > bar.clamp(max=CLEAR)], audio.shape[-1])
        found = detector.in_credible_bursts(detector.accepted(found))
    return Detection(detector.learned_from(found, audio.shape[-1]), found)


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
    n_kinds = len(templates.names)
    both = Templates(torch.cat([templates.waves, -templates.waves]), 2 * templates.names, templates.rate)
    found = Detector(both).candidates(audio, missing)
    found = found[found.evidence.topk(min(len(found), 64)).indices]
    found = Detector(both).refit(audio, missing, found)
    worth = add_at(audio.new_zeros(2 * n_kinds), found.kind, (found.evidence - FAINT).clamp(min=0)).view(2, n_kinds)
    lead = worth[0] - worth[1]
    # A kind that is seldom heard keeps the polarity of the others.
    sign = torch.where(torch.where(lead.abs() > 0.1 * worth.sum(), lead, lead.sum()) < 0, -1, 1)
    signed = replace(templates, waves=templates.waves * sign[:, None, None])
    return initial_detection(Detector(signed, sensitivity=sensitivity), audio, missing)


def settle(detection: Detection, audio: Tensor, missing: Tensor | None, rounds: int = ROUNDS) -> Detection:
    """Alternate between adapting the templates and refitting the pulses, until little changes."""
    detector, pulses = detection.detector, detection.pulses
    rate = detector.templates.rate
    for _ in range(rounds):
        old = detector.templates
        longest = max(old.length, round(min(LONGEST_S, detector.rhythm.period or LONGEST_S) * rate) + old.lead)
        length = min(longest, old.lead + max(2 * old.reach(0.99), old.reach(0.999) + round(ROOM_S * rate)))
        new = adaptation.adapted(old, audio, missing, pulses, length)
        common = max(old.length, new.length)
        change = (new.sized(common).waves - old.sized(common).waves).norm() / old.waves.norm()
        detector = replace(detector, templates=new)
        pulses = detector.refined(audio, missing, pulses)
        if change < 0.01:
            break
    return Detection(detector.learned_from(pulses, audio.shape[-1]), pulses)


def with_more_kinds(detection: Detection, audio: Tensor, missing: Tensor | None) -> Detection:
    """Split kinds for as long as that explains the pulses clearly better."""
    kind = 0
    while kind < len(detection.detector.templates.names) < MOST_KINDS:
        if (detection.pulses.kind == kind).sum() >= 12:
            templates, pulses = adaptation.split(detection.detector.templates, audio, missing, detection.pulses, kind)
            trial = settle(Detection(Detector(templates, rhythm=detection.detector.rhythm), pulses), audio, missing, 4)
            counts = trial.pulses.kind.bincount(minlength=len(templates.names))
            gained = (trial.worth - detection.worth) / max(1, int(counts[kind] + counts[-1]))
            waves = trial.detector.templates.waves
            distinct = compare(waves[:, waves[kind].norm(dim=1).argmax()], templates.lead)[0][-1, :-1].max() < 0.985
            if (
                distinct
                and gained > max(6, 0.06 * detection.detector.usual_evidence)
                and min(counts[kind], counts[-1]) >= 3
            ):
                detection = Detection(replace(trial.detector, sensitivity=detection.detector.sensitivity), trial.pulses)
                continue
        kind += 1
    return detection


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
        after = detection.detector.templates
        if last or (
            not cluster
            and torch.allclose(
                after.sized(before.length).waves, before.waves, atol=0.01 * float(before.waves.abs().max())
            )
        ):
            break
        detection = replace(detection, pulses=detection.detector.find(audio, missing))
    return detection
