"""Model files: tensors and JSON in the safetensors format, so that loading one runs no code."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from sepkit.dictionaries import spectral
from sepkit.dictionaries.source_model import SourceModel
from sepkit.dsp.recording import Example
from sepkit.errors import InputError, require
from sepkit.io.files import about, whole_file
from sepkit.pulses.examples.reading import ExamplePulses

FORMAT_VERSION = 2
SUFFIX = ".safetensors"


def is_model(path: Path) -> bool:
    return path.suffix.lower() == SUFFIX


def _checksum(tensors: dict[str, Tensor], facts: dict[str, Any]) -> str:
    """Of the tensors' bytes; from version 2 on, also of their names, types and shapes, and of the other facts."""
    digest = hashlib.sha256()
    if facts["format_version"] > 1:
        layout = {name: [str(x.dtype), *x.shape] for name, x in tensors.items()}
        digest.update(json.dumps([facts | {"checksum": ""}, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def write(path: Path, kind: str, tensors: dict[str, Tensor], **facts: Any) -> None:
    """Write tensors and plain facts, whole or not at all."""
    tensors = {name: x.detach().cpu().contiguous().clone() for name, x in tensors.items()}
    header = json.loads(json.dumps({"format_version": FORMAT_VERSION, "kind": kind, **facts}))
    header["checksum"] = _checksum(tensors, header)
    with about(path), whole_file(path) as temporary:
        temporary.write_bytes(save(tensors, {"sepkit": json.dumps(header)}))


@contextmanager
def opened(path: Path, kind: str | None = None) -> Iterator[tuple[dict[str, Tensor], dict[str, Any]]]:
    """A file's tensors and facts. Anything that the block finds missing is reported as damage."""
    with about(path):
        require(path.is_file(), "is not a file")
        try:
            with safe_open(path, "pt") as file:
                require("sepkit" in (file.metadata() or {}), "is not a model file from sepkit")
                facts = json.loads(file.metadata()["sepkit"])
                newer = f"has format version {facts['format_version']}, which is newer than this sepkit: upgrade it"
                require(facts["format_version"] <= FORMAT_VERSION, newer)
                require(kind in (None, facts["kind"]), f"is a {facts['kind']} file, but a {kind} file is needed here")
                tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
            require(facts["checksum"] == _checksum(tensors, facts), "is damaged: it does not match its checksum")
            yield tensors, facts
        except (SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
            raise InputError(f"is damaged, or is not a model file ({error})") from None


def save_model(model: SourceModel, path: Path, **facts: Any) -> None:
    """Write a source's model, with any plain facts about how it was made."""
    tensors = {"atoms": model.atoms, "fourier_gains": model.fourier_gains}
    tensors |= {f"exemplars.{k}": x.half() for k, x in enumerate(model.exemplars)}
    write(Path(path), "source", tensors, sample_rate=model.rate, atom_rate=model.atom_rate, **facts)


def load_model(path: Path) -> SourceModel:
    with opened(Path(path), "source") as (tensors, facts):
        exemplars = tuple(tensors[f"exemplars.{k}"].float() for k in range(len(spectral.FRAME_S)))
        return SourceModel(
            tensors["atoms"], tensors["fourier_gains"], exemplars, facts["atom_rate"], facts["sample_rate"]
        )


def save_templates(readings: list[ExamplePulses], path: Path, **facts: Any) -> None:
    tensors: dict[str, Tensor] = {}
    for k, reading in enumerate(readings):
        pulses = reading.pulses
        own = {
            "waves": reading.templates.waves,
            "audio": reading.audio,
            "time": pulses.time,
            "kind": pulses.kind,
            "gain": pulses.gain,
        }
        tensors |= {f"{k}.{name}": x for name, x in own.items()}
    examples = [{"names": x.templates.names, "sample_rate": x.templates.rate} for x in readings]
    write(Path(path), "templates", tensors, examples=examples, **facts)


def load_templates(path: Path) -> list[Example]:
    """The examples. Their templates and pulses are read from them again, as from any other."""
    with opened(Path(path), "templates") as (tensors, facts):
        return [
            Example(x["names"][0], tensors[f"{k}.audio"], x["sample_rate"]) for k, x in enumerate(facts["examples"])
        ]
