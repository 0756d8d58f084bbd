"""Read what `known` names: an example recording, or a file of templates."""

from pathlib import Path

from sepkit.dsp.recording import Example
from sepkit.io import models
from sepkit.io.audio import open_audio
from sepkit.io.files import about


def read_examples(path: Path, name: str) -> list[Example]:
    if models.is_model(path):
        return models.load_templates(path)
    with about(path), open_audio(path) as file:
        return [Example.of(name, file.recording)]
