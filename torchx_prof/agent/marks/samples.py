"""Samples the training thread's stack, and marks each stretch of time with the line that it was at."""

from __future__ import annotations

import gc
import operator
import sys
import threading
from time import monotonic_ns
from types import FrameType

from torchx_prof.agent.marks.marker import Marker
from torchx_prof.agent.marks.source_lines import SourceLines
from torchx_prof.agent.marks.ticker import Ticker
from torchx_prof.notation import SOURCE_MARK

_INTERVAL_NS = 5_000_000


class StackSampler:
    def __init__(self, marker: Marker) -> None:
        self._marker = marker
        self._lines = SourceLines()
        self._line: str | None = None
        self._mark: object = None
        self._seen_at = self._due = monotonic_ns()
        self._sampling = threading.Lock()
        self._ticker = Ticker(self._tick)

    def start(self) -> None:
        self._ticker.start()

    def stop(self) -> None:
        self._ticker.stop()

    def sample_here(self) -> None:
        """On the training thread, before it holds the GIL for long."""
        self._see(sys._getframe(), monotonic_ns())

    def _tick(self) -> float | None:
        self._marker.safely(self._sample)
        self._due = monotonic_ns() + _INTERVAL_NS
        return None if self._marker.stopped else _INTERVAL_NS / 1e9

    def _sample(self) -> None:
        # A call that holds the GIL lets this thread in only as it returns. Its line is still the current one
        # then, so a sample stands for the time since it was due.
        self._see(_current_frames().get(self._marker.thread or 0), self._due)

    def _see(self, frame: FrameType | None, since: int) -> None:
        if not self._sampling.acquire(blocking=False):
            return
        try:
            line, now = self._lines.describe(frame), monotonic_ns()
            if line != self._line:
                self._marker.end(self._mark)
                self._line = line
                if line is not None:
                    earlier = max(now - max(since, self._seen_at), 0)
                    self._mark = self._marker.begin(SOURCE_MARK + line, earlier)
            self._seen_at = now
        finally:
            self._sampling.release()


def _current_frames() -> dict[int, FrameType]:
    if sys.version_info[:2] != (3, 11) or not gc.isenabled():
        return sys._current_frames()
    # Python 3.11 can deadlock if it collects inside this call. No other thread runs between these four.
    calls = (gc.isenabled, gc.disable, sys._current_frames, gc.enable)
    enabled, _, frames, _ = map(operator.methodcaller("__call__"), calls)
    if not enabled:
        gc.disable()
    return frames
