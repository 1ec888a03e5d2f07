"""Builds a record from stored JSON, and refuses values of the wrong type before they reach other code."""

from __future__ import annotations

import dataclasses
import functools
import types
import typing
from typing import Any, TypeVar

_Record = TypeVar("_Record")
_hints = functools.cache(typing.get_type_hints)


def from_json(kind: type[_Record], data: object) -> _Record:
    """Raises TypeError. Unknown keys are passed over, since later releases may add some."""
    if not isinstance(data, dict):
        raise TypeError(f"{data!r:.40} is not an object")
    hints = _hints(kind)  # type: ignore[arg-type]
    return kind(**{name: _checked(name, hints[name], data[name]) for name in hints if name in data})


def _checked(name: str, hint: Any, value: Any) -> Any:
    origin, inner = typing.get_origin(hint), typing.get_args(hint)
    if origin is types.UnionType:
        return None if value is None else _checked(name, inner[0], value)
    if dataclasses.is_dataclass(hint):
        return from_json(typing.cast(type, hint), value)
    expected: Any = str if origin is typing.Literal else origin or hint
    if type(value) is not expected:
        raise TypeError(f"`{name}` cannot be {value!r:.40}")
    if origin is list and inner == (int,) and set(map(type, value)) <= {int}:
        return value
    if origin is list:
        return [_checked(name, inner[0], item) for item in value]
    if origin is dict:
        return {key: _checked(name, inner[1], item) for key, item in value.items()}
    return value
