"""Times as people read them, and where to mark them on an axis. `templates/common.js` does the same in the page."""

import math
from typing import NamedTuple

STEPS_S = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800)
MOST_STEPS = 6
"""Along an axis. A narrow window names every other mark."""


class Tick(NamedTuple):
    percent: float
    label: str


def clock(seconds: float, decimals: int = 0) -> str:
    """As h:mm:ss."""
    whole, fraction = divmod(round(seconds * 10**decimals), 10**decimals)
    return f"{whole // 3600}:{whole // 60 % 60:02}:{whole % 60:02}" + f".{fraction:0{decimals}}" * (decimals > 0)


def ticks(start_s: float, seconds: float) -> list[Tick]:
    least = seconds / MOST_STEPS
    step = next((x for x in STEPS_S if x >= least), 3600 * math.ceil(least / 3600))
    decimals = max(0, -math.floor(math.log10(step)))
    numbers = range(math.ceil(start_s / step - 1e-9), math.floor((start_s + seconds) / step + 1e-9) + 1)
    return [Tick(round(100 * (k * step - start_s) / seconds, 3), clock(k * step, decimals)) for k in numbers]
