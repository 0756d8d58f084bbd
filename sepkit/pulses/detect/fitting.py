"""Fit each pulse in its own short segment, against a background model learned with the pulse taken out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from sepkit.dsp.framing import delay
from sepkit.dsp.ragged import Signals, each
from sepkit.dsp.tensors import indices, power, ramp, threaded_rows, tiny
from sepkit.pulses import background
from sepkit.pulses.detect.neighbours import OPTIMISM
from sepkit.pulses.detect.scan import summit
from sepkit.pulses.detect.segments import Layout, Segments
from sepkit.pulses.fits import Fits
from sepkit.pulses.templates import Bank

STEADY_SHARE = 0.15
"""The part of the excitation's variance that is taken as steady, whatever its local level."""
MOST_HYPOTHESES = 5
HOPELESS = 100.0
"""A rival that trails by this many nats is not fitted. A wrong fit spoils the background model that it
leaves, and so never leads the right one by much."""
BEATEN = 30.0
"""Nor is one that trails by this many after its first step given another."""
MISMATCH = 0.15
"""The share of its match that the right kind may lack while the templates are still being learned."""
SETTLED = 0.05
"""Nats; a fit whose step gains less takes no further one."""


@dataclass(frozen=True)
class Fitter:
    """The per-pulse computations for recordings whose templates have one `Layout`."""

    bank: Bank
    fine: bool = False

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(self.bank.own[0], self.fine)

    @property
    def size(self) -> int:
        return self.layout.size

    @cached_property
    def window(self) -> Tensor:
        return background.hann(self.layout.window, self.bank.waves)

    @cached_property
    def shifts(self) -> list[int]:
        return [self.layout.shift(x) for x in self.bank.own]

    @cached_property
    def shift(self) -> Tensor:
        return torch.tensor(self.shifts, device=self.window.device)

    @cached_property
    def spectra(self) -> Tensor:
        """(n_recordings, n_kinds, n_channels, n_bins)."""
        return torch.fft.rfft(self.bank.waves, self.size)

    @cached_property
    def emphasis(self) -> Tensor:
        """How much each cell of the window counts in a likelihood."""
        shape = self.window.square().view(-1, self.layout.cell).mean(-1)
        return shape / shape.max() * (self.layout.cell / 2)

    def batches(
        self, residual: Signals, missing: Signals | None, pulses: Fits, removed: bool
    ) -> Iterator[tuple[Tensor, Segments]]:
        """Indices of pulses with their segments; pulses that were `removed` are put back into their own."""
        origin = (pulses.time.round() - self.shift[pulses.owner])[:, None]
        starts, ends = origin[:, 0].long() - self.bank.own[0].lead, residual.ends[pulses.owner]
        n_missing = ((starts < 0) | (starts + self.size > ends)) * background.ORDER
        if missing is not None:
            n_missing += missing.cut(pulses.owner, starts, self.size).sum((1, 2))
        order, n_whole = n_missing.argsort(stable=True), int((n_missing == 0).sum())
        step = threaded_rows(self.size * residual.samples.shape[1] // 2, origin)
        for first in range(0, len(pulses), step):
            rows, gaps = order[first : first + step], None
            if len(group := rows[max(0, n_whole - first) :]):
                # What lies just past the signal's ends is unknown too, or the ends would look like clicks.
                place = starts[group, None] + indices(self.size, starts)
                outside = (-place).maximum(place + 1 - ends[group, None])
                unknown = ((outside > 0) & (outside <= background.ORDER))[:, None]
                if missing is not None:
                    unknown |= missing.cut(pulses.owner[group], starts[group], self.size)
                gaps = background.Gaps.of(unknown[:, None])
            owner, own_origin = pulses.owner[rows, None], origin[rows]
            whole = residual.cut(owner[:, 0], starts[rows], self.size)[:, None]
            if removed:
                own = self.unit(owner, pulses.kind[rows, None], (pulses.time[rows, None] - own_origin).to(whole))
                whole.addcmul_(self.wave(own), pulses.gain[rows, None, None, None])
            yield rows, Segments(whole, gaps, owner, own_origin)

    def unit(self, owner: Tensor, kind: Tensor, offset: Tensor) -> Tensor:
        """Spectra of templates at gain 1, starting `offset` samples into their segments."""
        own = self.spectra.flatten(0, 1).index_select(0, kind.add(owner, alpha=self.spectra.shape[1]).flatten())
        return own.unflatten(0, kind.shape).mul_(delay(offset, self.size)[..., None, :])

    def wave(self, spectra: Tensor) -> Tensor:
        return torch.fft.irfft(spectra, self.size)

    def model(self, audio: Tensor, gaps: background.Gaps | None) -> tuple[Tensor, Tensor, Tensor]:
        """Take audio as background: its predictor, that filter's response, and the audio's spectrum."""
        if gaps is not None:
            whole, broken = audio.split([len(audio) - len(gaps), len(gaps)])
            audio = torch.cat([whole, gaps.interpolate(broken, self.window)])
        taps = background.fit(audio, self.window, self.layout.order)
        return taps, torch.fft.rfft(taps, self.size), torch.fft.rfft(audio)

    def judge(self, audio: Tensor, gaps: background.Gaps | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Take audio as background: its log-likelihood, whitening response, whitened form and variance."""
        taps, response, spectrum = self.model(audio, gaps)
        white = self.wave(spectrum.mul_(response))
        white[..., : self.layout.order] = 0
        variance = background.local_variance(white, self.layout.cell).add_(STEADY_SHARE)
        surprise = variance[..., : len(self.emphasis)].log() - 2 * taps[..., :1].log()
        return -(surprise @ self.emphasis).sum(-1), response, white, variance

    def polish(self, segments: Segments, kind: Tensor, offset: Tensor, gain: Tensor) -> dict[str, Tensor]:
        """Refit the background, then take a Gauss-Newton step in gain and time. `progress` is what that gains."""
        slope, cell = ramp(self.size // 2 + 1, gain) * (-2j * torch.pi / self.size), self.layout.cell
        unit = self.unit(segments.owner, kind, offset)
        rest = torch.addcmul(segments.audio, self.wave(unit), gain[..., None, None], value=-1)
        score, response, white, variance = self.judge(rest, segments.gaps)
        changes = unit.mul_(response)[..., None, :] * torch.stack([torch.ones_like(slope), slope])
        if gaps := segments.gaps:
            broken, response = changes[-len(gaps) :], response[-len(gaps) :]
            fill = gaps.fill(broken, response)
            filled = fill.new_zeros(*fill.shape[:-1], self.size)
            filled.scatter_add_(-1, gaps.index[..., None, :].expand_as(fill), fill)
            broken.addcmul_(torch.fft.rfft(filled), response[..., None, :])
        scale = variance.rsqrt_()[..., None].expand(*variance.shape, cell).flatten(-2)
        rows = self.wave(changes).mul_(scale[..., None, :])
        own, cross, _, steep = (rows @ rows.mT).sum(2).flatten(-2).unbind(-1)
        on_gain, on_time = rows.mul_(white.mul_(scale)[..., None, :]).sum((2, 4)).unbind(-1)
        own, steep = own + tiny(gain), steep + tiny(gain)
        steep = (steep - cross.square() / own).maximum(1e-3 * steep)
        move = (on_time - cross / own * on_gain) / steep
        change = (on_gain - cross * move) / own
        progress = (change * on_gain + move * on_time) / 2
        gain = (gain + change.nan_to_num_(0, 0, 0)).maximum(0.1 * gain)
        # The linear model holds for a fraction of the whitened template's own period.
        limit = 0.7 * (own / steep).sqrt().nan_to_num_(0)
        return {
            "evidence": score + progress,
            "progress": progress,
            "offset": offset + (move / gain).nan_to_num_(0).clamp(-limit, limit).clamp(-cell, cell),
            "gain": gain,
            "gain_variance": 1 / own,
            "time_variance": 1 / (steep * gain.square()).clamp(min=1e-6),
        }

    def polished(
        self, segments: Segments, kind: Tensor, offset: Tensor, gain: Tensor, lag: Tensor
    ) -> dict[str, Tensor]:
        """Up to two steps for each of the (n, n_hypotheses) fits. A hopeless one stays `lag` behind the first."""
        fit = {"offset": offset.clone(), "gain": gain.clone(), "progress": torch.zeros_like(gain)}
        fit |= {name: torch.ones_like(gain) for name in ("evidence", "gain_variance", "time_variance")}
        wanted, without = lag < HOPELESS, self.judge(segments.audio, segments.gaps)[0]
        for _ in range(2):
            rows, columns = wanted.nonzero().unbind(1)
            if len(rows):
                starts = (x[rows, columns, None] for x in (kind, fit["offset"], fit["gain"]))
                for name, values in self.polish(segments[rows], *starts).items():
                    fit[name][rows, columns] = values[:, 0]
            evidence = fit["evidence"].where(lag < HOPELESS, fit["evidence"][:, :1] - lag) - without
            wanted = (fit["progress"] > SETTLED) & (evidence > evidence.amax(1, keepdim=True) - BEATEN)
        fit["evidence"] = evidence
        fit["time"] = segments.origin + fit.pop("offset")
        del fit["progress"]
        return fit

    def rivals(self, segments: Segments, pulses: Fits, radii: list[int]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Each pulse's present fit and the best few near it, such as those a ring period away.

        Returns:
            Their kinds, offsets and gains, and the nats by which each trails the present fit.
        """
        offset = (pulses.time[:, None] - segments.origin).to(pulses.gain)
        own = self.unit(segments.owner, pulses.kind[:, None], offset) * pulses.gain[:, None, None, None]
        _, response, rest = self.model(segments.audio - self.wave(own), segments.gaps)
        precision = power(response)
        whole = rest.add_(own).mul_(precision)
        spectra = self.spectra if len(self.spectra) == 1 else self.spectra[pulses.owner]
        # Whitening stresses the highs, whose peaks can fall between samples, so search at twice the rate.
        match = torch.fft.irfft((whole * spectra.conj().resolve_conj()).sum(2), 2 * self.size)
        steps, shift = indices(4 * max(radii) + 3, match) - 2 * max(radii) - 1, self.shift[segments.owner]
        n_kinds, near = spectra.shape[1], steps[1:-1].abs() <= 2 * each(radii, steps)[segments.owner, None]
        match = 2 * match.gather(-1, (2 * shift[..., None] + steps).clamp(0, 2 * self.size - 1).expand(-1, n_kinds, -1))
        norm = (precision * power(spectra)).sum((2, 3))[..., None] * (2 / self.size) + tiny(match)
        left, middle, right = match[..., :-2], match[..., 1:-1], match[..., 2:]
        fraction, top = summit(left, middle, right)
        height = torch.where((middle >= left) & (middle >= right) & near, top, -torch.inf)
        height, place = height.topk(max(1, min(3, (MOST_HYPOTHESES - 1) // n_kinds)))
        place = torch.where(height.isfinite(), place, place[..., :1].where(height[..., :1].isfinite(), 2 * max(radii)))
        kind = indices(n_kinds, place)[:, None].expand_as(place).flatten(1)
        top = top.gather(-1, place)
        gain, worth = (top / norm).flatten(1), (top.clamp(min=0).square() / norm / 2).flatten(1)
        moved = ((place - 2 * max(radii) + fraction.gather(-1, place)) / 2).flatten(1) + shift
        same = (kind == pulses.kind[:, None]) & ((moved - offset).abs() < 0.5)
        lead = (worth * same).amax(1, keepdim=True)
        lag = (1 - MISMATCH) * lead - worth
        same &= ((moved - offset).abs() < 0.05) & ((gain / pulses.gain[:, None] - 1).abs() < 0.025)
        present = (pulses.kind[:, None], offset, pulses.gain[:, None], torch.zeros_like(offset))
        others = (kind, moved, gain.maximum(0.3 * pulses.gain[:, None]), lag.masked_fill(same, torch.inf))
        kind, offset, gain, lag = (torch.cat(pair, 1) for pair in zip(present, others, strict=True))
        return kind, offset, gain, lag

    def refit(
        self,
        residual: Signals,
        missing: Signals | None,
        pulses: Fits,
        *,
        removed: bool,
        prior: Callable[[Tensor, Tensor, dict[str, Tensor]], Tensor],
        radii: Sequence[int] = (),
    ) -> Fits:
        """Refine the pulses and weigh the evidence for each, given all the others.

        Args:
            residual: The signals less the pulses found so far.
            missing: Their clipped samples, if any.
            pulses: Where to start.
            removed: Whether these pulses are among those subtracted.
            prior: Log odds of hypotheses, given their pulses' indices, their kinds and their fits.
            radii: If given, also try other kinds, and other times within so many samples in each recording.
        """
        result = pulses[indices(len(pulses), pulses.time)]
        for rows, segments in self.batches(residual, missing, pulses, removed):
            own = pulses[rows]
            kind, gain = own.kind[:, None], own.gain[:, None]
            offset = (own.time[:, None] - segments.origin).to(gain)
            lag = torch.zeros_like(gain)
            if self.fine and self.spectra.shape[1] > 1:
                kind, gain = torch.stack([own.kind, own.rival], 1), torch.stack([own.gain, own.rival_gain], 1)
                offset = (torch.stack([own.time, own.rival_time], 1) - segments.origin).to(gain)
                lag = torch.zeros_like(gain)
            elif radii:
                within = [min(radius, shift - 2) for radius, shift in zip(radii, self.shifts, strict=True)]
                kind, offset, gain, lag = self.rivals(segments, own, within)
            fit = self.polished(segments, kind, offset, gain, lag)
            score = fit["evidence"] + prior(rows, kind, fit)
            top, best = score.max(1, keepdim=True)
            second, other = score.masked_fill(kind == kind.gather(1, best), -torch.inf).max(1, keepdim=True)
            chosen = {name: values.gather(1, best) for name, values in (fit | {"kind": kind}).items()}
            chosen |= {"margin": (top - second) / OPTIMISM, "rival": kind.gather(1, other)}
            chosen |= {"rival_gain": fit["gain"].gather(1, other), "rival_time": fit["time"].gather(1, other)}
            for name, values in chosen.items():
                getattr(result, name)[rows] = values[:, 0]
        return replace(result, evidence=result.evidence.nan_to_num(-100))
