"""A thread that calls a function again and again, and that the program does not notice."""

from __future__ import annotations

import _thread
import contextlib
import signal
from collections.abc import Callable

_STOP_WAIT_S = 1.0


class Ticker:
    """`tick` returns the seconds until its next call, or None to sleep until `wake`.

    It is not a `threading.Thread`, which a program that joins all its threads would wait for.
    """

    def __init__(self, tick: Callable[[], float | None]) -> None:
        self._tick = tick
        self._stopped = False
        self._alarm, self._running = _thread.allocate_lock(), _thread.allocate_lock()
        self._alarm.acquire()

    def start(self) -> None:
        _thread.start_new_thread(self._run, ())

    def wake(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._alarm.release()

    def stop(self) -> None:
        self._stopped = True
        self.wake()
        if self._running.acquire(timeout=_STOP_WAIT_S):
            self._running.release()

    def _run(self) -> None:
        # A signal that came here would not interrupt the program's own blocking call.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with self._running:
            while not self._stopped:
                delay = self._tick()
                self._alarm.acquire(timeout=-1 if delay is None else delay)
