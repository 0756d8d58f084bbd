"""Score a streamed separation against a folder of true stems."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from sepkit.dsp.metrics import Tally, best_pairs
from sepkit.dsp.recording import Recording
from sepkit.errors import require
from sepkit.io.audio import holds_audio, open_audio
from sepkit.io.files import about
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
    """Takes in the pieces of one separation. Stems pair with true stems by name, or else for the best SI-SDR."""

    def __init__(
        self, paths: dict[str, Path], whole: Recording, start: int, stop: int, stack: ExitStack, *, unordered: bool
    ) -> None:
        self.paths, self.whole, self.range, self.stack, self.unordered = paths, whole, (start, stop), stack, unordered
        self.truths: dict[str, Recording] = {}
        self.tallies: dict[str, tuple[list[str], Tally]] = {}
        self.excerpts: list[Tensor] = []

    def _open(self, stems: dict[str, Tensor]) -> None:
        like, (start, stop) = next(iter(stems.values())), self.range
        by_name = {name.casefold(): name for name in stems}
        for name, path in self.paths.items():
            if name.casefold() != "residual" and (self.unordered or name.casefold() in by_name):
                with about(path):
                    truth = self.stack.enter_context(open_audio(path, like.device)).recording
                    if self.unordered and truth.n_channels != len(like):
                        continue  # such as the mixture, kept beside its sources
                    have, need = (
                        (truth.rate, truth.n_channels, truth.length),
                        (self.whole.rate, len(like), self.whole.length),
                    )
                    fits = have[:2] == need[:2] and truth.length in (self.whole.length, stop - start)
                    require(fits, f"as a true stem its rate, channels and length must be {need}, but they are {have}")
                self.truths[by_name.get(name.casefold(), name)] = (
                    truth.part(start, stop) if truth.length == self.whole.length else truth
                )
        require(self.truths, f"reference holds no true stem for any of {', '.join(stems)}")

    def add(self, piece: Piece) -> None:
        if not self.truths:
            self._open(piece.parts.stems)
        stop = piece.start + piece.audio.shape[-1]
        truths = torch.stack([truth.read(piece.start, stop) for truth in self.truths.values()])
        for stage, stems in (piece.parts.stages | {RESULT: piece.parts.stems}).items():
            names = [name for name in stems if name != "residual"]
            estimates = torch.stack([stems[name] for name in names])
            self.tallies.setdefault(stage, (names, Tally(self.whole.rate, self.range[1] - self.range[0])))[1].add(
                truths, estimates
            )
        if (wanted := round(BSS_EVAL_S * self.whole.rate) - piece.start) > 0:
            self.excerpts.append(torch.cat([truths, estimates])[:, 0, :wanted].cpu())

    def pairs(self) -> list[tuple[int, int]]:
        (names, tally), truths = self.tallies[RESULT], list(self.truths)
        if self.unordered:
            return best_pairs(tally.si_sdr)
        return [(k, names.index(name)) for k, name in enumerate(truths)]

    def scores(self, *, bss_eval: bool) -> dict[str, Any]:
        (names, tally), pairs = self.tallies[RESULT], self.pairs()
        stems = {
            names[k]: {
                "reference": list(self.truths)[j],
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
        from fast_bss_eval import bss_eval_sources  # slow to import, and seldom needed

        audio = torch.cat(self.excerpts, -1).double()
        truths, estimates = audio[[j for j, _ in pairs]], audio[[len(self.truths) + k for _, k in pairs]]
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
