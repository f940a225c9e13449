"""Job files: a command's flags and arguments, in TOML."""

from __future__ import annotations

import datetime as dt
import difflib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import typer

from truelift.feedback import InputError

_LISTS_WITH_COMMAS = {
    "features",
    "user_features",
    "item_features",
    "term_weights",
    "windows",
    "categories",
    "profile",
}


def load(context: typer.Context, path: Path | None) -> None:
    """Make a job file's settings the command's defaults, so that flags override them."""
    if path is None:
        return
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise InputError(
            f"{path} is not TOML in UTF-8: {error}. Put text in quotes, as in budget = '30%', and a Windows "
            "path in single ones."
        ) from None
    known = {_key(parameter.opts[0]): parameter for parameter in context.command.params}
    known.pop("config")
    defaults: dict[str, object] = {}
    for key, value in settings.items():
        if not (parameter := known.get(_key(key))):
            near = difflib.get_close_matches(_key(key), known, 1)
            hint = f"Did you mean {near[0]!r}?" if near else f"See `truelift {context.info_name} --help`."
            raise InputError(f"{path} has the key {key!r}, which `{context.info_name}` does not take. {hint}")
        if parameter.name in defaults:
            raise InputError(f"{path} gives {_key(key)!r} twice. Keep one.")
        defaults[str(parameter.name)] = _as_typed(value, parameter, f"In {path}, {key!r}")
    context.default_map = defaults


def _key(name: str) -> str:
    return name.lstrip("-").replace("_", "-")


def _as_typed(value: object, parameter: Any, where: str) -> object:
    """As it would be on the command line, where a list repeats a flag and a table gives `NAME=VALUE`."""
    if getattr(parameter, "is_flag", False):
        if not isinstance(value, bool):
            raise InputError(f"{where} must be true or false, without quotes.")
        return value
    if isinstance(value, Mapping):
        texts = [f"{name}={_text(item, where)}" for name, item in value.items()]
    else:
        texts = [_text(item, where) for item in (value if isinstance(value, list) else [value])]
    if parameter.multiple or parameter.nargs < 0:
        return texts
    if len(texts) != 1 and parameter.name not in _LISTS_WITH_COMMAS:
        raise InputError(f"{where} takes one value, and has {len(texts)}.")
    return ",".join(texts)


def _text(value: object, where: str) -> str:
    if isinstance(value, list | Mapping):
        raise InputError(f"{where} is nested too deeply. Put a name that holds a dot in quotes.")
    return value.isoformat() if isinstance(value, dt.date) else str(value)
