"""The agent's end of the protocol: events out, and orders in. Any thread or signal handler may use it."""

from __future__ import annotations

import collections
import contextlib
import errno
import os
import threading

from torchx_prof import protocol
from torchx_prof.host.clock import SYSTEM_CLOCK, Clock
from torchx_prof.terminal import say

# These would pile up while the FIFO is full. Later events repeat the first two, and the log may have gaps.
_EXPENDABLE = (protocol.Progress, protocol.Step, protocol.Logged)
_DRAIN_LIMIT_S = 2.0


class Channel:
    def __init__(self, scratch: str, rank: int, clock: Clock = SYSTEM_CLOCK) -> None:
        self._scratch = scratch
        self._rank = rank
        self._clock = clock
        self._fifo = os.path.join(scratch, protocol.EVENTS)
        self._unsent: collections.deque[bytes] = collections.deque()
        self._said: set[str] = set()
        # By number, so that reading one twice does no harm.
        self._orders: dict[int, protocol.Order | None] = {}
        # Re-entrant, since a signal handler may run in the middle of a call on its own thread.
        self._lock = threading.RLock()

    def send(self, event: protocol.Event) -> None:
        """Never blocks or raises. What a full FIFO refuses goes out with the next event."""
        lines = protocol.encode_event(event)
        with self._lock:
            if not (self._unsent and isinstance(event, _EXPENDABLE)):
                self._unsent.extend(lines)
            self.flush()

    def flush(self) -> bool:
        """Send what is waiting, and say whether anyone still reads."""
        try:
            # Opened each time: programs close descriptors that they do not know, and reuse the numbers.
            fifo = os.open(self._fifo, os.O_WRONLY | os.O_NONBLOCK | os.O_APPEND)
            try:
                self._write_unsent(fifo)
            finally:
                os.close(fifo)
        except OSError as error:
            return error.errno not in (errno.ENXIO, errno.ENOENT, errno.EPIPE)
        return True

    def drain(self) -> None:
        """Before the process ends: give the supervisor a moment to make room for what is waiting."""
        deadline = self._clock.monotonic() + _DRAIN_LIMIT_S
        while self._unsent and self.flush() and self._clock.monotonic() < deadline:
            self._clock.sleep(0.005)

    def note(self, text: str) -> None:
        self._say_once(protocol.Note(text), text)

    def fault(self, text: str) -> None:
        self._say_once(protocol.Fault(text), f"profiling is off, and training goes on: {text}")

    def stop_reason(self) -> str | None:
        stops = [order for order in self._read_orders() if isinstance(order, protocol.Stop)]
        if stops:
            return stops[-1].reason
        return None if os.path.exists(self._fifo) else "the scratch folder was deleted"

    def abandoned(self) -> bool:
        return any(isinstance(order, protocol.Abandon) for order in self._read_orders()) or not self.flush()

    def released(self) -> bool:
        return any(isinstance(order, protocol.Release) for order in self._read_orders())

    def added_windows(self) -> list[protocol.AddWindow]:
        return [order for order in self._read_orders() if isinstance(order, protocol.AddWindow)]

    def _write_unsent(self, fifo: int) -> None:
        with self._lock:
            while True:
                # Taken off before the write, so that a signal handler cannot send it a second time.
                try:
                    line = self._unsent.popleft()
                except IndexError:
                    return
                try:
                    os.write(fifo, line)
                except OSError:
                    self._unsent.appendleft(line)
                    raise

    def _say_once(self, event: protocol.Note | protocol.Fault, message: str) -> None:
        with self._lock:
            if event.text in self._said:
                return
            self._said.add(event.text)
        say(f"rank {self._rank}: {message}")
        self.send(event)

    def _read_orders(self) -> list[protocol.Order | None]:
        """All that the supervisor has given so far."""
        with self._lock:
            first = len(self._orders)
            with contextlib.suppress(OSError):
                self._orders.update(enumerate(protocol.read_orders(self._scratch, first), first))
            return list(self._orders.values())
