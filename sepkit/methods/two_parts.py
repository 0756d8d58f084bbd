"""What the methods for a repeating source share: their stems, their notes and the optional denoising."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from sepkit.dsp.recording import Recording
from sepkit.dsp.wiener import Noise
from sepkit.methods.protocol import Given, Notes, Parts
from sepkit.pulses.detect.stage import detect_pulses
from sepkit.pulses.learn.search import SAMPLE_S
from sepkit.pulses.remove.stage import remove_pulses
from sepkit.pulses.source import Source

LEAST_SURE = 1.5
"""Log odds for the source below which the result carries a warning."""


def noise_in(recording: Recording, given: Given, source: Source) -> Noise | None:
    """The noise under the source, if the user wants it removed."""
    if not given.denoise:
        return None
    sample = recording.sample(SAMPLE_S / 2)
    return Noise.of(sample - remove_pulses(source, sample, detect_pulses(source, sample))[0], recording.rate)


def denoised(
    parts: Parts, noise: Noise | None, rate: int, guess: Tensor | None = None, *, filtered: bool = True
) -> Parts:
    """Move the noise from the background to a residual, starting from the method's own guess if it has one."""
    if noise is None:
        return parts
    known, noisy = parts.stems["known"], parts.stems["background"]
    stages = parts.stages | {"before denoising": parts.stems}
    if guess is not None:
        stages["before the Wiener filter"] = {"known": known, "background": guess}
    clean = noise.removed_from(noisy, rate, guess) if filtered or guess is None else guess
    return replace(parts, stems={"known": known, "background": clean, "residual": noisy - clean}, stages=stages)


def _outcome(decision: dict[str, Any]) -> str:
    """What became of a sound whose pulses were not found."""
    names = ", ".join(decision["examples"])
    if decision["steady"]:
        return f"a steady sound{names and f' like {names}'} was removed; it has no pulses to list"
    if decision["marked"]:
        return f"the sound marked as {names} was not found anywhere else, so nothing was removed"
    return f"no pulse like the example ({names}) was found" if names else "no repeating sound was found"


def notes_on(source: Source, noise: Noise | None, *, searched: bool = True) -> Notes:
    adapted = source.templates
    details: dict[str, object] = {
        "templates": list(adapted.names) if adapted else [],
        "period_s": source.period or None,
    }
    details["decisions"] = source.decisions
    if noise:
        details["noise_rms"] = noise.rms
    warnings = [_outcome(decision) for decision in source.decisions if not decision["present"]]
    warnings = warnings if source.decisions or not searched else ["the recording is too short to look for pulses in"]
    unsure = [x for x in source.decisions if x["present"] and x["log_odds"] < LEAST_SURE]
    warnings += ["it is not certain that the source is there; check the pulses by ear"] * bool(unsure)
    templates = {
        name: list(zip(x.names, x.waves, strict=True))
        for name, x in (("given", source.given), ("adapted", adapted))
        if x
    }
    return Notes(details, warnings, templates=templates)
