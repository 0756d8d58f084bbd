"""A pulse's power at first sight: the median over the aligned pulses, wherever that stands out from the rest."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from sepkit.dsp.framing import blur, fast_size
from sepkit.dsp.ragged import Ragged
from sepkit.dsp.sparse import Sparse
from sepkit.dsp.tensors import tiny
from sepkit.pulses.fits import Fits
from sepkit.pulses.remove.cycles import MEMORY_S, Aligned

MOST_COMPARED, MOST_RESTING = 48, 300
"""Pulses, and frames of the background, that a quantile is taken over."""
SIGNIFICANT = 1.8
"""Standard errors by which the pulses' usual level must exceed the background's."""
EXCESS = 15.0
"""Under a pulse, power counts as the background's where it is over this many times the pulses'."""
FADING = 8.0
"""How far an echo's power may rise again over its lowest so far."""
FEW = 8
"""With fewer pulses, their median holds too much of the background, and any examples bound it."""


class Shown(NamedTuple):
    """(n, n_lags, n_bins) powers of examples at the pulses' level, and whose they are."""

    powers: Tensor
    rows: Ragged


def _thinned(members: Tensor, rows: Ragged, most: int) -> Tensor:
    """(count, width) table of evenly spaced members, padded with −1."""
    kept = (rows.place % (1 + rows.sizes // most)[rows.owner] == 0).nonzero()[:, 0]
    return rows[kept].padded(members[kept], -1)


def _quantiles(levels: Tensor, present: Tensor, shares: tuple[float, ...]) -> list[Tensor]:
    """Over the second axis, of those levels that are present; −60 where none is. The levels are overwritten."""
    ordered = levels.masked_fill_(~present, torch.inf).movedim(1, -1).contiguous().sort().values
    count, results = present.sum(1)[..., None], []
    for share in shares:
        place = (count - 1).clamp(min=0).to(levels) * share
        low, high = (ordered.take_along_dim(x.long(), -1) for x in (place.floor(), place.ceil()))
        results.append(low.lerp(high, place % 1).where(count > 0, -60)[..., 0])
    return results


class _Background(NamedTuple):
    """(n, 1, n_bins) log-power: its median, how far that lies over its floor, and the median's relative variance."""

    usual: Tensor
    spread: Tensor
    error: Tensor

    @classmethod
    def of(cls, levels: Tensor, aligned: Aligned) -> _Background:
        frames, rows, rests = aligned.resting()
        table = _thinned(frames, rows, MOST_RESTING)
        low, usual = _quantiles(levels[table], table[..., None] >= 0, (0.2, 0.5))
        error = rests * (MEMORY_S * aligned.rate / aligned.grid.frames.hop) / rows.sizes
        return cls(usual[:, None], (usual - low)[:, None], error[:, None, None].to(levels))

    def under(self, owner: Tensor) -> _Background:
        return _Background(*(x[owner] for x in self))


@dataclass(frozen=True)
class _Sets:
    """The log-power that each set of pulses has at each lag.

    Attributes:
        members: (n_sets, n_pulses), with ones.
        owner: Each set's stretch.
        least, middle: (n_sets, n_lags, n_bins) a low quantile and the median.
        count: (n_sets, n_lags, 1) pulses that those were taken over.
    """

    aligned: Aligned
    members: Sparse
    owner: Tensor
    least: Tensor
    middle: Tensor
    count: Tensor

    @classmethod
    def of(cls, levels: Tensor, aligned: Aligned, gains: Tensor, number: Tensor, count: int) -> _Sets:
        number, order = number.sort(stable=True)
        table = _thinned(order, Ragged(number, count), MOST_COMPARED)
        owned = (aligned.owned[table] & (table[..., None] >= 0))[..., None]
        least, middle = _quantiles(levels[aligned.place[table]].sub_(gains.log()[table]), owned, (0.12, 0.5))
        members = Sparse(number, order, levels.new_ones(len(order)), (count, len(order)))
        return cls(aligned, members, aligned.pulses.owner[table[:, 0]], least, middle, owned.sum(1).to(levels))

    @cached_property
    def sizes(self) -> Tensor:
        return self.members @ self.members.values[:, None, None]

    @cached_property
    def lasting(self) -> Tensor:
        """Unlike a voice, an echo never pauses."""
        return self.middle.minimum(self.least + 1.5)

    def rise(self, level: Tensor, base: Tensor, error: Tensor) -> Tensor:
        standing = blur((level - base) / (1.5 * error), 2) * (self.count > 2)
        return (level.exp() - base.exp()).clamp(min=0) * (standing - SIGNIFICANT).mul(2).sigmoid() * (standing > 1)

    def echo(self, background: _Background) -> Tensor:
        """The rise of the whole cycle over the rest of the recording."""
        # The background keeps its level for a while, so this is measured far less often than there are pulses.
        frames = self.members @ self.aligned.owned.sum(1).to(self.count)[:, None, None]
        most = (frames / (MEMORY_S * self.aligned.rate / self.aligned.grid.frames.hop)).floor().clamp(min=3)
        error = 1 / self.count.clamp(min=1).minimum(most) + background.error
        return self.rise(self.lasting, background.usual, (background.spread + 0.1) * error.sqrt())

    def peak(self, background: _Background) -> Tensor:
        """The rise over the lowest part of the cycle."""
        aligned, count = self.aligned, self.count[..., 0]
        covered = aligned.own[self.owner] & (count >= count.amax(1, keepdim=True) / 2)
        front = self.middle.take_along_dim(covered.int().argsort(dim=1, descending=True, stable=True)[..., None], 1)
        lowest = aligned.blur(front, self.owner, 2, covered.sum(1, keepdim=True)).amin(1, keepdim=True)
        # The background may vary more under these pulses than elsewhere.
        varying = (
            (self.middle - self.least).where(aligned.own[self.owner, :, None], torch.nan).nanmedian(1, keepdim=True)
        )
        spread = background.spread.maximum(0.7 * varying.values) + 0.1
        return self.rise(self.middle, lowest.maximum(background.usual), spread / self.count.clamp(min=1).sqrt())

    def in_colour(self, shared: Tensor, background: _Background) -> Tensor:
        """As much of the `shared` sound's spectrum as lies under the excess power in half of its own bands.

        An echo has that colour, which shows it in bands where a voice would hide it.
        """
        colour = self.members @ (Sparse.of(self.aligned.place, self.aligned.owned.to(shared), len(shared)) @ shared)
        colour = blur(colour[:, None] / self.sizes, min(64, shared.shape[1] // 8)) + tiny(colour)
        excess = (self.lasting.exp() - background.usual.exp()) * (self.count > 2)
        ratios, order = (excess / colour).sort()
        weights = (colour.sqrt() / colour.sqrt().sum(2, keepdim=True)).take_along_dim(order, 2)
        place = (weights.cumsum(2) < 0.5).sum(2, keepdim=True)
        return (2 * ratios.gather(2, place) * colour).minimum(excess).clamp(min=0)

    def faded(self, mean: Tensor) -> Tensor:
        """An echo only fades, so a rise that comes after a gap is the background's."""
        early = (self.aligned.lags < self.aligned.fading)[self.owner, :, None]
        return mean.minimum(
            FADING * self.aligned.blur(blur(mean, 4), self.owner, 2).masked_fill_(early, torch.inf).cummin(1).values
        )

    def beside(self, shown: Tensor, background: _Background) -> tuple[Tensor, Tensor]:
        """(n_sets, n_examples, n_lags, n_bins) examples' powers, moved in time and scaled to lie on the median.

        Where a shared sound has been taken out, only a part may be left. The second result is scaled to that part.
        """
        lags, count, own = self.aligned.lags, self.aligned.counts[self.owner], self.aligned.own[self.owner, :, None]
        middle, size = self.middle.exp(), fast_size(2 * len(lags))
        heard = (middle - background.usual.exp()).clamp(min=0).sqrt() * own
        left, right = (torch.fft.rfft(x.mT, size) for x in (heard, shown.mean(1).sqrt()))
        likeness = torch.fft.irfft((left * right.conj()).sum(1), size)
        likeness = (likeness[:, : len(lags)] + likeness.gather(1, (lags - count) % size)).masked_fill(lags >= count, -1)
        moved = (lags - likeness.argmax(1, keepdim=True)) % count
        shown = shown.take_along_dim(moved[:, None, :, None], 2) * own[:, None]
        typical = blur(shown.mean(1), 2) + tiny(shown)
        scores = torch.stack([typical, typical * heard]).masked_fill(~own, -1).flatten(2)
        cells = scores.topk(min(64, scores.shape[2])).indices
        ratios = (middle / typical).where(own, torch.nan).flatten(1)[None].take_along_dim(cells, 2)
        whole, part = ratios.nanmedian(2).values[..., None, None]
        return shown * whole[:, None], typical * part.maximum(whole)


def _kinds(pulses: Fits) -> tuple[Tensor, int]:
    """Each pulse's set, and the number of sets. Kinds with few pulses are too rare for a median of their own."""
    n_kinds, owner = int(pulses.kind.max()) + 1, pulses.owner
    counts = pulses.rows.by_kind(torch.ones_like(pulses.kind), pulses.kind, n_kinds)
    kind = pulses.kind.where(counts[owner, pulses.kind] >= FEW // 2, counts.argmax(1)[owner])
    sets, number = (owner * n_kinds + kind).unique(return_inverse=True)
    return number, len(sets)


def usual_power(
    heard: Tensor, aligned: Aligned, shown: Tensor | None = None, shared: Tensor | None = None
) -> tuple[Tensor, Tensor, Shown | None]:
    """Each pulse's (n_lags, n_bins) power; each stretch's background's floor; and the examples at the pulses' level.

    `heard` and `shared` are spectrograms of power, and `shown` is from `Aligned.shown`.
    """
    pulses, grid, examples = aligned.pulses, aligned.grid, None
    levels = (blur(heard, 2) + (1e-9 * grid.mean(heard.mean(1, keepdim=True)) + tiny(heard))[grid.rows.owner]).log_()
    background, (number, count) = _Background.of(levels, aligned), _kinds(pulses)
    floor = (background.usual - background.spread).exp()[:, 0]
    gains = (pulses.gain / pulses.rows.median(pulses.gain)[pulses.owner]).clamp(0.2, 5).square()[:, None, None]
    sets = _Sets.of(levels, aligned, gains, pulses.owner, pulses.count)
    echo = sets.echo(background)
    if count > pulses.count:
        sets = _Sets.of(levels, aligned, gains, number, count)
        echo, background = echo[sets.owner], background.under(sets.owner)
        echo = echo.maximum(sets.echo(background) * (sets.sizes >= 2 * FEW))
    if shared is not None:
        echo = echo.maximum(sets.in_colour(shared, background) * (sets.sizes >= 2 * FEW))
    middle = sets.middle.exp()
    mean = sets.faded(sets.peak(background).maximum(echo.minimum(2 * middle)))
    if shown is not None:
        own, most = sets.beside(shown[sets.owner], background)
        mean = mean.maximum(blur(own.mean(1), 2).minimum(2 * middle))
        mean = mean.minimum(EXCESS * aligned.blur(most, sets.owner, 4)).where(sets.sizes < FEW, mean)
        powers = own.minimum(10 * aligned.blur(middle, sets.owner, 1)[:, None]).flatten(0, 1)
        examples = Shown(powers, Ragged(sets.owner.repeat_interleave(own.shape[1]), pulses.count))
    return (mean * aligned.own[sets.owner, :, None])[number].mul_(gains), floor, examples
