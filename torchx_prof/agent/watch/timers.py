"""Adds up the time in `data`, `gc`, `checkpoint` and `compile`, for the whole run."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import itertools
from collections.abc import Callable
from threading import get_ident
from time import monotonic_ns
from typing import Any

from torchx_prof.agent.hooks import dynamo, phase_calls
from torchx_prof.agent.hooks.patches import Patches


class PhaseTimers:
    """The step log reads the sums as each step ends, and sets them back."""

    def __init__(self, failed: Callable[[Exception], None]) -> None:
        self.thread = get_ident()  # the one that trains
        self.spent = {"data": 0, "checkpoint": 0, "compile": 0}
        self.evaluates = False
        self.inside: str | None = None  # the phase that the training thread is in
        self._compile_began: int | None = None
        self._patches = Patches(failed)
        self._on_collection, self._gc_starts, self._gc_stops = _collection_clock()
        self._unwatch: Callable[[], None] = lambda: None

    def install(self) -> None:
        phase_calls.wrap_all(self._patches, self._timed)
        self._patches.add("torch.nn.modules.module:Module.eval", self._noting_evaluation)
        gc.callbacks.append(self._on_collection)
        self._unwatch = dynamo.watch_compiles(self._compile_begins, self._compile_ends)

    def remove(self) -> None:
        self.thread = 0
        self._patches.remove()
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._on_collection)
        self._unwatch()

    def gc_ns(self) -> int:
        """Since the install. Far off while another thread is in the middle of a collection."""
        return self._gc_stops[0] - self._gc_starts[0]

    def _timed(self, phase: str, function: Any) -> Any:
        spent, starts, stops = self.spent, self._gc_starts, self._gc_stops

        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            if dynamo.tracing() or self.inside or self.thread != get_ident():
                return function(*args, **kwargs)
            # On a clock that stands still during collections.
            began = monotonic_ns() - stops[0] + starts[0]
            try:
                self.inside = phase
                return function(*args, **kwargs)
            finally:
                self.inside = None
                spent[phase] += monotonic_ns() - stops[0] + starts[0] - began

        dynamo.never_compile(timed)
        return timed

    def _noting_evaluation(self, function: Any) -> Any:
        @functools.wraps(function)
        def noted(*args: Any, **kwargs: Any) -> Any:
            if not dynamo.tracing():
                self.evaluates = True
            return function(*args, **kwargs)

        dynamo.never_compile(noted)
        return noted

    def _compile_begins(self) -> None:
        self._compile_began = self._compile_began or monotonic_ns()

    def _compile_ends(self) -> None:
        began, self._compile_began = self._compile_began, None
        if began is not None:
            self.spent["compile"] += monotonic_ns() - began


# The compiler calls these from a frame that it is watching.
dynamo.never_compile(PhaseTimers._compile_begins)
dynamo.never_compile(PhaseTimers._compile_ends)


def _collection_clock() -> tuple[Callable[..., Any], collections.deque[int], collections.deque[int]]:
    """A callback for the collector, and the sums of the times at which collections started and stopped.

    It runs no Python code. A signal handler would run inside such code, and the collector would discard its
    KeyboardInterrupt or SystemExit.
    """
    sums = {event: collections.deque([0], maxlen=1) for event in ("start", "stop")}
    adders = {
        event: map(latest.append, itertools.accumulate(iter(monotonic_ns, None)))
        for event, latest in sums.items()
    }
    # The collector calls `callback(event, details)`, which here reads the property of that name.
    properties = {event: property(functools.partial(next, adder)) for event, adder in adders.items()}
    return functools.partial(getattr, type("Collections", (), properties)()), sums["start"], sums["stop"]
