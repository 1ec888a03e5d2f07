"""Reads threads' stacks, and picks the line that tells the user most."""

from __future__ import annotations

import contextlib
import gc
import operator
import os
import sys
from collections.abc import Iterable
from types import FrameType

from torchx_prof.frames import FileNames, Frame, Origin, spell_line

# Of a deeper stack, the innermost are kept.
_MOST_FRAMES = 200


class SourceLines:
    def __init__(self) -> None:
        # Not at the top: it imports `threading`, which takes the first thread to do so for the main one.
        import sysconfig

        self._files: dict[str, tuple[Origin, str]] = {}
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        roots = [os.path.dirname(script)] if script else []
        with contextlib.suppress(OSError):
            roots.insert(0, os.getcwd())
        self._names = FileNames(roots, sysconfig.get_path("scripts"))

    def describe(self, frame: FrameType | None) -> str | None:
        """The user's innermost line, else that of a library other than torch: `train.py:42 in save`."""
        fallback = None
        while frame is not None:
            path = frame.f_code.co_filename
            if (file := self._files.get(path)) is None:
                file = self._files[path] = self._names.classify(path, str(frame.f_globals.get("__name__")))
            if file[0] is Origin.USER:
                return _spell(file[1], frame)
            if fallback is None and file[0] is Origin.LIBRARY:
                fallback = file[1], frame
            frame = frame.f_back
        return _spell(*fallback) if fallback else None


def _spell(file: str, frame: FrameType) -> str:
    return spell_line(file, frame.f_lineno or frame.f_code.co_firstlineno, frame.f_code.co_name)


def plain_frames(calls: Iterable[tuple[FrameType, int | None]]) -> list[Frame]:
    """Of frames and their lines, outermost first. It keeps no variable alive."""
    frames = [(f.f_code.co_filename, line or f.f_code.co_firstlineno, f.f_code.co_name) for f, line in calls]
    return frames[-_MOST_FRAMES:]


def stack_of(frame: FrameType | None) -> list[Frame]:
    calls = []
    while frame is not None:
        calls.append((frame, frame.f_lineno))
        frame = frame.f_back
    return plain_frames(reversed(calls))


def current_frames() -> dict[int, FrameType]:
    """Each thread's. Clear it after use: the caller's frame is in it, and the cycle would keep tensors."""
    if sys.version_info[:2] != (3, 11) or not gc.isenabled():
        return sys._current_frames()
    # Python 3.11 can deadlock if it collects inside this call. No other thread runs between these four.
    calls = (gc.isenabled, gc.disable, sys._current_frames, gc.enable)
    enabled, _, frames, _ = map(operator.methodcaller("__call__"), calls)
    if not enabled:
        gc.disable()
    return frames


def frame_of(thread: int) -> FrameType | None:
    frames = current_frames()
    frame = frames.get(thread)
    frames.clear()
    return frame
