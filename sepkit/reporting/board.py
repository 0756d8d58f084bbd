"""Write separations and training runs to TensorBoard. Tags are the same for every method, so runs overlay."""

import io
import struct
import wave
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.plugins.histogram.metadata import create_summary_metadata
from torch import Tensor
from torch.nn import functional
lazy from matplotlib.figure import Figure
lazy from torch.utils.tensorboard.summary import histogram, text

from sepkit.methods.protocol import Notes
from sepkit.reporting.event_file import EventFile
from sepkit.reporting.overview import Overview

MOST_ATOMS, CELL = 64, (120, 48)
MOST_POINTS = 200
LOG_RANGE, N_BINS = (-9.0, 0.0), 90
"""An error per sample lies between float32's rounding and full scale. Three bins make one of TensorBoard's thirty."""
HISTOGRAM_BINS = 60
TRACE = 1e-9
HEADER = struct.Struct("<II")


def printable(text: str) -> str:
    """A file's name may hold bytes that are not UTF-8, which TensorBoard's strings must be."""
    return text.encode(errors="replace").decode()


def atom_sheet(atoms: Tensor) -> Image.Image:
    """Up to `MOST_ATOMS` of the (n_atoms, size) atoms, each drawn as a curve in its own cell."""
    atoms = atoms.detach()[:: -(-len(atoms) // MOST_ATOMS)].cpu()
    across = min(8, len(atoms))
    (width, height), atoms = (x * (8 // across) for x in CELL), functional.normalize(atoms, torch.inf, eps=1e-30)
    sheet = Image.new("P", (across * width, -(-len(atoms) // across) * height), (255, 255, 255))
    pen, places = ImageDraw.Draw(sheet), torch.linspace(3, width - 3, atoms.shape[1], device="cpu")
    for k, atom in enumerate(atoms):
        points = torch.stack([places + k % across * width, (k // across + 0.5 - 0.45 * atom) * height], 1)
        pen.line(points.flatten().tolist(), "#1f5fa8")
    return sheet


type Chart = tuple[int, Summary]
"""A step, and what is shown at it."""


def log_histogram(tag: str, errors: Tensor, about: str = "") -> Summary:
    """The errors' logarithms on the same bins in every run. Those beyond either end count in the last bin there.

    TensorBoard draws any bins on a linear axis, so it is given the logarithms themselves.
    """
    logs = errors[~errors.isnan()].cpu().double().log10().clamp(*LOG_RANGE)
    counts = logs.histc(N_BINS, *LOG_RANGE).tolist()
    # It also trims empty bins from both ends, which would give each histogram its own range again.
    counts[0], counts[-1] = max(counts[0], TRACE), max(counts[-1], TRACE)
    low, high = LOG_RANGE
    bins = HistogramProto(
        min=low,
        max=high,
        num=len(logs),
        sum=float(logs.sum()),
        sum_squares=float(logs.square().sum()),
        bucket_limit=[low + (high - low) * (k + 1) / N_BINS for k in range(N_BINS)],
        bucket=counts,
    )
    described = create_summary_metadata(None, f"log₁₀ of the error in each block. {about}".strip())
    return Summary(value=[Summary.Value(tag=tag, histo=bins, metadata=described)])


def _scalar(tag: str, value: float) -> Summary:
    return Summary(value=[Summary.Value(tag=printable(tag), simple_value=value)])


def _picture(tag: str, image: Image.Image) -> Summary:
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    shown = Summary.Image(height=image.height, width=image.width, colorspace=3, encoded_image_string=file.getvalue())
    return Summary(value=[Summary.Value(tag=printable(tag), image=shown)])


def _sound(tag: str, samples: Tensor, rate: int) -> Summary:
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, rate, len(samples), "NONE", ""))
        sound.writeframes((32_767 * samples).short().numpy().tobytes())
    layout = {"sample_rate": rate, "num_channels": 1, "length_frames": len(samples), "content_type": "audio/wav"}
    heard = Summary.Audio(encoded_audio_string=file.getvalue(), **layout)
    return Summary(value=[Summary.Value(tag=printable(tag), audio=heard)])


def score_charts(scores: Mapping[str, Any] | None) -> Iterator[Chart]:
    """The SNR after each stage, and which stage each step is."""
    for step, (stage, stems) in enumerate(scores["snr_db_by_stage"].items() if scores else []):
        yield from ((step, _scalar(f"snr_db/{stem}", value)) for stem, value in stems.items())
        yield step, text("stage", stage)


def separation_charts(
    overview: Overview, notes: Notes, scores: Mapping[str, Any] | None, errors: dict[str, list[Tensor]]
) -> Iterator[Chart]:
    """Steps count a method's stages and iterations. `errors` is each stem's per-block error at each stage."""
    for name, curve in overview.curves.items():
        for step in range(0, len(curve), 1 + len(curve) // MOST_POINTS):
            yield step, _scalar(f"convergence/{name}", curve[step])
    yield 0, log_histogram("block_misfit/model", torch.cat(overview.misfits))
    steps = "; ".join(f"{step}: {stage}" for step, stage in enumerate(scores["snr_db_by_stage"] if scores else []))
    for stem, stages in errors.items():
        yield from ((step, log_histogram(f"block_error/{stem}", x, f"Step {steps}.")) for step, x in enumerate(stages))
    yield from score_charts(scores)
    shapes = {f"templates {stage}": torch.cat([x for _, x in own]) for stage, own in notes.templates.items()}
    yield from ((0, _picture(f"atoms/{name}", atom_sheet(x))) for name, x in (notes.atoms | shapes).items() if len(x))
    for name, picture, audio in zip(overview.names, overview.spectrograms(), overview.playable(), strict=True):
        yield 0, _picture(f"spectrogram/{name}", picture)
        yield 0, _sound(f"audio/{name}", audio, overview.rate)


def packed(charts: Iterable[Chart]) -> bytes:
    """As a worker hands them on, and as a result keeps them for the runs that find it made."""
    return b"".join(HEADER.pack(step, chart.ByteSize()) + chart.SerializeToString() for step, chart in charts)


class Board:
    """One run's event file."""

    def __init__(self, folder: Path) -> None:
        self._file = EventFile(folder)

    def close(self) -> None:
        self._file.close()

    def add(self, chart: Summary, step: int = 0) -> None:
        self._file.add(Event(step=step, summary=chart))

    def scalar(self, tag: str, value: float, step: int = 0) -> None:
        self.add(_scalar(tag, value), step)

    def histogram(self, tag: str, values: Tensor, step: int = 0) -> None:
        if len(values := values[values.isfinite()]):
            self.add(histogram(tag, values.cpu(), HISTOGRAM_BINS), step)

    def picture(self, tag: str, image: Image.Image, step: int = 0) -> None:
        self.add(_picture(tag, image), step)

    def replay(self, charts: bytes, suffix: str = "") -> None:
        """Show `packed` charts. `suffix` tells a batch's files apart."""
        file = io.BytesIO(charts)
        while header := file.read(HEADER.size):
            step, size = HEADER.unpack(header)
            chart = Summary.FromString(file.read(size))
            for value in chart.value:
                value.tag += printable(suffix)
            self.add(chart, step)


def pruning_curve(sizes: list[int], errors: list[float], chosen: int) -> Image.Image:
    figure = Figure(figsize=(6, 3.5), layout="tight")
    axes = figure.subplots()
    axes.plot(sizes, errors, ".-")
    axes.axvline(chosen, color="tab:red", label=f"kept: {chosen}")
    axes.set(xlabel="atoms", ylabel="held-out decomposition error", ylim=(0, None))
    axes.legend()
    figure.savefig(buffer := io.BytesIO(), format="png")
    return Image.open(buffer)
