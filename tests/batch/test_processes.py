import os
import subprocess
import sys

import pytest

FORKED = """
import os, signal, torch
import sepkit.cli.separate
from sepkit.batch import processes

def total():
    return float(torch.ones(10**6).sum()), mark

def die():
    os.kill(os.getpid(), signal.SIGKILL)

mark = "before"
with processes.template():
    torch.set_num_threads(2)
    mark, first = "after", total()  # which starts OpenMP's threads
    with processes.pool(1, 2) as pool:
        assert isinstance(pool.submit(die).exception(), processes.KilledWorker)
        assert isinstance(pool.submit(int, "x").exception(), ValueError)
        assert pool.submit(total).result() == (1e6, "before")
with processes.template():
    assert not processes.can_fork()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
def test_workers_are_forks_from_before_any_thread_and_one_that_dies_is_replaced():
    threaded = os.environ | {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2"}
    subprocess.run([sys.executable, "-c", FORKED], env=threaded, check=True, timeout=60)
