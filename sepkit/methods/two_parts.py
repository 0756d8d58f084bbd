"""What the methods for a repeating source share: their stems, their notes and the optional denoising."""

from dataclasses import replace

from torch import Tensor

from sepkit.denoising import Noise
from sepkit.methods.protocol import Given, Notes, Parts
from sepkit.pulses.source import SAMPLE_S, Sources
from sepkit.recording import Recording


def noise_in(recording: Recording, given: Given, sources: Sources) -> Noise | None:
    """The noise under the source, if the user wants it removed."""
    if not given.denoise:
        return None
    sample = recording.sample(SAMPLE_S / 2)
    return Noise.of(sample - sources.find(sample)[1], recording.rate)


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


def notes_on(sources: Sources, noise: Noise | None, *, searched: bool = True) -> Notes:
    adapted = sources.templates
    details: dict[str, object] = {
        "templates": list(adapted.names) if adapted else [],
        "period_s": sources.period or None,
    }
    if noise:
        details["noise_rms"] = noise.rms
    missing = "no pulse like the example was found" if sources.given else "no repeating sound was found"
    templates = {name: x for name, x in (("given", sources.given), ("adapted", adapted)) if x}
    return Notes(details, [missing] if searched and not adapted else [], templates=templates)
