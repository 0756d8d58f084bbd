"""Turn an example of the source, one pulse or a stretch of them, into templates."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import Frames, blur, cut_at, cut_between, fade, fast_size
from sepkit.dsp.lockstep import shared
from sepkit.dsp.recording import Example
from sepkit.dsp.resampling import resample
from sepkit.dsp.tensors import indices, power, tiny, unit
from sepkit.pulses.detect.scan import compare, peaks
from sepkit.pulses.fits import Fits
from sepkit.pulses.learn.adaptation import random_signs, significant_part
from sepkit.pulses.rhythm import Rhythm
from sepkit.pulses.templates import LONGEST_S, Templates, together

CELL_S = 0.00025
SHORTEST_PERIOD_S = 0.002
TREND = round(0.1 / CELL_S)
MOST_KINDS = 4
MOST_COMPARED = 96


@dataclass(frozen=True)
class ExamplePulses:
    """What one example shows.

    Attributes:
        templates: One-channel templates, all with the example's name.
        audio: (length,) the example.
        pulses: Where they lie in it; a single pulse says nothing about how the source varies.
        rhythm: The source's rhythm, where it is not that of `pulses`.
    """

    templates: Templates
    audio: Tensor
    pulses: Fits
    rhythm: Rhythm | None = None

    def at(self, rate: int, device: torch.device) -> ExamplePulses:
        """The same at another sample rate, on a device."""
        return _moved(self, rate=rate, device=device)


@shared
def _moved(reading: ExamplePulses, *, rate: int, device: torch.device) -> ExamplePulses:
    old, pulses = reading.templates, reading.pulses
    templates = Templates(resample(old.waves.to(device), old.rate, rate), old.names, rate)
    moved = Fits.at(pulses.time.to(device) * (rate / old.rate), pulses.kind.to(device), pulses.gain.to(device))
    return ExamplePulses(templates, resample(reading.audio.to(device), old.rate, rate), moved)


def envelope(audio: Tensor, cell: int) -> Tensor:
    """The analytic signal's power, averaged over cells."""
    size = fast_size(len(audio) + cell)
    turned = torch.fft.irfft(torch.fft.rfft(audio, size) * -1j, size)[: len(audio)]
    return functional.pad(audio.square() + turned.square(), (0, -len(audio) % cell)).view(-1, cell).mean(-1)


def period_of(levels: Tensor, shortest: int) -> int:
    """The shortest lag at which a series repeats nearly as well as at any; 0 if it does not repeat."""
    # A run's own start and end would swamp its beat.
    levels = levels - functional.avg_pool1d(levels[None], 2 * TREND + 1, 1, TREND, count_include_pad=False)[0]
    lags = torch.fft.irfft(power(torch.fft.rfft(levels, fast_size(2 * len(levels)))))[: len(levels) * 2 // 5]
    if len(lags) <= shortest + 2:
        return 0
    lags = lags / lags[0].clamp(min=tiny(lags))
    lag = indices(len(lags), lags)
    rising = peaks(lags, 2) & (lag >= shortest) & (lags.cummin(0).values < 0) & (lag < len(lags) - 1)
    # Jitter blunts the peaks of sharp pulses, so the mass around a lag counts as well as its height.
    total = functional.pad(lags.clamp(min=0).cumsum(0), (1, 0))
    mass = total[(lag + lag // 25 + 2).clamp(max=len(lags))] - total[(lag - lag // 25 - 1).clamp(min=0)]
    height = lags * rising
    good = (height > 0.6 * height.max()) | ((height > 0.3 * height.max()) & (mass > 0.8 * mass[height.argmax()]))
    return int(good.int().argmax()) if height.max() > 0.25 else 0


def onset(waves: Tensor) -> Tensor:
    """The first sample of each wave that is audible beside the peak, and above whatever comes before the pulse."""
    peak, top = waves.abs().max(-1, keepdim=True)
    early = (waves.square() * (indices(waves.shape[-1], waves) < top // 2)).sum(-1, keepdim=True)
    floor = torch.where(top > 16, 4 * (early / (top // 2)).sqrt(), 0)
    return (waves.abs() >= floor.clamp(0.05 * peak, 0.5 * peak)).int().argmax(-1)


def medoids(similarity: Tensor) -> Tensor:
    """The few snippets that stand for the rest. One more is added while it clearly explains more."""
    distance = (1 - similarity.clamp(min=0).square()).fill_diagonal_(torch.nan)
    chosen = distance.nanmean(0).argmin()[None]
    for _ in range(min(MOST_KINDS, len(distance) // 2) - 1):
        nearest = distance[:, chosen].nan_to_num(1).amin(1, keepdim=True)
        gain = (nearest - distance - 0.02).clamp(min=0).nan_to_num(0)
        gain[chosen], gain[:, chosen] = 0, 0
        if gain.sum(0).max() < max(0.15 * float(nearest.sum() - nearest[chosen].sum()), 0.03):
            break
        chosen = torch.cat([chosen, gain.sum(0).argmax()[None]])
    return chosen


@shared
def read(example: Example) -> ExamplePulses:
    """The pulses of an example, at its own rate."""
    name, audio, rate = example.name, example.audio, example.rate
    level = audio.abs().max()
    found = _read(name, audio / level, rate)
    return ExamplePulses(replace(found.templates, waves=found.templates.waves * level), audio, found.pulses)


def _read(name: str, audio: Tensor, rate: int) -> ExamplePulses:
    cell = max(1, round(CELL_S * rate))
    levels = envelope(audio, cell)
    so_far = (levels - 2 * levels.quantile(0.2)).clamp(min=0).cumsum(0)
    active = int(((so_far > 0.02 * so_far[-1]) & (so_far < 0.98 * so_far[-1])).sum())
    period = period_of(levels**0.3, round(SHORTEST_PERIOD_S / CELL_S))
    period *= bool(
        levels.quantile(0.95) > 4 * levels[levels > 1e-6 * levels.max()].quantile(0.3)
    )  # a tone's ripple is no train
    brief = (active * CELL_S <= LONGEST_S and so_far[-1] > 0.5 * levels.sum()) or len(audio) <= LONGEST_S * rate
    if not brief or (period and active >= 4 * period):
        marks = _marks(levels, period) * cell
        if len(marks) > 1:
            return _stretch(name, audio, rate, marks, period * cell)
    return _single(name, audio, rate)


def _single(name: str, audio: Tensor, rate: int) -> ExamplePulses:
    blank, start = Templates(audio[None, None], (name,), rate), int(onset(audio))
    wave = cut_at(
        audio,
        torch.tensor([start - blank.lead], device=audio.device),
        min(len(audio) - start, round(LONGEST_S * rate)) + 2 * blank.lead,
    )
    # Hiss after the pulse is no part of it.
    levels = blur(functional.pad(audio.square(), (0, -len(audio) % blank.lead)).view(-1, blank.lead).mean(-1))
    floor = levels[levels > 0].quantile(0.2) if len(levels) > 32 and levels.min() > 0 else 0
    quiet = (levels[start // blank.lead + 1 :] < 2 * floor).nonzero()
    if len(quiet) and floor < 0.01 * levels.max():
        wave = wave[:, : (int(quiet[0]) + 3) * blank.lead]
    pulses = Fits.at(audio.new_tensor([start]), indices(1, audio), audio.new_ones(1))
    return ExamplePulses(replace(blank, waves=wave[None]).trimmed(), audio, pulses)


def _marks(levels: Tensor, period: int) -> Tensor:
    """The cell in which each pulse is loudest."""
    lags = torch.fft.irfft(power(torch.fft.rfft(levels.sqrt() - levels.sqrt().mean(), fast_size(2 * len(levels)))))
    radius = round(0.6 * period) or 4 * int((lags < 0.3 * lags[0]).int().argmax()) + 4
    width = 2 * (radius // 16) + 1
    levels = functional.avg_pool1d(levels[None], width, 1, width // 2)[0]
    found = peaks(levels, radius).nonzero()[:, 0]
    top = levels[found].quantile(0.9)
    return found[levels[found] > max(0.01 * top, 0 if period else 10 * levels.quantile(0.3))]


def _stretch(name: str, audio: Tensor, rate: int, marks: Tensor, period: int) -> ExamplePulses:
    blank = Templates(audio[None, None], (name,), rate)
    lead, cycle = blank.lead, min(period or int(marks.diff().median()), round(LONGEST_S * rate))
    marks = marks[:MOST_COMPARED]
    # A cycle is cut where the pulses, taken together, begin to rise.
    profile = unit(cut_at(audio, marks - cycle // 2, cycle)).square().mean(0)
    width = 2 * (cycle // 200) + 1
    profile = functional.avg_pool1d(profile[None], width, 1, width // 2)[0]
    quiet = profile[: cycle // 2 + 1]
    lowest = int(quiet.argmin())
    rise = lowest + int(
        (quiet[lowest:] > max(0.003 * float(profile.max()), 4 * float(quiet.quantile(0.15)))).int().argmax()
    )
    starts = marks - cycle // 2 + rise
    inside = (starts >= 0) & (starts + min(cycle, 2 * (cycle // 2 - rise) + 4 * lead) <= len(audio))
    starts = starts[inside] if inside.sum() >= 2 else starts
    margin = min(lead, cycle // 4)
    similarity, lags = compare(cut_at(audio, starts - margin, cycle), max(margin, cycle // 16))
    chosen = medoids(similarity)
    kind = similarity[:, chosen].argmax(1)
    time = starts.double() + lags[indices(len(kind), kind), chosen[kind]]
    taper = fade(cycle + margin // 2, margin // 2, audio)
    snippets, waves, gain = cut_between(audio, time - margin, len(taper)) * taper, [], audio.new_ones(len(kind))
    for own in (kind == k for k in range(len(chosen))):
        group, count = snippets[own], int(own.sum())
        gain[own] = (group.norm(dim=1) / group.norm(dim=1).mean()).clamp(min=1e-3)
        mean = gain[own] @ group / gain[own].square().sum()
        errors = random_signs(count, audio) @ (group - gain[own, None] * mean) / max(count - 1, 1)
        sure = significant_part(mean, errors / 2, Frames.lasting(max(0.004, cycle / rate / 12), rate))
        waves.append(functional.pad(sure if sure.norm() > 0.3 * mean.norm() else mean, (lead - margin, 0)))
    # Each kind's onset is then put exactly `lead` samples in.
    late = onset(torch.stack(waves)) - lead
    moved = [cut_at(wave[None], shift[None], len(wave) + lead)[0] for wave, shift in zip(waves, late, strict=True)]
    templates = Templates(torch.stack(moved), (name,) * len(waves), rate).trimmed()
    return ExamplePulses(templates, audio, Fits.at(time + late[kind], kind, gain).in_order())


def joined(readings: list[ExamplePulses]) -> ExamplePulses:
    """Several examples as one, end to end."""
    pulses, time, kind = [], 0, 0
    for reading in readings:
        pulses.append(Fits.at(reading.pulses.time + time, reading.pulses.kind + kind, reading.pulses.gain))
        time, kind = time + len(reading.audio), kind + len(reading.templates.names)
    return ExamplePulses(
        together([x.templates for x in readings]), torch.cat([x.audio for x in readings]), Fits.joined(pulses)
    )
