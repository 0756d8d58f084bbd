"""Write separations and training runs to TensorBoard. Tags are the same for every method, so runs overlay."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn import functional
from torch.utils.tensorboard import SummaryWriter

from sepkit.dictionaries.library import Reduction
from sepkit.methods.protocol import Notes
from sepkit.reporting.overview import Overview

MOST_ATOMS, CELL = 64, (120, 48)
MOST_POINTS = 200


@dataclass(frozen=True)
class BoardData:
    """What TensorBoard shows of one file; `errors` is each stem's per-block error at each stage."""

    overview: Overview
    pictures: dict[str, Image.Image]
    errors: dict[str, list[Tensor]]

    @classmethod
    def of(cls, overview: Overview, notes: Notes, errors: dict[str, list[Tensor]]) -> "BoardData":
        shapes = notes.atoms | {
            f"templates {stage}": torch.cat([x for _, x in own]) for stage, own in notes.templates.items()
        }
        return cls(overview, {name: atom_sheet(atoms) for name, atoms in shapes.items() if len(atoms)}, errors)


def atom_sheet(atoms: Tensor) -> Image.Image:
    """Up to `MOST_ATOMS` of the (n_atoms, size) atoms, each drawn as a curve in its own cell."""
    atoms = atoms.detach()[:: -(-len(atoms) // MOST_ATOMS)].cpu()
    across = min(8, len(atoms))
    (width, height), atoms = (x * (8 // across) for x in CELL), functional.normalize(atoms, torch.inf, eps=1e-30)
    sheet = Image.new("RGB", (across * width, -(-len(atoms) // across) * height), "white")
    pen, places = ImageDraw.Draw(sheet), torch.linspace(3, width - 3, atoms.shape[1], device="cpu")
    for k, atom in enumerate(atoms):
        points = torch.stack([places + k % across * width, (k // across + 0.5 - 0.45 * atom) * height], 1)
        pen.line(points.flatten().tolist(), "#1f5fa8")
    return sheet


class Board:
    """One run's event file."""

    def __init__(self, folder: Path) -> None:
        self.writer = SummaryWriter(str(folder))

    def close(self) -> None:
        self.writer.close()

    def histogram(self, tag: str, values: Tensor, step: int = 0) -> None:
        if len(values := values[values.isfinite()]):
            self.writer.add_histogram(tag, values.cpu(), step)

    def picture(self, tag: str, image: Image.Image, step: int = 0) -> None:
        pixels = torch.frombuffer(bytearray(image.convert("RGB").tobytes()), dtype=torch.uint8)
        self.writer.add_image(tag, pixels.view(image.height, image.width, 3), step, dataformats="HWC")

    def separation(self, board_data: BoardData, scores: Mapping[str, Any] | None, suffix: str) -> None:
        """Steps count a method's stages and iterations. `suffix` tells a batch's files apart."""
        overview, writer = board_data.overview, self.writer
        for name, curve in overview.curves.items():
            for step in range(0, len(curve), 1 + len(curve) // MOST_POINTS):
                writer.add_scalar(f"convergence/{name}{suffix}", curve[step], step)
        self.histogram(f"block_misfit/model{suffix}", torch.cat(overview.misfits))
        for stem, stages in board_data.errors.items():
            for step, errors in enumerate(stages):
                self.histogram(f"block_error/{stem}{suffix}", errors, step)
        for step, stems in enumerate(scores["snr_db_by_stage"].values() if scores else []):
            for stem, value in stems.items():
                writer.add_scalar(f"snr_db/{stem}{suffix}", value, step)
        for name, picture in board_data.pictures.items():
            self.picture(f"atoms/{name}{suffix}", picture)
        for name, colours, audio in zip(overview.names, overview.spectrograms(), overview.playable(), strict=True):
            writer.add_image(f"spectrogram/{name}{suffix}", colours, 0, dataformats="HWC")
            writer.add_audio(f"audio/{name}{suffix}", functional.pad(audio, (0, 1)), 0, overview.rate)

    def settings(self, values: Mapping[str, Any], figures: dict[str, float]) -> None:
        """Fill the HParams tab."""
        plain = {key: x if isinstance(x, bool | int | float) else str(x) for key, x in values.items() if x is not None}
        self.writer.add_hparams(plain, figures, run_name=".")


def pruning_curve(reduction: Reduction, chosen: int) -> Image.Image:
    from matplotlib.figure import Figure  # slow to import, and only training plots

    figure = Figure(figsize=(6, 3.5), layout="tight")
    axes = figure.subplots()
    axes.plot(reduction.sizes, reduction.errors, ".-")
    axes.axvline(chosen, color="tab:red", label=f"kept: {chosen}")
    axes.set(xlabel="atoms", ylabel="held-out decomposition error", ylim=(0, None))
    axes.legend()
    figure.savefig(buffer := io.BytesIO(), format="png")
    return Image.open(buffer)
