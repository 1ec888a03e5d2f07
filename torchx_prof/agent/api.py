"""`torchx_prof.step()` and `torchx_prof.range()`. Outside a profiled job they do nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torchx_prof.agent import startup
from torchx_prof.agent.hooks import dynamo

_Function = TypeVar("_Function", bound=Callable[..., Any])


def step() -> None:
    """End a step. From the first call on, optimizer updates are no longer counted."""
    if dynamo.tracing() or startup.process is None:
        return
    compiler = dynamo.swap_callback(None)
    try:
        if agent := startup.process.take():
            agent.step_called()
    finally:
        dynamo.swap_callback(compiler)


class range:
    """Name a region in the trace, under either backend. Use it in a `with` statement or as a decorator."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._ends: list[Callable[[], object] | None] = []

    def __enter__(self) -> None:
        if dynamo.tracing() or startup.process is None:
            return
        compiler = dynamo.swap_callback(None)
        try:
            agent = startup.process.agent
            self._ends.append(agent.begin_range(self._name) if agent else None)
        finally:
            dynamo.swap_callback(compiler)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if not dynamo.tracing() and self._ends and (end := self._ends.pop()):
            compiler = dynamo.swap_callback(None)
            try:
                end()
            finally:
                dynamo.swap_callback(compiler)

    def __call__(self, function: _Function) -> _Function:
        @functools.wraps(function)
        def in_range(*args: Any, **kwargs: Any) -> Any:
            with range(self._name):
                return function(*args, **kwargs)

        return cast(_Function, in_range)


for _function in (step, range.__init__, range.__enter__, range.__exit__):
    dynamo.never_compile(_function)
