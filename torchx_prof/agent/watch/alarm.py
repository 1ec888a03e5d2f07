"""A timer that each step pushes ahead, so that no other thread runs until a step overruns.

A thread that woke to look would take the GIL from a launch-bound program each time.
"""

from __future__ import annotations

import ctypes
import os
import time


class Alarm:
    """Linux's timerfd, which the standard library has only from Python 3.13 on."""

    def __init__(self) -> None:
        # Unlike CDLL, it keeps the GIL, which is cheaper for calls that never block.
        libc = ctypes.PyDLL(None, use_errno=True)
        self._fd = libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_CLOEXEC)
        if self._fd < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._set, self._get = libc.timerfd_settime, libc.timerfd_gettime
        # Seconds and nanoseconds: of the repeat, which is never set, and of the delay.
        self._delay = (ctypes.c_long * 4)()
        self._delay_ns: int | None = None

    def ring_in(self, delay_ns: int) -> bool:
        """Replaces the earlier time. False once the program has closed the descriptor."""
        if delay_ns != self._delay_ns:
            self._delay_ns = delay_ns
            self._delay[2], self._delay[3] = divmod(max(delay_ns, 1), 10**9)
        return not self._set(self._fd, 0, self._delay, None)

    def has_rung(self) -> bool:
        """False if it has been set again since."""
        left = (ctypes.c_long * 4)()
        return not self._get(self._fd, left) and not any(left)

    def wait(self) -> bool:
        """False once the program has closed the descriptor, whose number may now be a file of its own."""
        if self._get(self._fd, (ctypes.c_long * 4)()):
            return False
        os.read(self._fd, 8)
        return True
