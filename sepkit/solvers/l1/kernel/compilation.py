"""Compile with Numba, and keep the machine code where a folder can be written."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from llvmlite import binding

# Without Numba's runtime nothing can be allocated, and no array's references are counted.
OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "reassoc"}, "_nrt": False}
INTERNAL: dict[str, Any] = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
inlined: Callable = numba.njit(**INTERNAL, **OPTIONS)


def compiled(function: Callable, *example: Any) -> Callable:
    """The function in machine code that releases the interpreter lock, for arguments of these types.

    Numba's cache looks only at the function's own file, and two processes that add different entries to one
    index can overwrite each other's. So each set of sources, types and processor is cached under its own name.
    """
    signature = tuple(map(numba.typeof, example))
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    setting = f"{signature}{numba.__version__}{binding.get_host_cpu_name()}{binding.get_host_cpu_features().flatten()}"
    named = FunctionType(function.__code__, function.__globals__)
    named.__qualname__ = f"{function.__name__}_{zlib.crc32(sources + setting.encode()):08x}"
    with suppress(Exception):  # no folder can be written, the disk is full, or the cache is damaged
        return numba.njit(signature, cache=True, **OPTIONS)(named)
    return numba.njit(signature, **OPTIONS)(named)
