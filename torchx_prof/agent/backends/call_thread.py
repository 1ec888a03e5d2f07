"""Makes the calls that wait for nsys's daemon, in order, on a thread that does not train.

They take seconds, and never return if the daemon dies meanwhile.
"""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable

from torchx_prof.host.clock import Clock

_POLL_S = 0.002


class CallThread:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        # A call stays here until it has returned.
        self._calls: collections.deque[Callable[[], None]] = collections.deque()
        self._submitted = threading.Semaphore(0)
        self._thread: threading.Thread | None = None
        self._call_began = 0.0
        self._error: Exception | None = None

    @property
    def busy(self) -> bool:
        return bool(self._calls)

    def submit(self, call: Callable[[], None]) -> None:
        if not self._calls:
            self._call_began = self._clock.monotonic()
        if self._thread is None:
            # One thread for all calls, since Python starts no new one once it has begun to exit.
            self._thread = threading.Thread(target=self._run, name="torchx-prof", daemon=True)
            self._thread.start()
        self._calls.append(call)
        self._submitted.release()

    def wait(self, limit_s: float, hopeless: Callable[[], object]) -> bool:
        """Whether all calls have returned. The limit is for each call, and counts from its beginning."""
        while self._calls and self._clock.monotonic() - self._call_began < limit_s and not hopeless():
            self._clock.sleep(_POLL_S)
        return not self._calls

    def raise_error(self) -> None:
        """Raise here what a call has raised there."""
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _run(self) -> None:
        while self._submitted.acquire():
            try:
                self._calls[0]()
            except Exception as error:
                self._error = error
            self._call_began = self._clock.monotonic()
            self._calls.popleft()
