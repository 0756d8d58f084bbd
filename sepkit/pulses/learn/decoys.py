"""How much better the templates explain some pulses than a plain click does.

Where a recording has little in its highest band, any sudden edge in it, such as an edit, matches the edge at which a
template starts. The evidence can be as high as a true pulse's, but a bare impulse or step then gets still more.
"""

from dataclasses import replace

import torch
from torch import Tensor

from sepkit.dsp.lockstep import batched
from sepkit.dsp.ragged import signal_key
from sepkit.dsp.tensors import ramp
from sepkit.pulses.detect.matched import Detector, Matching
from sepkit.pulses.fits import Fits
from sepkit.pulses.templates import Templates

MOST_TRIED = 12
STEP_S = 0.001
"""In which a step dies away."""


def plain_clicks(like: Templates) -> Templates:
    """An impulse and a step, in both polarities."""
    time = ramp(4 * like.lead, like.waves) - like.lead
    shapes = torch.stack([time == 0, torch.exp(-time.clamp(min=0) / (STEP_S * like.rate)) * (time >= 0)])
    return Templates(torch.cat([shapes, -shapes])[:, None], ("click",) * 4, like.rate)


@batched(lambda detector, audio, missing, _: (detector.templates.rate, signal_key(audio), missing is None))
def lead_over_plain_clicks(
    detectors: list[Detector], audio: list[Tensor], missing: list[Tensor | None], found: list[Fits]
) -> list[float]:
    """From -1 to 1: the median lead in evidence, over the sum, of the clearest pulses in (1, length) audio."""
    pulses, decoy = Fits.packed(found), Detector(plain_clicks(detectors[0].templates))
    pulses = pulses[pulses.rows.rank(pulses.evidence) < MOST_TRIED]
    start = replace(pulses, kind=0 * pulses.kind, gain=1e-3 * pulses.gain)
    theirs = Matching.of([decoy] * len(audio), audio, missing).refit(start).evidence.clamp(min=0)
    leads = (pulses.evidence - theirs) / (pulses.evidence.abs() + theirs + 1)
    return pulses.rows.median(leads).nan_to_num(0).tolist()
