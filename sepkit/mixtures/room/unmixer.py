"""Separate sources in a room: take the echo out, cluster, filter at several resolutions, and put the echo back."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from sepkit.dictionaries import spectral
from sepkit.dsp.framing import Frames, fast_size
from sepkit.dsp.tensors import power, ramp, tiny
from sepkit.mixtures.room.cells import Cells, Memory
from sepkit.mixtures.room.census import Onsets
from sepkit.mixtures.room.clusters import Clusters, by_band, by_frequency, by_moment, retimed
from sepkit.mixtures.room.echo import Echo
from sepkit.mixtures.room.full_rank import FullRank
from sepkit.mixtures.variances import TRUST, Exemplars, fitted

LOW_RATE = 8000
"""Nearly all of a voice's energy, and of the error, lies in the band of this rate. So the work is done there."""
CROSSOVER = (0.9, 1.0)
"""Where that band fades into the one above, over its Nyquist frequency."""
SHORT_S, MIDDLE_S, LONG_S, WHOLE_S = 0.064, 0.128, 0.256, 0.512
"""Frame lengths. The first three serve without the late echo; the last holds a voice together with it."""
ROUNDS_PER_PASS = 4
EMPTY = 1e-6
"""Top bins below this share of the mean power are not worth separating, and are shared equally."""


@dataclass(frozen=True)
class Block:
    """(n_channels, length) audio, with its low band and that band's echo."""

    audio: Tensor
    factor: int
    echo: Echo
    onsets: Onsets
    high: Tensor

    @classmethod
    def of(cls, audio: Tensor, rate: int, memory: Memory) -> Block:
        factor, length = max(1, round(rate / LOW_RATE)), audio.shape[-1]
        low = _lowered(audio, factor)
        echo = Echo.of(low, rate // factor, memory)
        raised, dry = _raised(torch.stack([low, echo.dry]), factor, length)
        return cls(audio, factor, echo, Onsets.of(audio - raised + dry, rate, memory), audio - raised)


def _above(block: Block, frames: Frames) -> slice:
    """The bins from the crossover up to the last that holds anything."""
    first = int(0.95 * CROSSOVER[0] * frames.size / 2 / block.factor)
    levels = power(frames.stft(block.audio)).sum((0, 1))
    return slice(first, max(first + 8, int(((levels > EMPTY * levels.mean()) * ramp(len(levels), levels)).max()) + 1))


def _lowered(audio: Tensor, factor: int) -> Tensor:
    """The low band at a rate lower by a whole factor, which needs only a shorter inverse transform."""
    if factor == 1:
        return audio
    count = -(-audio.shape[-1] // factor)
    size = fast_size(count + 256)
    spectrum = torch.fft.rfft(audio, size * factor, norm="forward")[..., : size // 2 + 1]
    edge = ((CROSSOVER[1] - ramp(size // 2 + 1, audio) * (2 / size)) / (CROSSOVER[1] - CROSSOVER[0])).clamp(0, 1)
    return torch.fft.irfft(spectrum * (edge * (torch.pi / 2)).sin().square(), size, norm="forward")[..., :count]


def _raised(low: Tensor, factor: int, length: int) -> Tensor:
    if factor == 1:
        return low
    size = fast_size(low.shape[-1] + 256)
    return torch.fft.irfft(torch.fft.rfft(low, size, norm="forward"), size * factor, norm="forward")[..., :length]


@dataclass(frozen=True)
class RoomUnmixer:
    """The stages of a separation. Run on a sample they fill `memory`, which then keeps each talker in one stem."""

    rate: int
    passes: int
    seed: int
    memory: Memory = field(default_factory=Memory)
    exemplars: Sequence[Exemplars] = ()

    @cached_property
    def low_rate(self) -> int:
        return self.rate // max(1, round(self.rate / LOW_RATE))

    def _cells(self, audio: Tensor, seconds: float, key: str) -> Cells:
        return Cells.of(audio, Frames.lasting(seconds, self.low_rate), self.memory, key)

    def separated(self, audio: Tensor, count: int) -> Tensor:
        """(count, n_channels, length) images of the sample's talkers in a block of about unit level."""
        if count == 1:
            return audio[None]
        block = Block.of(audio, self.rate, self.memory)
        amounts = block.onsets.recognised(count, self.memory)
        return self.finished(block, amounts, self.clustered(block, amounts))

    def clustered(self, block: Block, amounts: Tensor) -> Tensor:
        """A first (n_sources, n_channels, length) estimate of the dry low band, from who speaks when."""
        cells, memory = self._cells(block.echo.dry, MIDDLE_S, "dry"), self.memory
        activity = retimed(amounts, block.onsets.cells.frames, self.rate, cells, self.low_rate)
        clusters = Clusters.starting(cells, activity).refined(cells, by_moment, 5, memory, "dry")
        if memory.learning:  # a block keeps the sample's numbering
            clusters = clusters.refined(cells, by_frequency, 8, memory, "dry").aligned(cells)
        clusters = clusters.refined(cells, by_band, 5, memory, "dry")
        return FullRank(cells, clusters.variances(cells), clusters.covariances).smoothly(2).images()

    def finished(self, block: Block, amounts: Tensor, dry: Tensor) -> Tensor:
        """From that estimate, the sources as each channel hears them, in all bands and with their echo."""
        seconds, rounds = dry.shape[-1] / self.low_rate, ROUNDS_PER_PASS * self.passes
        # With a microphone for each source, directions say more than any dictionary, which then only blurs them.
        guided = any(self.exemplars) and len(dry) > dry.shape[1]
        if guided:
            dry = dry.lerp(self._by_dictionaries(block, dry), 0.5)
        if rounds:
            models = (
                FullRank.of(self._cells(block.echo.dry, x, "dry"), dry, self.memory, "dry") for x in (MIDDLE_S, LONG_S)
            )
            dry = (dry + sum(model.patterned(rounds, seconds, self.seed).images() for model in models)) / 3
        if guided:
            dry = dry.lerp(self._by_dictionaries(block, dry), 0.25)
        low = block.echo.restored(dry)
        if rounds:
            whole = FullRank.of(self._cells(low.sum(0), WHOLE_S, "whole"), low, self.memory, "whole")
            low = low.lerp(whole.smoothly(self.passes).images(), 0.5)
        images = _raised(low, block.factor, block.audio.shape[-1])
        if block.factor > 1:
            images = images + self._high_band(block, amounts, low)
        return images + (block.audio - images.sum(0)) / len(images)

    def _high_band(self, block: Block, amounts: Tensor, low: Tensor) -> Tensor:
        """One light pass. It starts from who is heard in the octave below, and from the onsets, which hear a hiss."""
        frames, low_frames = Frames.lasting(MIDDLE_S, self.rate, 2), Frames.lasting(SHORT_S, self.low_rate, 2)
        cells = Cells.of(
            block.high, frames, self.memory, "high", self.memory.fixed("band", lambda: _above(block, frames))
        )
        powers = power(low_frames.stft(low)[..., low_frames.size // 4 :]).sum(1) + tiny(low)
        activity = retimed((powers / powers.sum(0)).sum(-1), low_frames, self.low_rate, cells, self.rate)
        activity = activity.lerp(retimed(amounts, block.onsets.cells.frames, self.rate, cells, self.rate), 0.5)
        clusters = Clusters.starting(cells, activity).refined(cells, by_moment, 10, self.memory, "high")
        return FullRank(cells, clusters.variances(cells), clusters.covariances).smoothly(1).images()

    def _by_dictionaries(self, block: Block, dry: Tensor) -> Tensor:
        """Filter with each variance drawn towards what its source's dictionary makes of the estimate."""
        bands = spectral.Bands(spectral.FRAME_S[-1], self.low_rate, dry.device)
        model = FullRank.of(Cells.of(block.echo.dry, bands.frames, self.memory, "named"), dry, self.memory, "named")
        factors = []
        for own, heard in zip(self.exemplars, power(bands.frames.stft(dry)).mean(1), strict=True):
            if own:
                sizes, covered = fitted(torch.complex(heard.sqrt(), torch.zeros_like(heard)), bands, [own[-1]], 1)
                factors.append(((sizes[0].square() + tiny(sizes)) / (heard + tiny(sizes))) ** (TRUST * covered))
            else:
                factors.append(torch.ones_like(heard))
        return replace(model, variances=model.variances * torch.stack(factors).permute(2, 0, 1)).images()
