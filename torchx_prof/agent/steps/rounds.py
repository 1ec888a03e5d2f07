"""Turns the updates of any number of optimizers into steps.

A step is over when every optimizer that is expected has updated once. An optimizer that updates again
before then shows that the others do not run every step, and they are no longer waited for. So the count is
that of the most frequent optimizer, and a step ends after the last of those that keep up with it.
"""

from __future__ import annotations

import weakref
from typing import Any

from torchx_prof.agent.live_objects import Same


class _Ref(weakref.ref[Any]):
    """Stands for one optimizer. A plain reference would use the optimizer's own idea of equality."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__


class Rounds:
    def __init__(self) -> None:
        self._alive: set[_Ref] = set()
        self._expected: set[_Ref] = set()
        self._updated: set[_Ref] = set()
        self._frameworks: set[_Ref] = set()
        # For each optimizer that has not updated yet, those that had when it was built.
        self._unused: dict[_Ref, set[_Ref]] = {}

    def built(self, optimizer: Any) -> None:
        if self._find(optimizer) is None:
            used = self._alive - self._unused.keys()
            key = self._track(optimizer)
            self._unused[key] = used
            self._expected.add(key)

    def framework_built(self, engine: Any) -> None:
        self.built(engine)
        self._frameworks.add(self._find(engine) or self._track(engine))

    def nested(self, optimizer: Any) -> None:
        """`optimizer` is updating inside another's update, and only the outer one counts."""
        if key := self._find(optimizer):
            self._expected.discard(key)

    def expect_only_frameworks(self) -> None:
        """A framework drives the optimizers that have not updated by themselves."""
        self._expected -= self._unused.keys() - self._frameworks

    def updated(self, optimizer: Any) -> int:
        """How many steps have ended: 2 where the end of the one before shows only now."""
        key = self._find(optimizer) or self._track(optimizer)
        if key in self._unused:
            self._drop_predecessors(key)
        ended = 0
        if key in self._updated:
            ended = 1
            self._expected = (self._expected & self._updated) or {key}
            self._updated.clear()
        self._updated.add(key)
        if not self._expected:
            self._expected.add(key)
        if self._expected <= self._updated:
            ended += 1
            self._updated.clear()
        return ended

    def _find(self, optimizer: Any) -> _Ref | None:
        # Not a search of all optimizers: a model may have one for each parameter.
        for ref in weakref.getweakrefs(optimizer):
            if type(ref) is _Ref and ref in self._alive:
                return ref
        return None

    def _track(self, optimizer: Any) -> _Ref:
        self._alive.add(key := _Ref(optimizer, self._forget))
        return key

    def _forget(self, key: _Ref) -> None:
        self._unused.pop(key, None)
        for keys in (self._alive, self._expected, self._updated, self._frameworks):
            keys.discard(key)

    def _drop_predecessors(self, key: _Ref) -> None:
        """At its first update, an optimizer replaces older ones, and any spare for the same parameters."""
        earlier = self._unused.pop(key)
        if key not in self._expected:
            return
        self._expected -= earlier
        mine = _parameters(key())
        for other in self._expected & self._unused.keys():
            if mine and _parameters(other()) == mine:
                self._expected.discard(other)


def _parameters(optimizer: Any) -> set[Same]:
    return {Same(p) for group in getattr(optimizer, "param_groups", ()) for p in group["params"]}
