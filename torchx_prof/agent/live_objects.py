"""Finds the program's objects when a window needs them, and tells them apart."""

from __future__ import annotations

import gc
from typing import Any

# Python 3.12 starts with a few hundred frozen objects of its own.
_FROZEN_BY_PYTHON = 1000


class Same:
    """A key for an object whose class may define equality as it pleases, or forbid hashing.

    It keeps the object alive, so no other object can come to have its address.
    """

    def __init__(self, value: object) -> None:
        self._value = value

    def __hash__(self) -> int:
        return object.__hash__(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other._value is self._value


def instances(kind: type) -> list[Any]:
    objects = gc.get_objects()
    if gc.get_freeze_count() > _FROZEN_BY_PYTHON:
        # The collector lists no frozen objects, and can only freeze everything again.
        gc.unfreeze()
        objects = gc.get_objects()
        gc.freeze()
    # Not isinstance, which would run the code of proxies and lazy modules.
    kinds = {found for found in set(map(type, objects)) if kind in found.__mro__}
    return [found for found in objects if type(found) in kinds]
