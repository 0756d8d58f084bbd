"""What every separation method is: fitted on a bounded sample, then applied to one block at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from sepkit.dictionaries.source_model import SourceModel
from sepkit.dsp.events import Events
from sepkit.dsp.pulse_table import PulseTable
from sepkit.dsp.recording import Example, Recording
from sepkit.solvers import Coder, lasso, rough_lasso

REPEATING_SOUND, MANY_SOURCES = "a repeating sound", "many sources"
"""A method's class may name one of these as its `job`. What is given for the other is then refused."""


@dataclass(frozen=True)
class Given:
    """What the user knows and wants. A method gets it on the recording's device.

    Attributes:
        spans: Start and end, in seconds, of examples in the input. A method finds them cut out, among `examples`.
        events: Pulses to remove in place of those that would be detected. A method gets those in the part that it
            separates, timed from that part's start; and only if its class sets `takes_events`.
        images: Give each source of a mixture as all channels hear it, and not as one channel.
        staged: The stems will be scored, so their earlier stages are worth what they cost.
    """

    examples: tuple[Example, ...] = ()
    models: dict[str, SourceModel] = field(default_factory=dict)
    mixing: Tensor | None = None
    n_sources: int | str | None = None
    denoise: bool = False
    solver: Coder = lasso
    seed: int = 0
    learning_solver: Coder = rough_lasso
    spans: dict[str, tuple[float, float]] = field(default_factory=dict)
    events: PulseTable | None = None
    images: bool = False
    staged: bool = False

    @property
    def many_sources(self) -> bool:
        return bool(self.models) or self.mixing is not None or self.n_sources is not None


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
        templates: By stage, the name and (n_channels, length) waveform of each kind of event.
        unordered: Whether the stems' names say nothing about which source is which.
        sources: The stems that are one-channel sources of a mixture, and not parts of each channel.
        images: The stems that are sources of a mixture as each channel hears them.
        microphones: In a room, the channel that each source is nearest to, counted from 0.
    """

    details: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    atoms: dict[str, Tensor] = field(default_factory=dict)
    templates: dict[str, list[tuple[str, Tensor]]] = field(default_factory=dict)
    unordered: bool = False
    sources: tuple[str, ...] = ()
    images: tuple[str, ...] = ()
    microphones: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Blocks:
    """In samples: a block's length, and the context on each side. Both are multiples of any frame grid.

    With `abreast`, `apply` may run on two threads at once. That suits blocks that take a moment, in short operations.
    With `placed`, it is also told the sample of the recording at which its audio starts.
    """

    length: int
    margin: int
    abreast: bool = False
    placed: bool = False

    @classmethod
    def lasting(cls, seconds: float, margin_s: float, rate: int, grain: int = 1, **flags: bool) -> Blocks:
        length, margin = (max(1, round(x * rate / grain)) * grain for x in (seconds, margin_s))
        return cls(max(length, 2 * margin), margin, **flags)


class Fitted(Protocol):
    @property
    def blocks(self) -> Blocks: ...

    @property
    def notes(self) -> Notes: ...

    @property
    def apply(self) -> Callable[..., Parts]:
        """`apply(audio)` separates (n_channels, length) audio; `apply(audio, start)` if the blocks are `placed`."""


class Separator(Protocol):
    def fit(self, recording: Recording, given: Given) -> Fitted: ...
