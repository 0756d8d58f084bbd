"""The one error that sepkit raises for a caller's mistake, and the checks that raise it."""

import math
from collections.abc import Collection
from numbers import Integral, Real


class InputError(ValueError):
    """A file, setting or array cannot be used. The message names it and says why."""


def require(condition: object, message: str) -> None:
    """Raise `InputError(message)` unless the condition holds."""
    if not condition:
        raise InputError(message)


def require_settings(settings: object, prefix: str = "", *, may_be_zero: Collection[str] = (), **most: float) -> None:
    """Every number among a dataclass's fields must be finite, positive, and within any limit given by its name."""
    for name, value in vars(settings).items():
        if isinstance(value, Real) and not isinstance(value, bool):
            zero, number = name in may_be_zero, float(value)
            wanted = "not negative" if zero else "positive"
            fits = 0 < number < math.inf or (zero and number == 0)
            require(fits, f"{prefix}{name} is {value}, but must be finite and {wanted}")
            require(number <= most.get(name, math.inf), f"{prefix}{name} is {value}, and the limit is {most.get(name)}")


def require_seed(seed: int, name: str = "seed") -> int:
    require(isinstance(seed, Integral) and abs(seed) < 10**12, f"{name} is {seed}, but must have up to twelve digits")
    return int(seed)
