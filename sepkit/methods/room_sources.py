"""Who is in a room: each talker's name and nearest microphone, and the model that keeps each in one stem."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sepkit.dsp.recording import Recording
from sepkit.dsp.tensors import ramp, tiny
from sepkit.dsp.wiener import Noise
from sepkit.methods.naming import matched, source_names, wanted_sources
from sepkit.methods.protocol import Blocks, Given, Notes, Parts
from sepkit.mixtures.choice import Choice
from sepkit.mixtures.room.channels import independent_channels, on_all_channels
from sepkit.mixtures.room.survey import everyones_sample
from sepkit.mixtures.room.unmixer import Block, RoomUnmixer
from sepkit.mixtures.sample import Sample, at_unit_level

MARGIN_S = 1.0
"""An echo, and the longest frame."""


@dataclass(frozen=True)
class RoomSources:
    """A fitted room.

    Attributes:
        channels: Those that the model works on.
        nearest: For each talker that was found, the place in `channels` of the microphone that hears it best.
        talkers: For each stem its talker, or None if there was none to tell apart for it.
        whole: The talkers' images, if the sample was all of the recording, which is then separated already.
    """

    unmixer: RoomUnmixer
    channels: list[int]
    nearest: list[int]
    talkers: dict[str, int | None]
    noise: Noise | None
    images: bool
    whole: Tensor | None
    blocks: Blocks
    notes: Notes

    @classmethod
    def of(
        cls, recording: Recording, sample: Sample, given: Given, choice: Choice, *, passes: int, block_s: float
    ) -> RoomSources:
        rate, models = recording.rate, list(given.models.values())
        wanted = wanted_sources(given) or (len(models) if given.n_sources is None and len(models) > 1 else None)
        channels = independent_channels(at_unit_level(sample.audio)[0])
        noise = Noise.of(sample.audio, rate) if given.denoise else None
        heard = everyones_sample(recording, channels)
        audio, level = at_unit_level((noise.removed_from(heard, rate) if noise else heard)[channels])
        unmixer = RoomUnmixer(rate, passes, given.seed)
        block = Block.of(audio, rate, unmixer.memory)
        amounts, distinctness = block.onsets.counted(wanted, len(models), given.seed, unmixer.memory)
        found, count = len(amounts), wanted or max(len(amounts), len(models))
        dry = unmixer.clustered(block, amounts) if found > 1 else block.echo.dry[None]
        nearest = dry.square().sum(-1).argmax(1).tolist()
        order = _in_order(nearest, amounts)
        named = matched(dry[range(found), nearest], unmixer.low_rate, models) if models else []
        # Where two dictionaries claim one talker, neither claim can be trusted.
        owners = [k if named.count(k) == 1 else None for k in named]
        places = [*owners, *(k for k in order if k not in named), *[None] * count][:count]
        talkers = dict(zip(source_names(given, count), places, strict=True))
        exemplars = {k: model.exemplars for k, model in zip(owners, models, strict=True)}
        unmixer = replace(unmixer, exemplars=[exemplars.get(k) for k in range(found)])
        images = level * (unmixer.finished(block, amounts, dry) if found > 1 else audio[None])
        loudest = int(audio.square().sum(-1).argmax())
        microphones = {name: channels[loudest if k is None else nearest[k]] for name, k in talkers.items()}
        details = choice.details | {
            "sources": list(talkers),
            "microphones": {name: k + 1 for name, k in microphones.items()},
            "distinctness": distinctness,
        }
        notes = Notes(
            details,
            _warnings(talkers, found),
            {name: model.atoms for name, model in given.models.items()},
            unordered=len(models) < count,
            sources=() if given.images else tuple(talkers),
            images=tuple(talkers) if given.images else (),
            microphones=microphones,
        )
        whole = images if heard.shape[-1] == recording.length else None
        blocks = Blocks.lasting(block_s, MARGIN_S, rate, placed=True)
        unmixer = replace(unmixer, memory=replace(unmixer.memory, learning=False))
        return cls(unmixer, channels, nearest, talkers, noise, given.images, whole, blocks, notes)

    def apply(self, audio: Tensor, start: int) -> Parts:
        rate = self.unmixer.rate
        clean, level = at_unit_level(self.noise.removed_from(audio, rate) if self.noise else audio)
        if self.whole is None:
            found = self.unmixer.separated(clean[self.channels], len(self.nearest))
        else:
            found = self.whole[..., start : start + audio.shape[-1]] / level
        if self.images or self.noise:
            found, columns = on_all_channels(clean, found, self.channels, self.nearest, rate), list(range(len(audio)))
        else:
            columns = self.channels
        images = self._stems(found * level)
        stems = {
            name: image if self.images else image[columns.index(self.notes.microphones[name]), None]
            for name, image in images.items()
        }
        left = audio - level * found.sum(0) if self.noise else torch.zeros_like(audio)
        return Parts(stems | ({"residual": left} if self.noise else {}), left)

    def _stems(self, found: Tensor) -> dict[str, Tensor]:
        """A stem without a talker gets an equal share of everything, which is no worse than the input."""
        places = list(self.talkers.values())
        if None not in places:
            return {name: found[k] for name, k in self.talkers.items()}
        share, kept = found.sum(0) / len(places), 1 - places.count(None) / len(places)
        unclaimed = sum((x for k, x in enumerate(found) if k not in places), torch.zeros_like(share))
        share = share + unclaimed * (kept / places.count(None))
        return {name: share if k is None else kept * found[k] for name, k in self.talkers.items()}


def _in_order(nearest: list[int], amounts: Tensor) -> list[int]:
    """By microphone, so that lavaliers keep their channels' order; then by who does most of their talking first."""
    middles = (amounts @ ramp(amounts.shape[1], amounts) / (amounts.sum(1) + tiny(amounts))).tolist()
    return sorted(range(len(nearest)), key=lambda k: (nearest[k], middles[k]))


def _warnings(talkers: dict[str, int | None], found: int) -> list[str]:
    if not (shared := [name for name, k in talkers.items() if k is None]):
        return []
    cause = "the sources cannot" if found == 1 else f"only {found} of the {len(talkers)} sources can"
    return [
        f"{cause} be told apart by where they are, so a share of the unseparated input is in {', '.join(shared)}: "
        "fewer sources, sources in one place, or microphones far from them are the usual causes"
    ]
