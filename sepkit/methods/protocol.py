"""What every separation method is: fitted on a bounded sample, then applied to one block at a time."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from sepkit.dictionaries.source_model import SourceModel
from sepkit.pulses.events import Events
from sepkit.pulses.examples import Reading
from sepkit.pulses.templates import Templates
from sepkit.recording import Recording
from sepkit.solvers import Coder, lasso


@dataclass(frozen=True)
class Given:
    """What the user knows and wants, at the recording's rate and on its device."""

    examples: tuple[Reading, ...] = ()
    models: dict[str, SourceModel] = field(default_factory=dict)
    mixing: Tensor | None = None
    n_sources: int | str | None = None
    denoise: bool = False
    solver: Coder = lasso
    seed: int = 0


@dataclass(frozen=True)
class Parts:
    """One block, separated.

    Attributes:
        stems: Each (n_channels or 1, length).
        misfit: (n_channels, length) what the model itself leaves unexplained, before the stems are made to sum.
        events: With times from the block's start.
        stages: Earlier estimates of some stems, by stage, in order.
        curves: Objectives against iteration.
        unconverged: How many frames the solver left short of its tolerance.
    """

    stems: dict[str, Tensor]
    misfit: Tensor
    events: Events | None = None
    stages: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    curves: dict[str, list[float]] = field(default_factory=dict)
    unconverged: int = 0


@dataclass(frozen=True)
class Notes:
    """What fitting found.

    Attributes:
        details: Plain values for the summary.
        atoms: (n_atoms, size) dictionaries worth looking at.
        templates: As `given` and as `adapted`.
        unordered: Whether the stems' names say nothing about which source is which.
    """

    details: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    atoms: dict[str, Tensor] = field(default_factory=dict)
    templates: dict[str, Templates] = field(default_factory=dict)
    unordered: bool = False


@dataclass(frozen=True)
class Blocks:
    """In samples: a block's length, and the context on each side. Both are multiples of any frame grid.

    With `abreast`, `apply` may run on two threads at once. That suits blocks that take a moment, in short operations.
    """

    length: int
    margin: int
    abreast: bool = False

    @classmethod
    def lasting(cls, seconds: float, margin_s: float, rate: int, grain: int = 1, *, abreast: bool = False) -> "Blocks":
        length, margin = (max(1, round(x * rate / grain)) * grain for x in (seconds, margin_s))
        return cls(max(length, 2 * margin), margin, abreast)


class Fitted(Protocol):
    @property
    def blocks(self) -> Blocks: ...

    @property
    def notes(self) -> Notes: ...

    def apply(self, audio: Tensor) -> Parts:
        """Separate (n_channels, length) audio."""


class Separator(Protocol):
    def fit(self, recording: Recording, given: Given) -> Fitted: ...
