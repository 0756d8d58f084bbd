"""From one source's utterances to its model: a basis per utterance, pooled, then reduced (the paper's §3)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from numbers import Integral

import torch
from torch import Tensor

from sepkit.dictionaries import fixed, pruning, spectral
from sepkit.dictionaries.learner import Progress, first_atoms, minibatches
from sepkit.dictionaries.lewicki import LewickiState, learn_lewicki
from sepkit.dictionaries.online import OnlineState, learn_online
from sepkit.dictionaries.source_model import SourceModel, training_frames
from sepkit.dsp.framing import Frames, blur
from sepkit.dsp.recording import Recording
from sepkit.dsp.resampling import resample
from sepkit.dsp.tensors import generator, indices, shuffled, unit
from sepkit.errors import require, require_settings
from sepkit.solvers import Coder, omp, rough_lasso

UTTERANCE_S, MOST_AUDIO_S = 4.0, 300.0
MOST_ATOMS = 8192
MOST_MOMENTS = 3
"""Pruning starts from at most this many times the exemplars that it keeps."""


@dataclass(frozen=True)
class Training:
    """How a source's dictionaries are learned.

    Attributes:
        learner: `online` or `lewicki`.
        n_atoms: Waveform atoms after pruning, or `auto` for the knee of the error curve.
        atom_rate: Sample rate of the waveform atoms, if the audio's is no lower.
        frame_s: Their length.
        n_bases: Utterances, or groups of them, that each get a basis before pooling.
        redundancy: Atoms in each basis, per sample of a frame.
        steps: Minibatches that the learner sees.
        batch_size: Frames per basis in each.
        penalty: The online learner's ℓ1 penalty, for frames of norm about 1.
        n_exemplars: Spectral exemplars kept at each resolution.
    """

    learner: str = "online"
    n_atoms: int | str = "auto"
    atom_rate: int = 8000
    frame_s: float = 0.032
    n_bases: int = 8
    redundancy: float = 1.25
    steps: int = 24
    batch_size: int = 256
    penalty: float = 0.25
    n_exemplars: int = 4000

    def __post_init__(self) -> None:
        require(self.learner in ("online", "lewicki"), f"learner is {self.learner}, but must be online or lewicki")
        sized = isinstance(self.n_atoms, Integral) or self.n_atoms == "auto"
        require(sized, f"n_atoms is {self.n_atoms}, but must be auto or a positive whole number")
        require_settings(self, n_atoms=MOST_ATOMS)
        size = self.frame_s * self.atom_rate
        require(8 <= size <= 2048, "frame_s at atom_rate must come to between 8 and 2048 samples")
        require(self.redundancy * size <= MOST_ATOMS, f"redundancy gives a basis over the limit of {MOST_ATOMS} atoms")


def utterances_of(recordings: Sequence[Recording]) -> tuple[list[Tensor], int]:
    """Up to `MOST_AUDIO_S` of mono pieces, spread over all the recordings, at their highest rate; and that rate."""
    require(recordings, "there is no training audio")
    rate, total = min(48_000, max(x.rate for x in recordings)), sum(x.seconds for x in recordings)
    turns = zip_longest(*(x.excerpts(min(UTTERANCE_S, max(total, 1e-3) / 4)) for x in recordings))
    pieces, seconds = [], 0.0
    for own, piece in (
        (own, piece) for turn in turns for own, piece in zip(recordings, turn, strict=True) if piece is not None
    ):
        if piece.any():
            mono = piece[piece.norm(dim=1).argmax()]
            pieces.append(resample(mono - mono.mean(), own.rate, rate))
            if (seconds := seconds + len(mono) / own.rate) >= MOST_AUDIO_S:
                break
    return pieces, rate


@dataclass(frozen=True)
class Reduction:
    """The pooled library, the order in which its atoms go, and the held-out error against its size."""

    atoms: Tensor
    order: Tensor
    sizes: list[int]
    errors: list[float]

    def at(self, size: int) -> Tensor:
        return pruning.reduced(self.atoms, self.order, size)


def unexplained(frames: Tensor, atoms: Tensor) -> tuple[Tensor, Tensor]:
    """The share of each frame's energy that a few atoms (one per 16 samples) leave, and the codes."""
    codes = omp(frames, atoms, n_nonzero=max(1, min(len(atoms), frames.shape[-1] // 16))).codes
    return (frames - codes @ atoms).square().sum(-1) / frames.square().sum(-1), codes


@dataclass(frozen=True)
class Library:
    """A source's audio, framed for learning.

    Attributes:
        utterances: All of it, at `rate`.
        frames: (n_bases, n_frames, frame_size) to learn from.
        held_out: (n_frames, frame_size) from other utterances.
    """

    settings: Training
    utterances: list[Tensor]
    rate: int
    frames: Tensor
    held_out: Tensor
    seed: int

    @classmethod
    def of(cls, utterances: list[Tensor], rate: int, settings: Training, seed: int = 0) -> Library:
        atom_rate, stream = min(rate, settings.atom_rate), generator(seed)
        size = Frames.lasting(settings.frame_s, atom_rate).size
        overlap = 16 if size % 16 == 0 else 8
        framed = [
            training_frames(resample(x, rate, atom_rate), size, overlap)
            for x in utterances
            if x.any() and len(x) * atom_rate > size * rate
        ]
        require(len(framed) >= 2, "the training audio is silent or too short; give at least a second of sound")
        spare = set(shuffled(len(framed), stream, framed[0])[: max(1, len(framed) // 8)].tolist())
        held_out = torch.cat([framed[k] for k in sorted(spare)])
        framed = [x for k, x in enumerate(framed) if k not in spare]
        groups = [torch.cat(framed[k :: settings.n_bases]) for k in range(min(settings.n_bases, len(framed)))]
        count = min(8192, max(map(len, groups)))
        frames = torch.stack([x[shuffled(len(x), stream, x)[indices(count, x) % len(x)]] for x in groups])
        return cls(settings, utterances, rate, frames, held_out[shuffled(len(held_out), stream, held_out)[:1000]], seed)

    def first_state(self) -> OnlineState | LewickiState:
        size, settings = self.frames.shape[-1], self.settings
        wanted = 1 if settings.n_atoms == "auto" else int(settings.n_atoms)
        count = max(round(settings.redundancy * size), -(-wanted // len(self.frames)))
        if settings.learner == "online":
            return OnlineState.of(first_atoms(self.frames, count, self.seed))
        # The rule needs a basis that spans every frame.
        spanning = fixed.dct(size, self.frames).expand(len(self.frames), -1, -1)
        return LewickiState(torch.cat([spanning, first_atoms(self.frames, max(count - size, size // 4), self.seed)], 1))

    def learn(self, state: OnlineState | LewickiState, solver: Coder = rough_lasso) -> Iterator[Progress]:
        """Take the steps that `state` has not yet taken."""
        batches = minibatches(self.frames, self.settings.batch_size, range(state.step, self.settings.steps), self.seed)
        if isinstance(state, OnlineState):
            return learn_online(batches, state, penalty=self.settings.penalty, solver=solver)
        return learn_lewicki((x * x.shape[-1] ** 0.5 for x in batches), state)

    def reduce(self, bases: Tensor) -> Reduction:
        atoms = unit(bases.flatten(0, -2))
        order = pruning.removal_order(atoms)
        sizes = sorted({max(1, round(len(atoms) * k / 24)) for k in range(1, 25)})
        errors = [float(unexplained(self.held_out, pruning.reduced(atoms, order, size))[0].mean()) for size in sizes]
        return Reduction(atoms, order, sizes, errors)

    def model(self, reduction: Reduction) -> SourceModel:
        size = self.settings.n_atoms
        atoms = reduction.at(pruning.knee(reduction.sizes, reduction.errors) if size == "auto" else int(size))
        frames = self.frames.flatten(0, 1)
        usage = blur((frames @ fixed.fourier(frames.shape[1], frames).T).abs().mean(0).view(2, -1).mean(0), 4)
        # Atoms are cheap at the frequencies where the source is usually heard.
        gains = 1.3 * (usage / usage.max()).clamp(min=0.003) ** 0.15
        exemplars = tuple(self.exemplars(seconds) for seconds in spectral.FRAME_S)
        return SourceModel(atoms, gains, exemplars, min(self.rate, self.settings.atom_rate), self.rate)

    def exemplars(self, seconds: float) -> Tensor:
        bands, keep = spectral.Bands(seconds, self.rate, self.frames.device), self.settings.n_exemplars
        found = spectral.moments(torch.cat([x / x.abs().max() for x in self.utterances if x.any()]), bands)
        found = found[shuffled(len(found), generator(self.seed), found)[: MOST_MOMENTS * keep]]
        found = pruning.reduced(found, pruning.removal_order(found.flatten(1).sqrt(), keep), keep)
        return found / found.amax((1, 2), keepdim=True)
