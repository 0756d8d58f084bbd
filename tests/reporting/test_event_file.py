import numpy as np
import pytest
from tensorboard.compat.tensorflow_stub import pywrap_tensorflow

from sepkit.reporting.event_file import crc32c


@pytest.mark.parametrize("size", [4, 8, 254, 256, 257, 259, 5000])
def test_the_checksum_is_tensorboards(size):
    data = np.random.default_rng(size).bytes(size)
    assert crc32c(data) == pywrap_tensorflow.crc32c(data)
