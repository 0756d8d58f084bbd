"""The commands' keys and their defaults. Those of methods and learners come from their own dataclasses."""

from dataclasses import dataclass, field, fields, make_dataclass
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING

from sepkit.dictionaries.finetuning import Finetuning
from sepkit.dictionaries.library import Training
from sepkit.errors import require
from sepkit.methods import METHODS, Separator
from sepkit.pipeline.request import choose_method

PATH_KEYS = ("input", "output", "known", "events", "dictionaries", "mixing", "reference", "export", "scene.speaker")
WORD_OR_NUMBER_KEYS = ("n_atoms", "n_sources", "export")


def _settings(kind: Any) -> list[tuple[str, Any, Any]]:
    """A dataclass's fields, for a mutable copy: Hydra cannot override a frozen one."""
    return [(x.name, Any if x.type == int | str else x.type, field(default=x.default)) for x in fields(kind)]


def _node(name: str, settings: list[tuple[str, Any, Any]]) -> Any:
    node = make_dataclass(name, settings)
    node.__module__, globals()[name] = __name__, node  # so that a launcher can pickle it
    return node


@dataclass
class Scene:
    """The built-in scene, used when there is no input. `speaker` is `low`, `high`, or speech of your own."""

    kind: str = "room"
    echo_s: float | None = None
    speed: float = 0.0
    speaker: str = "low"
    level_db: float = -5.5
    noise: float = 0.0
    seconds: float = 7.5
    seed: int = 0


@dataclass
class Common:
    input: Any = None
    dictionaries: Any = None
    mixing: Any = None
    solver: str = "auto"
    device: str = "auto"
    seed: int = 0
    overwrite: bool = False
    scene: Scene = field(default_factory=Scene)


@dataclass
class Separate(Common):
    output: str = "separated"
    known: Any = None
    known_span: Any = None
    events: str | None = None
    n_sources: Any = None
    images: bool = False
    method: Any = MISSING
    denoise: bool = False
    export: Any = False
    reference: str | None = None
    start: float = 0.0
    end: float | None = None
    track: int = 0
    cluster: str | None = None
    workers: int | None = None


FinetuneNode, TrainingNode = _node("FinetuneNode", _settings(Finetuning)), _node("TrainingNode", _settings(Training))


@dataclass
class Train(Common, TrainingNode):  # type: ignore[misc, valid-type]
    output: str | None = None
    task: str = "source"
    finetune: Any = field(default_factory=FinetuneNode)


def register() -> None:
    store = ConfigStore.instance()
    store.store("separate_keys", Separate)
    store.store("train_keys", Train)
    # `auto` takes every method's keys, because Hydra checks a sweep's keys against the default method.
    either = {name: (name, Any, field(default=None)) for kind in METHODS.values() for name, _, _ in _settings(kind)}
    for name, settings in (
        {"auto": list(either.values())} | {name: _settings(kind) for name, kind in METHODS.items()}
    ).items():
        store.store(name, _node(f"Method_{name}", [("name", str, field(default=name)), *settings]), "method")


def build_method(settings: dict[str, Any], *, many_sources: bool) -> Separator:
    kind: Any = choose_method(settings["name"], many_sources=many_sources)
    chosen = {key: value for key, value in settings.items() if key != "name" and value is not None}
    defaults = {x.name: x.default for x in fields(kind)}
    for key, value in chosen.items():
        require(key in defaults, f"method.{key} is not a setting of method={kind.__name__.lower()}, which auto chose")
        require(isinstance(value, str) == isinstance(defaults[key], str), f"method.{key} cannot be {value}")
    return kind(**chosen)


register()
