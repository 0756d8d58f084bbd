"""What the methods for a repeating source share: their stems, their notes and the optional denoising."""

from dataclasses import replace

from torch import Tensor

from sepkit.dsp.recording import Recording
from sepkit.dsp.wiener import Noise
from sepkit.methods.protocol import Given, Notes, Parts
from sepkit.pulses.detect.stage import detect_pulses
from sepkit.pulses.learn.stage import SAMPLE_S
from sepkit.pulses.remove.stage import remove_pulses
from sepkit.pulses.source import Source


def noise_in(recording: Recording, given: Given, source: Source) -> Noise | None:
    """The noise under the source, if the user wants it removed."""
    if not given.denoise:
        return None
    sample = recording.sample(SAMPLE_S / 2)
    return Noise.of(sample - remove_pulses(source, sample, detect_pulses(source, sample)), recording.rate)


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


def notes_on(source: Source, noise: Noise | None, *, searched: bool = True) -> Notes:
    adapted = source.templates
    details: dict[str, object] = {
        "templates": list(adapted.names) if adapted else [],
        "period_s": source.period or None,
    }
    if noise:
        details["noise_rms"] = noise.rms
    missing = "no pulse like the example was found" if source.given else "no repeating sound was found"
    templates = {
        name: list(zip(x.names, x.waves, strict=True))
        for name, x in (("given", source.given), ("adapted", adapted))
        if x
    }
    return Notes(details, [missing] if searched and not adapted else [], templates=templates)
