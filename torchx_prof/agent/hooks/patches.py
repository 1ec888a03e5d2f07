"""Replaces attributes of the program's libraries for a while, and puts the originals back."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from torchx_prof.agent.hooks.imports import after_import

Wrap = Callable[[Any], Any]


class _Patch(NamedTuple):
    owner: Any
    name: str
    original: Any
    replacement: Any


class Patches:
    """A replacement must keep working after `remove`, since the program may have kept it or wrapped it."""

    def __init__(self, failed: Callable[[Exception], None]) -> None:
        self._failed = failed
        self._patches: list[_Patch] = []
        self._removed = False

    def add(self, target: str, wrap: Wrap, aliases: bool = False) -> None:
        """Replace `module:name` or `module:Class.name`, now or when the program imports it, if it exists.

        With `aliases`, also wherever `from module import name` has put it.
        """
        module, _, path = target.partition(":")
        after_import(module, functools.partial(self._add, path, wrap, aliases))

    def replace(self, owner: Any, name: str, replacement: Any) -> None:
        if not self._removed:
            self._patches.append(_Patch(owner, name, vars(owner)[name], replacement))
            setattr(owner, name, replacement)

    def lift(self) -> None:
        for patch in reversed(self._patches):
            _swap(patch, patch.replacement, patch.original)

    def apply(self) -> None:
        for patch in self._patches:
            _swap(patch, patch.original, patch.replacement)

    def remove(self) -> None:
        self._removed = True
        self.lift()
        self._patches = []

    def _add(self, path: str, wrap: Wrap, aliases: bool, module: ModuleType) -> None:
        if self._removed:
            return
        try:
            owner_name, _, name = path.rpartition(".")
            owner = vars(module).get(owner_name) if owner_name else module
            if owner is None or (original := vars(owner).get(name)) is None:
                return
            replacement = wrap(original)
            for holder in _modules_with(name, original) if aliases else [owner]:
                self.replace(holder, name, replacement)
        except Exception as error:
            # This may be inside the program's own import.
            self._failed(error)


def _swap(patch: _Patch, old: Any, new: Any) -> None:
    if vars(patch.owner).get(patch.name) is old:
        setattr(patch.owner, patch.name, new)


def _modules_with(name: str, value: Any) -> list[ModuleType]:
    # Only plain modules: a lazy one would load on being looked at.
    modules = [module for module in list(sys.modules.values()) if type(module) is ModuleType]
    return [module for module in modules if vars(module).get(name) is value]
