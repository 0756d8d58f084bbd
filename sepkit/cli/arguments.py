"""Carry paths through Hydra's grammar exactly as the shell delivered them, and catch mistyped keys early."""

import difflib
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote_to_bytes

from hydra.core.config_store import ConfigStore

from sepkit.cli.config import PATH_KEYS
from sepkit.errors import require
from sepkit.pipeline.machine import choose_device
from sepkit.pipeline.request import choose_method, choose_solver

ESCAPED = "escaped:"
ITEM = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)'|(\[[^\]]*\]|[^,]+?))\s*(?:,|$)""")


def _literal(text: str) -> str:
    plain = re.fullmatch(r"[A-Za-z0-9_./-]+", text)
    return f"'{text}'" if plain else f"'{ESCAPED}{quote(os.fsencode(text))}'"


def _items(text: str) -> list[str]:
    return ["".join(groups) for groups in ITEM.findall(text)]


def _value(text: str) -> str:
    is_list = text.startswith("[") and text.endswith("]")
    return f"[{','.join(map(_literal, _items(text[1:-1])))}]" if is_list else _literal(text)


def restored(value: Any) -> Any:
    """Undo the escaping in a value, or in nested lists and dicts of values."""
    if isinstance(value, dict):
        return {key: restored(x) for key, x in value.items()}
    if isinstance(value, list):
        return [restored(x) for x in value]
    return (
        os.fsdecode(unquote_to_bytes(value.removeprefix(ESCAPED)))
        if isinstance(value, str) and value.startswith(ESCAPED)
        else value
    )


def paths(value: Any) -> list[Path]:
    return [] if value is None else [Path(str(x)) for x in (value if isinstance(value, list) else [value])]


def for_hydra(arguments: list[str], keys: Collection[str]) -> list[str]:
    """The command line with its paths escaped, and its flags last, as Hydra's parser needs."""
    sweep, flags, overrides = bool({"-m", "--multirun"} & set(arguments)), list[str](), []
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if argument.startswith("-") or (
            not equals and flags and flags[-1].startswith("-") and flags[-1] not in ("-m", "--multirun")
        ):
            flags.append(argument)
            continue
        require(equals or argument.startswith("~"), f"{argument} has no key; write for instance input={argument}")
        top = re.split(r"[./@]", key.lstrip("+~"))[0]
        likely = "".join(f"; did you mean {x}?" for x in difflib.get_close_matches(top.lower(), keys, 1))
        require(
            top in keys or top in ("hydra", "experiment"),
            f"{top} is not a key of this command{likely or ' (see --help)'}",
        )
        if key.lstrip("+") in PATH_KEYS and value != "null" and not (top == "mixing" and value.startswith("[")):
            require(value, f"{key} is empty")
            value = ",".join(map(_value, _items(value))) if sweep else _value(value)
        elif key in ("method", "solver", "device") and "(" not in value:
            value = value.lower()
            for choice in value.split(","):
                _check_choice(key, choice, remote=any(x.startswith("cluster=") for x in arguments))
        overrides.append(f"{key}{equals}{value}")
    return overrides + flags


def _check_choice(key: str, choice: str, *, remote: bool) -> None:
    if key == "method":
        choose_method(choice, many_sources=False)
    elif key == "solver":
        choose_solver(choice)
    elif choice not in ("auto", "cpu", "cuda"):
        if not remote:
            choose_device(choice)
        ConfigStore.instance().store(choice, {"device": choice}, "device", "_global_")
