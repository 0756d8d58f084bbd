"""The command that makes one result again, to which the report adds `events=` and a corrected table."""

import json
import shlex
from dataclasses import fields
from pathlib import Path
from typing import Any

from sepkit.methods.pulse import Pulse

DEFAULTS = {"denoise": False, "solver": "auto", "seed": 0, "start": 0, "end": None, "track": 0}
"""The plain keys that bear on a result. They are named only where the run had another value."""


def _value(value: Any) -> str:
    """In Hydra's grammar. Its keys cannot be quoted, so they came from that grammar and only need their escapes."""
    if isinstance(value, dict):
        keys = ("".join(f"\\{x}" if x in "\\()[]{}:=, \t" else x for x in str(key)) for key in value)
        return "{" + ",".join(f"{key}:{_value(x)}" for key, x in zip(keys, value.values(), strict=True)) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_value, value))}]"
    if isinstance(value, str):
        plain = (
            value.isidentifier() and value.isascii() and value.lower() not in ("null", "true", "false", "inf", "nan")
        )
        return value if plain else "'" + value.replace("'", "\\'").replace("${", "\\${") + "'"
    return json.dumps(value)


def _paths(paths: list[str]) -> str:
    """The command takes a path as the shell delivers it. Only inside a list does a comma need quotes."""
    quoted = [x if "," not in x and x == x.strip() else f"'{x}'" if '"' in x else f'"{x}"' for x in paths]
    return paths[0] if len(paths) == 1 else f"[{','.join(quoted)}]"


def command_for(summary: dict[str, Any], folder: Path, output: Path) -> str:
    """For a POSIX shell, in any working folder. It takes this one input of a batch, and replaces its result.

    Args:
        summary: The result's.
        folder: Where the result will lie.
        output: The run's output folder.
    """
    config, source = summary["config"], Path(summary["input"])
    keys = {"input": str(source.absolute())}
    if known := [str(Path(path).absolute()) for path in summary["used"]]:
        keys["known"] = _paths(known)
    if config.get("known_span") is not None:
        keys["known_span"] = _value(config["known_span"])
    if summary["method"] == "pulse":  # no other method takes a table
        settings = config.get("method", {})
        changed = [x.name for x in fields(Pulse) if settings.get(x.name, x.default) != x.default]
        keys |= {f"method.{name}": _value(settings[name]) for name in changed}
    keys |= {key: _value(config[key]) for key, default in DEFAULTS.items() if config.get(key, default) != default}
    if export := config.get("export"):
        keys["export"] = "true" if export is True else str(export)
    if config.get("reference"):
        truths = Path(config["reference"]).expanduser().absolute()
        own = truths / folder.relative_to(output)
        keys["reference"] = str(own if own.is_dir() else truths)
    # Alone, an input's folder loses its suffix, which it had kept to tell it from another's.
    keys["output"] = str(folder.parent if folder.name == source.stem else folder.with_name(f"{folder.name}-corrected"))
    return shlex.join(["sepkit-separate", *(f"{key}={x}" for key, x in keys.items()), "overwrite=true"])
