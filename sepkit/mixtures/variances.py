"""Estimate each source's time-frequency variance, and with it the sources, at several resolutions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dictionaries import spectral
from sepkit.dsp.framing import Frames, blur
from sepkit.dsp.tensors import power, tiny
from sepkit.dsp.wiener import across_resolutions
from sepkit.mixtures.filtering import Mixing

RESOLUTIONS_S = (0.032, 0.064, 0.128)
TRUST = 0.8
"""A dictionary's share in the geometric mean that gives its source's variance."""

type Exemplars = Sequence[Tensor] | None
"""A source's exemplars at each of `spectral.FRAME_S`, or None."""


def smooth(variances: Tensor) -> Tensor:
    """Along time only: blurring in frequency would fill the gaps between a voice's harmonics."""
    return variances.lerp(blur(variances, 1, -2), 0.9)


def fitted(spectra: Tensor, bands: spectral.Bands, exemplars: list[Tensor], steps: int) -> tuple[Tensor, Tensor]:
    """(n_dictionaries, n_frames, n_bins) magnitudes that explain one spectrogram; and how far each bin is covered.

    Above the dictionaries' band, each keeps the share that it has in its highest bands.
    """
    count = min(bands.count, *(x.shape[-1] for x in exemplars))
    heard = bands.gather(spectra)
    targets = spectral.in_context(heard[:, :count]).flatten(1)
    parts = spectral.explain(targets, [x[..., :count].flatten(1) for x in exemplars], steps)
    parts = spectral.out_of_context(parts.transpose(0, 1).unflatten(-1, (-1, count)))
    top = parts[..., count * 4 // 5 :].sum(-1, keepdim=True) + tiny(parts)
    covered = bands.weights(bands.frames.size)[:, : count - (count < bands.count) * 2].sum(1)
    return bands.spread(torch.cat([parts, top / top.sum(0) * heard[:, count:]], -1)), covered


@dataclass(frozen=True)
class Unmixer:
    """Each step turns (n_sources, length) estimates into better ones that remix to the same channels."""

    mixing: Mixing
    exemplars: Sequence[Exemplars]
    rate: int

    def _at_each_resolution(self, sources: Tensor, improve: Callable[[Tensor], Tensor]) -> Tensor:
        grids = [Frames.lasting(seconds, self.rate) for seconds in RESOLUTIONS_S]
        return across_resolutions(sources, grids, lambda _, spectra: improve(spectra))

    def by_own_power(self, sources: Tensor) -> Tensor:
        """Averaging in time makes the resolutions check each other, so repeating this keeps helping."""
        return self._at_each_resolution(sources, lambda x: self.mixing.filter(x, smooth(power(x))))

    def by_dictionaries(self, sources: Tensor, steps: int, *, jointly: bool) -> Tensor:
        """Explain each estimate by its own dictionary, or `jointly` the one channel by all of them."""
        scales = [spectral.Bands(seconds, self.rate, sources.device) for seconds in spectral.FRAME_S]
        grids = [bands.frames for bands in scales]

        def filtered(frames: Frames, spectra: Tensor) -> Tensor:
            bands = scales[k := grids.index(frames)]
            if jointly:
                column = functional.normalize(self.mixing.matrix[:, 0], dim=0)
                gains = column @ self.mixing.matrix
                mixture = torch.tensordot(gains.to(spectra), spectra, 1)
                sizes, _ = fitted(mixture, bands, [own[k] for own in self.exemplars if own], steps)
                variances = sizes**1.5 / gains[:, None, None].square()
            else:
                variances = smooth(power(spectra))
                for own, spectrum, variance in zip(self.exemplars, spectra, variances, strict=True):
                    if own:
                        sizes, covered = fitted(spectrum, bands, [own[k]], steps)
                        variance *= ((sizes[0].square() + tiny(sizes)) / (variance + tiny(sizes))) ** (TRUST * covered)
            return self.mixing.filter(spectra, variances)

        return across_resolutions(sources, grids, filtered)

    def stages(self, audio: Tensor, *, passes: int, steps: int) -> Iterator[Tensor]:
        """Ever better (n_sources, length) estimates from (n_channels, length) audio of about unit level."""
        sources = self.mixing.inverse @ audio
        if not len(self.mixing.hidden) or (self.mixing.rank == 1 and not any(self.exemplars)):
            yield sources
        elif self.mixing.rank == 1:
            yield (sources := self.by_dictionaries(sources, steps, jointly=True))
            yield self.by_own_power(sources)
        else:
            yield (sources := self.by_own_power(self._at_each_resolution(sources, self.mixing.sparse_guess)))
            for count in range(passes):
                if any(self.exemplars):
                    # An estimate this clean finds its exemplars in one step, and later at first sight.
                    sources = self.by_dictionaries(sources, int(count == 0), jointly=False)
                    yield (sources := (sources + self.by_own_power(sources)) / 2)
                else:
                    yield (sources := self.by_own_power(self.by_own_power(sources)))
