"""Notices when a signal has stopped one of our processes, before the program comes to wait for it."""

from __future__ import annotations

import collections
import signal

from torchx_prof.host import processes
from torchx_prof.host.clock import Clock

# Counted in looks, not seconds: `scontrol suspend` stops the supervisor too, and is no fault.
_LOOKS = 15
_HELPER_LOOKS = 2


class StallWatch:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._known: set[int] = set()
        self._looks: collections.Counter[int] = collections.Counter()
        self._next_look = 0.0
        self.stopped_nsys: str | None = None

    def watch(self, pids: list[int]) -> None:
        self._known.update(pids)

    def look(self, for_importers: bool = False) -> None:
        """Wakes a stopped helper. nsys is given up instead, since its timeouts have run on meanwhile."""
        if self._clock.monotonic() < self._next_look:
            return
        self._next_look = self._clock.monotonic() + 1
        self._known = set(filter(processes.identity, self._known))
        watched = self._known.union(processes.nsys_processes() if for_importers else ())
        self._looks = collections.Counter(
            {pid: self._looks[pid] + 1 for pid in watched if processes.is_stopped(pid)}
        )
        for pid, looks in self._looks.items():
            if not processes.is_nsys(pid) and looks >= _HELPER_LOOKS:
                processes.send([pid], signal.SIGCONT)
            elif looks >= _LOOKS:
                self.stopped_nsys = f"nsys was stopped by a signal for {_LOOKS} s (process {pid})"
