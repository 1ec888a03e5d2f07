"""Turns the updates of any number of optimizers into steps.

A step is over when every optimizer that is expected has updated once. An optimizer that updates again
before then shows that the others do not run every step, and they are no longer waited for. So the count is
that of the most frequent optimizer, and a step ends after the last of those that keep up with it.
"""

from __future__ import annotations

import weakref
from typing import Any


class Rounds:
    def __init__(self) -> None:
        # All by id(): wrappers of optimizers define equality as they please.
        self._alive: dict[int, weakref.ref[Any]] = {}
        self._expected: set[int] = set()
        self._updated: set[int] = set()
        self._frameworks: set[int] = set()
        # For each optimizer that has not updated yet, those that had when it was built.
        self._unused: dict[int, set[int]] = {}

    def built(self, optimizer: Any) -> None:
        key = id(optimizer)
        if key not in self._alive:
            self._unused[key] = self._alive.keys() - self._unused.keys()
            self._track(optimizer)
            self._expected.add(key)

    def framework_built(self, engine: Any) -> None:
        self.built(engine)
        self._frameworks.add(id(engine))

    def nested(self, optimizer: Any) -> None:
        """`optimizer` is updating inside another's update, which speaks for it."""
        self._expected.discard(id(optimizer))

    def expect_only_frameworks(self) -> None:
        """A framework drives the optimizers that have not updated by themselves."""
        self._expected -= self._unused.keys() - self._frameworks

    def updated(self, optimizer: Any) -> int:
        """How many steps have ended: 2 where the end of the one before shows only now."""
        key = id(optimizer)
        if key in self._unused:
            self._drop_predecessors(optimizer)
        elif key not in self._alive:
            self._track(optimizer)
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

    def _track(self, optimizer: Any) -> None:
        key = id(optimizer)
        self._alive[key] = weakref.ref(optimizer, lambda _: self._forget(key))

    def _forget(self, key: int) -> None:
        self._alive.pop(key, None)
        self._unused.pop(key, None)
        for keys in (self._expected, self._updated, self._frameworks):
            keys.discard(key)

    def _drop_predecessors(self, optimizer: Any) -> None:
        """At its first update, an optimizer replaces older ones, and any spare for the same parameters."""
        earlier = self._unused.pop(id(optimizer))
        if id(optimizer) not in self._expected:
            return
        self._expected -= earlier
        mine = _parameter_ids(optimizer)
        for key in self._expected & self._unused.keys():
            if mine and key in self._alive and _parameter_ids(self._alive[key]()) == mine:
                self._expected.discard(key)


def _parameter_ids(optimizer: Any) -> set[int]:
    return {id(p) for group in getattr(optimizer, "param_groups", ()) for p in group["params"]}
