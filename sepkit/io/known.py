"""Read what `known` names: an example recording, or a file of templates."""

from pathlib import Path

from sepkit.io import models
from sepkit.io.audio import open_audio
from sepkit.io.files import about
from sepkit.pulses.examples import LONGEST_EXAMPLE_S, Reading, read


def read_examples(path: Path, name: str) -> list[Reading]:
    if models.is_model(path):
        return models.load_templates(path)
    with about(path), open_audio(path) as file:
        recording = file.recording
        return [
            read(
                name,
                recording.read(0, min(recording.length, round(10 * LONGEST_EXAMPLE_S * recording.rate))),
                recording.rate,
            )
        ]
