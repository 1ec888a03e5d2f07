"""Resolves each option from its sources: default < file < environment < argument."""

from __future__ import annotations

import codecs
import os
import reprlib
import sys
from collections.abc import Mapping
from typing import Any

from torchx_prof.errors import BadInput
from torchx_prof.options.table import OPTIONS, variable
from torchx_prof.options.values import suggestion

_FILE_LIMIT = 2**20


def parse(name: str, value: object, origin: str = "") -> Any:
    try:
        return None if value is None else OPTIONS[name].parse(value)
    except (ValueError, RecursionError) as error:
        short = reprlib.Repr()
        short.maxstring = short.maxother = 200
        raise BadInput(f"{name}={short.repr(value)}{origin}: {error}") from None


def _parse_all(given: Mapping[str, object], origin: str = "") -> dict[str, Any]:
    """None is unset. Any other value, even an empty one, overrides the weaker sources."""
    for name in given:
        if name not in OPTIONS:
            raise BadInput(f"{name!r}{origin} is not an option; {suggestion(name.lower(), OPTIONS)}")
    return {name: parse(name, value, origin) for name, value in given.items() if value is not None}


def resolve(given: Mapping[str, object]) -> tuple[dict[str, Any], dict[str, str]]:
    """Each option's value, and the source that it came from."""
    arguments = _parse_all(given)
    environment = {
        name: parse(name, os.environ[variable(name)], f" (from {variable(name)})")
        for name in OPTIONS
        if variable(name) in os.environ and name not in arguments
    }
    config = {**environment, **arguments}.get("config")
    sources = {
        "default": {name: parse(name, option.default) for name, option in OPTIONS.items()},
        "file": _parse_all(_read_file(config), f" (in {config})") if config else {},
        "env": environment,
        "flag": arguments,
    }
    resolved = {name: value for values in sources.values() for name, value in values.items()}
    return resolved, {name: source for source, values in sources.items() for name in values}


def _read_file(path: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(_FILE_LIMIT + 1)
    except OSError as error:
        raise BadInput(
            f"config={path!r} cannot be read: {error.strerror}. Give a TOML file's path."
        ) from None
    if len(data) > _FILE_LIMIT:
        raise BadInput(f"config={path!r} is over 1 MB. Give a TOML file of options.")
    try:
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        lines = data.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
        table = tomllib.loads(lines)
    except UnicodeError as error:
        raise BadInput(f"config={path!r} cannot be decoded ({error}). Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f'config={path!r} is not TOML: {error}. Write lines like steps = "10:15".') from None
    for name, value in table.items():
        if isinstance(value, dict):
            raise BadInput(f"[{name}] (in {path}): options stand at the top of the file. Remove the heading.")
    if "config" in table:
        raise BadInput(f"config (in {path}): one file cannot name another. Remove the line.")
    return table
