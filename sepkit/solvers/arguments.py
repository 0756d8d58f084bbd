"""Check a solver's scalar options, and keep its arithmetic out of the caller's mixed precision."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from sepkit.dsp.tensors import real_tensor
from sepkit.errors import require


def _number(value: Any, name: str) -> float:
    if type(value) in (int, float):
        return value
    values = real_tensor(value, name)
    require(values.numel() == 1, f"{name} has shape {tuple(values.shape)}, but must be one number")
    return values.item()


def amount(value: Any, name: str) -> float:
    """A finite number that is not negative, from Python, NumPy or torch."""
    number = _number(value, name)
    require(0 <= number < math.inf, f"{name} is {number}, but must be finite and not negative")
    return float(number)


def count(value: Any, name: str) -> int:
    """A whole number from 1 up, as a Python integer: NumPy's narrow ones wrap around in arithmetic."""
    number = min(_number(value, name), 2**62)
    require(number >= 1 and number % 1 == 0, f"{name} is {number}, but must be a whole number and at least 1")
    return int(number)


def without_autocast[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run with autocast off, since products in half precision are coarser than any useful tolerance."""

    @wraps(function)
    def wrapper(*given: Arguments.args, **options: Arguments.kwargs) -> Result:
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                with torch.autocast(device, enabled=False):
                    return wrapper(*given, **options)
        return function(*given, **options)

    return wrapper
