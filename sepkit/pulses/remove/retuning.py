"""A step in each pulse's gain and time, and the choice of its kind, with the other pulses' echoes taken out."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sepkit.dsp.framing import Frames, delay
from sepkit.dsp.stretches import as_real
from sepkit.dsp.tensors import indices, power, ramp, tiny
from sepkit.pulses.detect.neighbours import FEWEST, gain_odds
from sepkit.pulses.fits import Fits
from sepkit.pulses.remove.train import Train

GAIN_STEP = 0.3
"""About how far a gain may move in one round, which holds those of pulses that the responses hardly explain."""
LOST = 0.35
"""Of the usual gain, below which a pulse is looked for nearby."""
KIND_OPTIMISM = 4.0
"""Nats that the weights overstate a kind's lead by, per nat: they were learned with the present kind taken out."""
KIND_LAGS, KIND_LAG_STEP = 16, 1 / 1024
"""Another kind is tried at so many steps either way, each this share of a frame: up to half a millisecond."""
_RETUNED = ("time", "kind", "gain", "margin", "rival", "rival_gain", "rival_time")


def either(which: Tensor, pulses: Fits, otherwise: Fits) -> Fits:
    """Two fits of the same pulses: the first in the recordings that `which` marks."""
    which = which[pulses.owner]
    return replace(pulses, **{x: getattr(pulses, x).where(which, getattr(otherwise, x)) for x in _RETUNED})


@dataclass(frozen=True)
class Retuning:
    """What each pulse is compared with.

    Attributes:
        cells: The frames of a response.
        precision: The background's in those, for each pulse.
        own, heard: The spectra of each pulse's response, and of the weighted residual from its start.
    """

    train: Train
    cells: Frames
    precision: Tensor
    own: Tensor
    heard: Tensor

    def _sound_as(self, kind: Tensor) -> tuple[Tensor, Tensor]:
        """Its cross-spectrum with the residual, and its cells."""
        spectra = self.train.drive(kind).mul_(self.own)
        cells = self.cells.stft(torch.fft.irfft(spectra, self.train.size)[:, : self.train.span])
        return spectra.conj_physical_().mul_(self.heard), cells

    def pulses(self, astray: Tensor | None, *, relabel: bool) -> Fits:
        """`astray` marks the recordings in which some times may be several milliseconds off."""
        pulses, size = self.train.pulses, self.train.size
        match, cells = self._sound_as(pulses.kind)
        energy, pull = power(cells).mul_(self.precision).sum(1), match.real.sum(1) * (2 / size)
        norm = energy.sum(1) + tiny(energy)
        steep = energy @ (ramp(energy.shape[1], energy) * (2 * torch.pi / self.cells.size)).square()
        slope = (match.imag * ramp(match.shape[1], energy)).sum(1) * (-4 * torch.pi / size**2)
        move = slope * pulses.gain / (steep * pulses.gain.square() + 1)
        # The linear model holds for a fraction of the sound's period, and pulses that overlap must not step in full.
        limit, change = 0.7 * (norm / (steep + tiny(steep))).sqrt(), pull / (norm + (GAIN_STEP * pulses.gain) ** -2)
        gain = (pulses.gain + 0.8 * change).maximum(0.3 * pulses.gain)
        moved = replace(pulses, gain=gain, time=pulses.time + 0.8 * move.clamp(-limit, limit))
        lost = torch.zeros_like(norm, dtype=torch.bool)
        if astray is not None:
            moved, lost = self._found_nearby(moved, match, norm, astray)
        return self._relabelled(moved, cells, pull, norm, lost) if relabel else moved

    def _found_nearby(self, moved: Fits, match: Tensor, norm: Tensor, astray: Tensor) -> tuple[Fits, Tensor]:
        """A pulse whose gain has collapsed may have been timed at a reflection."""
        pulses, size = self.train.pulses, self.train.size
        reach, usual = min(self.cells.size * 3 // 4, size // 2), pulses.rows.median(pulses.gain)[pulses.owner]
        gain, lag = (torch.fft.irfft(match, size).roll(reach, 1)[:, : 2 * reach] / norm[:, None]).max(1)
        lost = astray[pulses.owner] & (moved.gain < LOST * usual) & (gain > LOST * usual) & (gain * norm.sqrt() > 5)
        time = (pulses.time + lag - reach).where(lost, moved.time)
        return replace(moved, time=time, gain=usual.where(lost, moved.gain)), lost

    def _as_another(self, kind: Tensor, weighted: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The pull and the size of each pulse's sound as this kind, at its best time nearby; and that time.

        A time that suits the wrong kind can put the right one out of phase. `weighted` is the present sound's cells.
        """
        pulses, size = self.train.pulses, self.train.size
        match, theirs = self._sound_as(kind)
        lags = (ramp(2 * KIND_LAGS + 1, self.precision) - KIND_LAGS) * (self.cells.size * KIND_LAG_STEP)
        overlap = as_real((weighted * theirs.conj()).sum(1)) @ as_real(delay(lags, self.cells.size)).T
        pull, best = (as_real(match) @ as_real(delay(lags, size)).T * (2 / size) + overlap).max(1)
        return pull, power(theirs).mul_(self.precision).sum((1, 2)) + tiny(pull), pulses.time + lags[best]

    def _relabelled(self, moved: Fits, cells: Tensor, pull: Tensor, norm: Tensor, lost: Tensor) -> Fits:
        pulses, n_kinds = self.train.pulses, self.train.excitations.shape[1]
        kinds = (pulses.kind[:, None] + indices(n_kinds, norm)) % n_kinds
        own = pull + pulses.gain * norm, norm, moved.time
        weighted = cells.mul_(self.precision * pulses.gain[:, None, None])
        fits = zip(own, *(self._as_another(x, weighted) for x in kinds.T[1:]), strict=True)
        pull, size, times = (torch.stack(x, 1) for x in fits)
        gains = (pull / size).maximum(0.05 * pulses.gain[:, None])
        scores = gains * (pull - gains * size / 2) / KIND_OPTIMISM + _prior(pulses, kinds, gains, 1 / size)
        top, best = scores.topk(2)
        best = best * ~lost[:, None]
        gains = gains.gather(1, best).where(best > 0, moved.gain[:, None])
        (kind, rival), (gain, rival_gain), (time, rival_time) = (
            kinds.gather(1, best).T,
            gains.T,
            times.gather(1, best).T,
        )
        moved = replace(moved, kind=kind, gain=gain, time=time, margin=top[:, 0] - top[:, 1])
        return replace(moved, rival=rival, rival_gain=rival_gain, rival_time=rival_time)


def _prior(pulses: Fits, kinds: Tensor, gains: Tensor, variances: Tensor) -> Tensor:
    """The log odds that the other pulses give each of (n, n_kinds) kinds, at its gain.

    A faint copy of a loud kind can fit a quiet kind's pulse, but is unlike its own kind's gains. That counts only where
    all kinds' gains are known, or any pulse that fits badly would go to the rare one.
    """
    rows, own = pulses.rows, pulses.kind == indices(kinds.shape[1], kinds)[:, None]
    usual, counts, owner = rows.median(pulses.gain.where(own, torch.nan)), rows.sum(own), rows.owner[:, None]
    spread = (1.5 * rows.median((pulses.gain / usual[pulses.kind, rows.owner]).log().abs())).clamp(min=GAIN_STEP)
    usual = usual.where((counts >= FEWEST).all(0), torch.nan)
    # Every pulse is a chance to see a kind that is not there. Its pulses pay for that once, between them.
    cost = rows.sizes.to(gains).log() / counts.clamp(min=1)
    return gain_odds(gains, variances, usual[kinds, owner], spread[owner]) - cost[kinds, owner]
