"""The lines of a hum, or of any steady periodic sound."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.framing import Frames
from sepkit.dsp.lockstep import batched
from sepkit.dsp.ragged import Ragged
from sepkit.dsp.stretches import Grid, Stretches, abreast, audio_key, bounded
from sepkit.dsp.tensors import indices, power, tiny

LINE_FRAME_S, LINE_OVER_FLOOR, LINE_NEIGHBOURS, LOWEST_LINE_HZ = 1.0, 8.0, 30, 20.0
"""A line stands this many times above the median of so many bins on each side, in frames this long."""
LINE_SHARE = 0.3
"""Of the power, that lines must hold to count as a source."""
LEAST_SHARE = 0.02
"""Of an example's power, or a recording's, below which its steady part is not worth removing."""


def quiet(powers: Tensor, rows: Ragged) -> Tensor:
    """(count, n_bands) power that each band keeps up, over each recording's (n, n_bands) frames."""
    return rows.padded(powers.T, torch.inf).sort().values[:, indices(rows.count, powers), rows.sizes // 4].T


def by_channel(function: Callable[[Tensor], Tensor], audio: Tensor) -> Tensor:
    """Apply it to each channel less its mean."""
    channels = (audio - audio.mean(-1, keepdim=True)).unbind()
    return torch.stack(abreast(function, channels, [4 * audio.shape[-1]] * len(audio), audio))


def _around(powers: Tensor) -> Tensor:
    padded = functional.pad(powers, (LINE_NEIGHBOURS,) * 2, mode="replicate")
    return padded.unfold(-1, 2 * LINE_NEIGHBOURS + 1, 1).kthvalue(LINE_NEIGHBOURS // 2, -1).values * 2


@dataclass(frozen=True)
class Lines:
    """`bins` marks the frequencies of a steady periodic sound."""

    frames: Frames
    bins: Tensor
    rate: int

    @classmethod
    def of(cls, audio: Tensor, rate: int, least_share: float = LINE_SHARE) -> Lines | None:
        """Those that last through three quarters of (n_channels, length) audio, if they are much of it."""
        frames = Frames.lasting(LINE_FRAME_S, rate)
        if audio.shape[-1] <= 5 * frames.hop:  # under three whole frames
            return None
        bins, share = _lasting(audio, frames=frames, rate=rate)
        return cls(frames, bins, rate) if share > least_share else None

    def is_in(self, audio: Tensor) -> bool:
        own = Lines.of(audio, self.rate, LEAST_SHARE)
        shared = replace(self, bins=own.bins * self.bins).heard_in(audio) if own else None
        return shared is not None and bool(shared.var(-1).sum() > LEAST_SHARE * audio.var(-1).sum())

    def heard_in(self, audio: Tensor) -> Tensor:
        return by_channel(lambda x: _sound(x, self.bins, frames=self.frames), audio)


@batched(audio_key)
@bounded(lambda audio: 4 * audio.numel())
def _lasting(audios: list[Tensor], *, frames: Frames, rate: int) -> list[tuple[Tensor, float]]:
    """The bins around the lines, and the lines' share of the power."""
    stretches, audio = Stretches.of(audios)
    powers = power(Grid(frames, stretches).stft(stretches.centred(audio)[0])).unflatten(0, (len(audios[0]), -1)).sum(0)
    whole, rows = Grid(frames, replace(stretches, lengths=stretches.lengths[: len(audios)])).inner([3] * len(audios))
    lasting = quiet(powers := powers[whole], rows)
    bins = lasting > LINE_OVER_FLOOR * _around(rows.median(powers.T).T)
    bins[:, : round(LOWEST_LINE_HZ * frames.size / rate)] = False
    shares = (lasting * bins).sum(1) / (rows.mean(powers.sum(1)) + tiny(powers))
    return list(zip(functional.max_pool1d(bins.to(powers), 9, 1, 4), shares.tolist(), strict=True))


@batched(audio_key)
@bounded(lambda audio, _: 18 * len(audio))
def _sound(audios: list[Tensor], bins: list[Tensor], *, frames: Frames) -> list[Tensor]:
    stretches, audio = Stretches.of(audios)
    grid = Grid(frames, stretches)
    heard, rows = power(spectra := grid.stft(audio)), grid.rows
    floor = _around(rows.median(heard.T).T)[rows.owner]
    frame, line = torch.stack(bins)[rows.owner].nonzero().unbind(1)
    around = grid.at(rows.owner, rows.place[:, None] + indices(9, heard) - 4)[0]
    own = torch.zeros_like(heard).index_put_((frame, line), heard[around[frame], line[:, None]].median(1).values)
    own = own.sub_(floor, alpha=2).clamp_(min=0)
    return stretches.apart(grid.istft(spectra * (own / (own + floor + tiny(own)))))
