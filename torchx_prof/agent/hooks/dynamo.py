"""Keeps the agent's code out of what torch.compile sees."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

from torchx_prof.agent.hooks.imports import after_import

_hidden: set[CodeType] = set()
_watchers: list[tuple[Callable[[], None], Callable[[], None]]] = []


def _no() -> bool:
    return False


def _no_compiler(callback: object) -> None:
    return None


# True only in code that the compiler is tracing, where the agent must do and read nothing.
tracing: Callable[[], bool] = _no
# Sets the compiler's frame callback and returns the one before. With None, new frames run as plain Python.
swap_callback: Callable[[Any], Any] = _no_compiler


def never_compile(function: Callable[..., Any]) -> None:
    """Have `function` run as plain Python when a compiled caller falls back to calling it."""
    code = function.__code__
    if code not in _hidden:
        _hidden.add(code)
        after_import("torch._dynamo", lambda dynamo: _skip(dynamo, code))


def watch_compiles(begins: Callable[[], None], ends: Callable[[], None]) -> Callable[[], None]:
    """Call these around each compilation, until the function that is returned is called."""
    _watchers.append(watcher := (begins, ends))

    def unwatch() -> None:
        with contextlib.suppress(ValueError):
            _watchers.remove(watcher)

    return unwatch


def _tell_watchers(handler: Any, method: str, index: int) -> None:
    """Not a registered callback, which `torch._dynamo.reset()` would forget."""
    if (run_callbacks := getattr(handler, method, None)) is None:
        return

    def run_all(*args: Any) -> None:
        for watcher in list(_watchers):
            watcher[index]()
        run_callbacks(*args)

    never_compile(run_all)
    setattr(handler, method, run_all)


def _skip(dynamo: Any, code: CodeType) -> None:
    skip_code = getattr(getattr(dynamo, "eval_frame", None), "skip_code", None)
    if skip_code is not None:
        skip_code(code)


def _connect(dynamo: Any) -> None:
    global tracing, swap_callback
    torch = sys.modules["torch"]
    compiler = getattr(torch, "compiler", None)
    tracing = getattr(compiler, "is_dynamo_compiling", None) or getattr(dynamo, "is_compiling", _no)
    frames = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
    swap_callback = getattr(frames, "set_eval_frame", _no_compiler)
    handler = getattr(sys.modules.get("torch._dynamo.callback"), "callback_handler", None)
    _tell_watchers(handler, "run_start_callbacks", 0)
    _tell_watchers(handler, "run_end_callbacks", 1)


after_import("torch._dynamo", _connect)
