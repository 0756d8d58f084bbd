"""Cut signals into frames and spectra, and put them together again. Time is the last axis."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.tensors import add_at, indices, ramp

SINC_REACH = 16


def fast_size(least: float) -> int:
    """The smallest length of the form 2ⁿ or 3·2ⁿ, and a multiple of 8, that is at least `least`."""
    power = 2 ** max(3, math.ceil(math.log2(max(least, 1))))
    return power * 3 // 4 if power >= 32 and power * 3 // 4 >= least else power


def sine_window(size: int, like: Tensor) -> Tensor:
    """The square root of a Hann window. Its squares sum to a constant at any hop of size / n, n ≥ 2."""
    return torch.sin((ramp(size, like) + 0.5) * (math.pi / size))


def fade(size: int, edge: float, like: Tensor) -> Tensor:
    """Ones, but for raised-cosine edges of this many samples. Overlapping two edges sums to 1."""
    rise = (ramp(size, like) + 0.5) / max(edge, 1e-3)
    return torch.sin(torch.minimum(rise, rise.flip(0)).clamp(max=1) * (math.pi / 2)).square()


def frame(signal: Tensor, size: int, hop: int) -> Tensor:
    """(..., n_frames, size) views, zero-padded so that every sample lies in size / hop frames."""
    return functional.pad(signal, (size - hop, size - hop + -signal.shape[-1] % hop)).unfold(-1, size, hop)


def overlap_add(frames: Tensor, hop: int, length: int) -> Tensor:
    """The adjoint of `frame`, for a hop that divides the frame size."""
    *lead, n_frames, size = frames.shape
    total = frames.new_zeros(*lead, n_frames + size // hop - 1, hop)
    for shift, piece in enumerate(frames.split(hop, -1)):
        total[..., shift : shift + n_frames, :] += piece
    return total.flatten(-2)[..., size - hop : size - hop + length]


@dataclass(frozen=True)
class Frames:
    """Overlapped, sine-windowed frames and their spectra, each with an exact inverse."""

    size: int
    overlap: int = 4

    @classmethod
    def lasting(cls, seconds: float, rate: int, overlap: int = 4) -> Frames:
        return cls(fast_size(0.9 * seconds * rate), overlap)

    @property
    def hop(self) -> int:
        return self.size // self.overlap

    def cut(self, signal: Tensor) -> Tensor:
        frames = frame(signal, self.size, self.hop)
        return frames * sine_window(self.size, signal) if self.overlap > 1 else frames

    def join(self, frames: Tensor, length: int) -> Tensor:
        if self.overlap > 1:
            frames = frames * (sine_window(self.size, frames) * (2 / self.overlap))
        return overlap_add(frames, self.hop, length)

    def stft(self, signal: Tensor) -> Tensor:
        """(..., n_frames, n_bins), scaled so that white noise of variance 1 has power 1."""
        return torch.fft.rfft(
            frame(signal, self.size, self.hop) * (sine_window(self.size, signal) * (2 / self.size) ** 0.5)
        )

    def istft(self, spectra: Tensor, length: int) -> Tensor:
        return self.join(torch.fft.irfft(spectra, self.size), length) * (self.size / 2) ** 0.5


def cut_at(signal: Tensor, starts: Tensor, size: int, parts: tuple[Tensor, int] | None = None) -> Tensor:
    """(n_starts, ..., size) excerpts, with zeros where they pass the signal's ends.

    With `parts`, each is from its own part of the signal: one that begins there, and is so long.
    """
    first, length = parts or (torch.zeros_like(starts), signal.shape[-1])
    signal = functional.pad(signal, (0, size)) if length < size else signal
    inside = starts.clamp(0, max(0, length - size))
    excerpts = signal.unfold(-1, size, 1).movedim(-2, 0).index_select(0, inside + first)
    # Only the few that pass an end are mended, which saves a padded copy of the whole signal.
    if len(rows := ((inside != starts) | (length < size)).nonzero()[:, 0]):
        index = starts[rows, None] + indices(size, starts)
        within = index.clamp(0, max(0, length - 1))
        excerpts[rows] = (signal[..., within + first[rows, None]] * (within == index)).movedim(-2, 0)
    return excerpts


def place_at(excerpts: Tensor, starts: Tensor, length: int) -> Tensor:
    """The adjoint of `cut_at`: sum the excerpts into a signal."""
    size = excerpts.shape[-1]
    index = (starts.clamp(-size, length) + size)[:, None] + indices(size, starts)
    total = excerpts.new_zeros(*excerpts.shape[1:-1], length + 2 * size)
    return add_at(total, index.flatten(), excerpts.movedim(0, -2).flatten(-2))[..., size:-size]


def delay(samples: Tensor, size: int) -> Tensor:
    """(..., size // 2 + 1) factors that delay a spectrum by a number of samples, whole or not."""
    # Each is a coarse turn times a fine one, which takes far fewer sines.
    count, fine = size // 2 + 1, 2 ** (size.bit_length() // 2)
    bins = torch.cat([ramp(fine, samples), ramp(-(-count // fine), samples) * fine])
    angle = samples[..., None] * (bins * (-2 * math.pi / size))
    turns = torch.complex(angle.cos(), angle.sin())
    return (turns[..., fine:, None] * turns[..., None, :fine]).flatten(-2)[..., :count]


def _delayed(excerpts: Tensor, samples: Tensor) -> Tensor:
    size = excerpts.shape[-1]
    factors = delay(samples.to(excerpts), size).view(len(samples), *[1] * (excerpts.ndim - 2), size // 2 + 1)
    return torch.fft.irfft(torch.fft.rfft(excerpts) * factors, size) if len(samples) else excerpts


def cut_between(signal: Tensor, starts: Tensor, size: int) -> Tensor:
    """`cut_at` for starts that may lie between samples."""
    whole = starts.floor()
    excerpts = cut_at(signal, whole.long() - SINC_REACH, fast_size(size + 2 * SINC_REACH))
    return _delayed(excerpts, whole - starts)[..., SINC_REACH : SINC_REACH + size]


def place_between(excerpts: Tensor, starts: Tensor, length: int) -> Tensor:
    """`place_at` for starts that may lie between samples."""
    size, whole = excerpts.shape[-1], starts.floor()
    padded = functional.pad(excerpts, (SINC_REACH, fast_size(size + 2 * SINC_REACH) - size - SINC_REACH))
    return place_at(_delayed(padded, starts - whole)[..., : size + 2 * SINC_REACH], whole.long() - SINC_REACH, length)


def blur(values: Tensor, passes: int = 1, dim: int = -1) -> Tensor:
    """Smooth along an axis with the kernel ¼ ½ ¼, a few times, repeating the edges."""
    count = values.shape[dim]
    while passes and count > 1:
        # Repeating an edge in every pass is the same as mirroring it once.
        reach = min(passes, count)
        first, last = (values.narrow(dim, start, reach).flip(dim) for start in (0, count - reach))
        outer, *shifted = torch.cat([first, values, last], dim).unfold(dim, 2 * reach + 1, 1).unbind(-1)
        values, passes = outer * 0.25**reach, passes - reach
        for k, other in enumerate(shifted, 1):
            values.add_(other, alpha=math.comb(2 * reach, k) / 4**reach)
    return values
