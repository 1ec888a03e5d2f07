"""Samples the training thread's stack, and marks each stretch of time with the line that it was at."""

from __future__ import annotations

import contextlib
import sys
import threading
from time import clock_gettime_ns, monotonic_ns, pthread_getcpuclockid
from types import FrameType

from torchx_prof.agent.marks.marker import Marker
from torchx_prof.agent.marks.ticker import Ticker
from torchx_prof.agent.source_lines import SourceLines, frame_of
from torchx_prof.notation import SOURCE_MARK

# A sample costs a launch-bound thread up to 0.6 ms, most of it in handing the GIL over and back.
INTERVAL_NS = 25_000_000
# Steps shorter than that already give more of their time to the phases' marks.
INTERVAL_IN_SHORT_STEPS_NS = 150_000_000


class StackSampler:
    def __init__(self, marker: Marker) -> None:
        self._marker = marker
        self._lines = SourceLines()
        self._line: str | None = None
        self._mark: object = None
        self._seen_at = self._ticked = self._due = monotonic_ns()
        # Counted by the training thread.
        self.steps = self._steps_at_tick = 0
        self._cpu_clock: int | None = None
        self._cpu_ns = 0
        self._was_blocked = False
        self._sampling = threading.Lock()
        self._ticker = Ticker(self._tick)

    def start(self) -> None:
        self._ticker.start()

    def stop(self) -> None:
        self._ticker.stop()

    def follow_this_thread(self) -> None:
        self._cpu_clock = pthread_getcpuclockid(threading.get_ident())
        # No mark is dated back to before this, when the profiler was still starting.
        self._seen_at, self._cpu_ns = monotonic_ns(), clock_gettime_ns(self._cpu_clock)

    def sample_here(self) -> None:
        """On the training thread, before it holds the GIL for long."""
        self._see(sys._getframe(), monotonic_ns())

    def _tick(self) -> float | None:
        self._marker.safely(self._sample)
        now, steps = monotonic_ns(), self.steps
        short = (steps - self._steps_at_tick - 1) * INTERVAL_NS >= now - self._ticked
        interval = INTERVAL_IN_SHORT_STEPS_NS if short else INTERVAL_NS
        self._ticked, self._due, self._steps_at_tick = now, now + interval, steps
        return None if self._marker.stopped else interval / 1e9

    def _sample(self) -> None:
        self._see(frame_of(self._marker.thread or 0), self._likely_change())

    def _likely_change(self) -> int:
        """When the thread came to its line, if that is a new one."""
        now, before = monotonic_ns(), self._cpu_ns
        if self._cpu_clock is not None:
            # The thread may have ended.
            with contextlib.suppress(OSError):
                self._cpu_ns = clock_gettime_ns(self._cpu_clock)
        ran = self._cpu_ns - before
        last_sample = self._ticked
        blocked = now - last_sample - ran
        was_blocked, self._was_blocked = self._was_blocked, blocked > ran / 10
        # The time off the CPU gives a sleep's edges more exactly than the samples do.
        edge = last_sample + blocked if was_blocked else now - blocked
        # A call that holds the GIL lets this thread in only as it returns, while its line is still current.
        return min(edge, self._due)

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
