"""Picks the line of a thread's stack that tells the user most, and spells it."""

from __future__ import annotations

import contextlib
import enum
import gc
import operator
import os
import re
import sys
import sysconfig
from types import FrameType

_NEVER_SHOWN = ("torch", "torchx_prof", "sitecustomize")
_INSTALLED = re.compile(r"/(site|dist)-packages/")
# torch.compile's name for the part of a function that follows a graph break.
_RESUMED = re.compile(r"(?:torch_dynamo_resume_in_)+(.*?)(?:_at_\d+)+")


class _Origin(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    HIDDEN = enum.auto()


class SourceLines:
    def __init__(self) -> None:
        self._files: dict[str, tuple[_Origin, str]] = {}
        self._standard_library = os.path.dirname(os.__file__) + os.sep
        self._scripts = sysconfig.get_path("scripts")
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        self._roots = [os.path.dirname(script)] if script else []
        with contextlib.suppress(OSError):
            self._roots.insert(0, os.getcwd())

    def describe(self, frame: FrameType | None) -> str | None:
        """The user's innermost line, else that of a library other than torch: `train.py:42 in save`."""
        fallback = None
        while frame is not None:
            path = frame.f_code.co_filename
            if (file := self._files.get(path)) is None:
                file = self._files[path] = self._classify(path, str(frame.f_globals.get("__name__")))
            if file[0] is _Origin.USER:
                return _spell(file[1], frame)
            if fallback is None and file[0] is _Origin.LIBRARY:
                fallback = file[1], frame
            frame = frame.f_back
        return _spell(*fallback) if fallback else None

    def _classify(self, path: str, module: str) -> tuple[_Origin, str]:
        if module.partition(".")[0] in _NEVER_SHOWN:
            return _Origin.HIDDEN, ""
        if path.startswith("<"):
            # Generated code, unless it is the program itself, from `python -c`.
            return _Origin.USER if module == "__main__" else _Origin.HIDDEN, path
        if _INSTALLED.search(path):
            return _Origin.LIBRARY, _INSTALLED.split(path)[-1]
        if path.startswith(self._standard_library):
            return _Origin.HIDDEN, ""
        if os.path.dirname(path) == self._scripts or not os.path.splitext(path)[1]:
            # A command that pip installed only calls its package's `main`.
            return _Origin.LIBRARY, os.path.basename(path)
        return _Origin.USER, self._shortened(os.path.normpath(path))

    def _shortened(self, path: str) -> str:
        for root in self._roots:
            if path.startswith(root + os.sep):
                return path[len(root) + 1 :]
        return os.path.basename(path)


def _spell(file: str, frame: FrameType) -> str:
    function = frame.f_code.co_name
    if resumed := _RESUMED.fullmatch(function):
        function = resumed[1]
    return f"{file}:{frame.f_lineno or frame.f_code.co_firstlineno} in {function}"


def frame_of(thread: int) -> FrameType | None:
    if sys.version_info[:2] != (3, 11) or not gc.isenabled():
        return sys._current_frames().get(thread)
    # Python 3.11 can deadlock if it collects inside this call. No other thread runs between these four.
    calls = (gc.isenabled, gc.disable, sys._current_frames, gc.enable)
    enabled, _, frames, _ = map(operator.methodcaller("__call__"), calls)
    if not enabled:
        gc.disable()
    frame = frames.get(thread)
    # This frame is among them, and the cycle would keep the program's tensors until the next collection.
    frames.clear()
    return frame
