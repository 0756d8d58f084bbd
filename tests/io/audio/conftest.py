from itertools import pairwise

import numpy as np
import pytest

from sepkit.io.audio.files import open_audio


@pytest.fixture
def read(tmp_path):
    def read(content, name="a.wav", **options):
        (tmp_path / name).write_bytes(content)
        with open_audio(tmp_path / name, **options) as file:
            whole = file.recording.read(0, file.recording.length).numpy()
            edges = np.linspace(0, file.recording.length, 24).astype(int)
            pieces = [file.recording.read(a, b) for a, b in pairwise(edges)]
            np.testing.assert_array_equal(np.concatenate(pieces, 1), whole)
            return whole[0] if len(whole) == 1 else whole, file

    return read
