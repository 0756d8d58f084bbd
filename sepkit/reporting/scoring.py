"""Score a streamed separation against a folder of true stems."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor
lazy from fast_bss_eval import bss_eval_sources

from sepkit.dsp.metrics import Tally, best_pairs
from sepkit.dsp.recording import Recording
from sepkit.errors import require
from sepkit.io.audio import holds_audio, open_audio
from sepkit.io.files import about
from sepkit.methods.protocol import Notes
from sepkit.pipeline.streaming import Piece

BSS_EVAL_S = 30.0
RESULT = "result"


def true_stems(reference: Path, below: Path) -> dict[str, Path]:
    """The audio files for one input: nested as its result is, or else directly in the folder."""
    folder = reference / below if (reference / below).is_dir() else reference
    require(folder.is_dir(), f"reference: {reference} is not a folder")
    found = {
        path.stem: path
        for path in sorted(folder.iterdir())
        if not path.name.startswith(".") and path.is_file() and holds_audio(path)
    }
    require(found, f"reference: neither {reference} nor {reference / below} holds audio files")
    return found


class Scorer:
    """Takes in the pieces of one separation. Stems pair with true stems by name, or else for the best SI-SDR.

    A mono stem from a room can be scored against a true stem with all channels, of which its own microphone's counts.
    """

    def __init__(
        self, paths: dict[str, Path], whole: Recording, start: int, stop: int, stack: ExitStack, notes: Notes
    ) -> None:
        self.paths, self.whole, self.range, self.stack = paths, whole, (start, stop), stack
        self.unordered, self.microphones = notes.unordered, notes.microphones if notes.sources else {}
        self.channels: list[int] = []
        """Those that are read from each true stem as rows of their own, if any are."""
        self.truths: dict[str, Recording] = {}
        self.tallies: dict[str, tuple[list[str], Tally]] = {}
        self.excerpts: list[Tensor] = []

    def _open(self, stems: dict[str, Tensor]) -> None:
        like, (start, stop) = next(iter(stems.values())), self.range
        by_name, opened = {name.casefold(): name for name in stems}, {}
        for name, path in self.paths.items():
            if name.casefold() != "residual" and (self.unordered or name.casefold() in by_name):
                with about(path):
                    truth = self.stack.enter_context(open_audio(path, like.device)).recording
                    if not (self.unordered and self._is_input(truth)):
                        opened[name] = truth
        n_channels = len(like)
        if self.microphones and all(truth.n_channels > 1 for truth in opened.values()):
            n_channels, self.channels = self.whole.n_channels, sorted(set(self.microphones.values()))
        suitable = {name: truth for name, truth in opened.items() if truth.n_channels == n_channels}
        for name, truth in ((self.unordered and suitable) or opened).items():
            have, need = (truth.rate, truth.n_channels, truth.length), (self.whole.rate, n_channels, self.whole.length)
            fits = have[:2] == need[:2] and truth.length in (self.whole.length, stop - start)
            with about(self.paths[name]):
                require(fits, f"as a true stem its rate, channels and length must be {need}, but they are {have}")
            self.truths[by_name.get(name.casefold(), name)] = (
                truth.part(start, stop) if truth.length == self.whole.length else truth
            )
        require(self.truths, f"reference holds no true stem for any of {', '.join(stems)}")

    def _is_input(self, truth: Recording) -> bool:
        """The mixture is often kept beside its sources."""
        if (truth.n_channels, truth.length) != (self.whole.n_channels, self.whole.length):
            return False
        pairs = zip(truth.excerpts(10), self.whole.excerpts(10), strict=True)
        return all((own - heard).norm() <= 1e-3 * heard.norm() for own, heard in pairs)

    def _row(self, truth: int, estimate: int) -> int:
        """Where in the tallies an estimate meets a true stem."""
        if not self.channels:
            return truth
        microphone = self.microphones[self.tallies[RESULT][0][estimate]]
        return truth * len(self.channels) + self.channels.index(microphone)

    def add(self, piece: Piece) -> None:
        if not self.truths:
            self._open(piece.parts.stems)
        stop = piece.start + piece.audio.shape[-1]
        truths = torch.stack([truth.read(piece.start, stop) for truth in self.truths.values()])
        truths = truths[:, self.channels].flatten(0, 1)[:, None] if self.channels else truths
        for stage, stems in (piece.parts.stages | {RESULT: piece.parts.stems}).items():
            names = [name for name in stems if name != "residual"]
            estimates = torch.stack([stems[name] for name in names])
            self.tallies.setdefault(stage, (names, Tally(self.whole.rate, self.range[1] - self.range[0])))[1].add(
                truths, estimates
            )
        if (wanted := round(BSS_EVAL_S * self.whole.rate) - piece.start) > 0:
            self.excerpts.append(torch.cat([truths, estimates])[:, 0, :wanted].cpu())

    def pairs(self) -> list[tuple[int, int]]:
        """(row, estimate) places in the tallies."""
        (names, tally), truths = self.tallies[RESULT], list(self.truths)
        if self.unordered:
            rows = torch.tensor(
                [[self._row(j, k) for k in range(len(names))] for j in range(len(truths))], device="cpu"
            )
            pairs = best_pairs(tally.si_sdr.gather(0, rows))
        else:
            pairs = [(j, names.index(name)) for j, name in enumerate(truths)]
        return [(self._row(j, k), k) for j, k in pairs]

    def scores(self, *, bss_eval: bool) -> dict[str, Any]:
        (names, tally), pairs = self.tallies[RESULT], self.pairs()
        stems = {
            names[k]: {
                "reference": list(self.truths)[j // max(1, len(self.channels))],
                "snr_db": float(tally.snr[j, k]),
                "si_sdr_db": float(tally.si_sdr[j, k]),
            }
            for j, k in pairs
        }
        if bss_eval:
            for own, more in zip(stems.values(), self._bss_eval(pairs), strict=False):
                own |= more
        stages = {stage: {names[k]: float(own.snr[j, k]) for j, k in pairs} for stage, (_, own) in self.tallies.items()}
        stages[RESULT] = stages.pop(RESULT)
        return {"mean_snr_db": sum(stages[RESULT].values()) / len(pairs), "stems": stems, "snr_db_by_stage": stages}

    def _bss_eval(self, pairs: list[tuple[int, int]]) -> list[dict[str, float]]:
        """SDR, SIR and SAR of the first seconds (Vincent et al. 2006). They are undefined for silent stems."""
        audio = torch.cat(self.excerpts, -1).double()
        width = max(1, len(self.channels))
        truths, estimates = audio[[j for j, _ in pairs]], audio[[width * len(self.truths) + k for _, k in pairs]]
        if len(pairs) < 2 or audio.shape[1] < 2048 or not (truths.any(1).all() and estimates.any(1).all()):
            return []
        # On several threads, MKL's batched LU fails at this size once `torch.set_num_threads` has been called.
        with threadpool_limits(1):
            figures = bss_eval_sources(truths, estimates, compute_permutation=False, clamp_db=150, load_diag=1e-10)
        return [dict(zip(("sdr_db", "sir_db", "sar_db"), row, strict=True)) for row in torch.stack(figures, 1).tolist()]

    def errors(self) -> dict[str, list[Tensor]]:
        """For each stem, its per-block errors at every stage."""
        names, stages = self.tallies[RESULT][0], sorted(self.tallies, key=lambda stage: stage == RESULT)
        return {names[k]: [self.tallies[stage][1].errors(j, k) for stage in stages] for j, k in self.pairs()}
