"""What the agents of a rank have said about their processes."""

from __future__ import annotations

import collections
import math

from torchx_prof import protocol
from torchx_prof.host.clock import Clock
from torchx_prof.node.record import shortened
from torchx_prof.rundir.crash import Crash
from torchx_prof.rundir.step_log import end_of

# In case nobody takes them.
_MOST_LOGGED = 1024
_MOST_CRASHES = 64


class AgentLog:
    def __init__(self, clock: Clock, first_step: int = 0) -> None:
        self._clock = clock
        self.imported = False
        self.loaded = False
        self.versions: dict[str, str] = {}
        self.stuck = False
        self.trainers: set[int] = set()  # the processes that have opened a window
        self.first_step = first_step
        self.steps_seen = 0
        self.fault: str | None = None
        self.exception: str | None = None
        self.exit_began_ns: int | None = None
        self.finished = False
        self.stepped_at: float | None = None  # when the last step ended, by the monotonic clock
        self.collective_timeout_s: int | None = None
        # The processes that have taken on the agent, each with the rank in its step log.
        self.ranks: dict[int, int | None] = {}
        self.crashes: collections.deque[Crash] = collections.deque(maxlen=_MOST_CRASHES)
        self._guards: dict[int, list[int]] = {}
        self._logged: collections.deque[protocol.Logged] = collections.deque(maxlen=_MOST_LOGGED)

    def guards(self, number: int) -> bool:
        """Whether only an agent's handler keeps this signal from ending the program."""
        return any(number in numbers for numbers in self._guards.values())

    def take_logged(self) -> list[protocol.Logged]:
        taken = list(self._logged)
        self._logged.clear()
        return taken

    def lose_contact(self) -> None:
        self._guards.clear()

    def hear(self, event: protocol.Event) -> None:
        match event:
            case protocol.Imported():
                self.imported = True
                # A script may run other environments before its trainer, and after it.
                if not (self.loaded and self.versions):
                    self.versions = event.versions
            case protocol.Loaded():
                self.loaded, self.exit_began_ns, self.exception = True, None, None
                self.ranks[event.pid] = None
            case protocol.Numbered():
                self.first_step = event.first_step
            case protocol.Logged():
                self._logged.append(event)
                self._count(end_of(event.batch))
                self.ranks[event.pid] = event.batch.rank
                self._stepped(event.idle_us / 1e6)
            case protocol.CollectiveTimeout():
                self.collective_timeout_s = event.seconds
            case protocol.Crashed():
                self.crashes.append(event.crash)
            case protocol.Stuck():
                self.stuck = True
            case protocol.Guard():
                self._guards[event.pid] = event.signals
            case protocol.Fault():
                self.fault = shortened(event.text)
            case protocol.Finished():
                self.finished = True
            case protocol.Opened():
                self.trainers.add(event.pid)
            case protocol.Step():
                self._count(event.step + 1)
                self._stepped()
            case protocol.Closed():
                self._count(event.steps[1])
            case protocol.Progress():
                self._count(event.steps)
                self.exit_began_ns = None
                self._stepped()
            case protocol.Exit():
                self._count(event.steps)
                self.exit_began_ns = self.exit_began_ns or self._clock.time_ns()
                self.exception = event.exception or self.exception

    def _stepped(self, ago_s: float = 0.0) -> None:
        self.stepped_at = max(self._clock.monotonic() - ago_s, self.stepped_at or -math.inf)

    def _count(self, next_step: int) -> None:
        self.steps_seen = max(self.steps_seen, next_step - self.first_step)
