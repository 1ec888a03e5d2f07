"""Finds the program's objects when a window needs them, so that nothing has to watch for them before."""

from __future__ import annotations

import gc
from typing import Any

# Python 3.12 starts with a few hundred frozen objects of its own.
_FROZEN_BY_PYTHON = 1000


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
