"""Worker processes that can die one at a time, and that start at once where they can be forked.

A new interpreter takes seconds to import torch. A fork takes none, but is unsafe once a process has threads or has
touched CUDA. So the command forks a template before it does either, and the template forks the workers.
"""

import _thread
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from sepkit.pipeline.machine import tune_process

GRACE_S = 2.0
"""For a stopped worker to remove what it had half written."""
STOP = b""
_templates: list[Connection] = []


class KilledWorker(Exception):
    """A call's process died."""


def _serve(connection: Connection) -> None:
    """Answer calls, until told to stop or until the parent is gone."""
    calls = SimpleQueue[bytes]()

    def listen() -> None:
        with suppress(EOFError, OSError):
            while (call := connection.recv_bytes()) != STOP:
                calls.put(call)
        _thread.interrupt_main(signal.SIGTERM)
        calls.put(STOP)
        time.sleep(GRACE_S)
        os._exit(1)

    try:
        # A terminal's Ctrl-C comes by way of the parent. A second interruption would cut the clearing up short.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        threading.Thread(target=listen, daemon=True).start()
        while (call := calls.get()) != STOP:
            try:
                function, arguments = pickle.loads(call)
                answer = pickle.dumps((function(*arguments), None))
            except Exception as error:
                error.add_note(traceback.format_exc())
                answer = pickle.dumps((None, error))
            connection.send_bytes(answer)
    finally:
        os._exit(0)  # unloading torch takes a while, and nothing is left to save


def _set_up(threads: int, folder: Path, environment: dict[str, str]) -> None:
    """Hydra may have changed both since the template was made."""
    os.chdir(folder)
    os.environ.update(environment)
    tune_process(threads)


def _fork_on_request(requests: Connection) -> None:
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        while True:
            with Connection(recv_handle(requests)) as connection:
                if not os.fork():
                    requests.close()
                    _serve(connection)
    finally:
        with suppress(ChildProcessError):
            while True:
                os.wait()
        os._exit(0)


@contextmanager
def template() -> Iterator[None]:
    """Within the block, workers are forks of this process as it is now, if that is safe."""
    if sys.platform != "linux" or threading.active_count() > 1:
        yield
        return
    ours, theirs = multiprocessing.Pipe()
    if not (child := os.fork()):
        ours.close()
        _fork_on_request(theirs)
    theirs.close()
    # OpenMP's and CUDA's threads show here. Those of NumPy's BLAS do not, since it ends them for a fork.
    if len(list(Path("/proc/self/task").glob("*"))) == 1:
        _templates.append(ours)
    try:
        yield
    finally:
        _templates.clear()
        ours.close()
        os.waitpid(child, 0)


def can_fork() -> bool:
    return bool(_templates)


class _Worker:
    def __init__(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        self._sending = threading.Lock()
        with theirs:
            with suppress(IndexError, OSError):  # there is no template, or it has been killed
                send_handle(_templates[0], theirs.fileno(), os.getpid())
                return
            multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs,)).start()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        # Plain pickles, since torch would send its tensors through shared memory, of which a container has little.
        call = pickle.dumps((function, arguments))
        try:
            with self._sending:
                self._connection.send_bytes(call)
            value, error = pickle.loads(self._connection.recv_bytes())
        except EOFError, OSError:
            raise KilledWorker from None
        if error is not None:
            raise error
        return value

    def stop(self) -> None:
        with self._sending, suppress(OSError):
            self._connection.send_bytes(STOP)


class _Pool(ThreadPoolExecutor):
    """Each thread minds a process of its own, so one that dies takes only its own call with it."""

    def __init__(self, workers: int, threads: int) -> None:
        super().__init__(workers)
        self._threads_each, self._workers = threads, dict[int, _Worker]()
        self._starting, self._stopped = threading.Lock(), False

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return super().submit(self._minded, function, *args, **kwargs)

    def _minded(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with self._starting:
            if self._stopped:
                raise KilledWorker
            if new := (minder := threading.get_ident()) not in self._workers:
                self._workers[minder] = _Worker()
            worker = self._workers[minder]
        try:
            if new:
                worker.call(_set_up, self._threads_each, Path.cwd(), dict(os.environ))
            return worker.call(function, *arguments)
        except KilledWorker:
            with self._starting:
                del self._workers[minder]
            raise

    def stop(self) -> None:
        with self._starting:
            self._stopped = True
            for worker in self._workers.values():
                worker.stop()
        self.shutdown(cancel_futures=True)


@contextmanager
def pool(workers: int, threads: int) -> Iterator[Executor]:
    """Calls that are still running at the end are interrupted."""
    executor = _Pool(workers, threads)
    try:
        yield executor
    finally:
        executor.stop()
