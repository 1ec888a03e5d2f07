"""What the agents of a rank have said so far."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Any

from torchx_prof.rundir.status import FileKind


@dataclass
class Window:
    index: int
    # Its place among those that opened, which is how nsys numbers its reports.
    position: int | None = None
    open_in: set[int] = field(default_factory=set)
    steps: set[int] = field(default_factory=set)
    cut: str | None = None
    late: str | None = None  # why its first steps may be lacking
    used_cuda: bool = False
    closing_since: float | None = None
    # Kind, path and pid of the files that wait to be saved.
    files: list[tuple[FileKind, str, int]] = field(default_factory=list)
    handed_over: bool = False

    @property
    def is_open(self) -> bool:
        return bool(self.open_in) and self.cut is None


class AgentLog:
    def __init__(self) -> None:
        self.windows: dict[int, Window] = {}
        self.imported = False
        self.loaded = False
        self.stuck = False
        # Each process that has opened a window, and the rank that a launcher gave it.
        self.trainers: dict[int, int | None] = {}
        self.steps_seen = 0
        self.fault: str | None = None
        self.exception: str | None = None
        self.exit_began_ns: int | None = None
        self.finished = False
        self._guards: dict[int, list[int]] = {}

    def window(self, index: int) -> Window:
        return self.windows.setdefault(index, Window(index))

    def opened(self, index: int) -> Window:
        window = self.window(index)
        if window.position is None:
            window.position = sum(other.position is not None for other in self.windows.values())
        return window

    def guards(self, number: int) -> bool:
        """Whether only an agent's handler keeps this signal from ending the program."""
        return any(number in numbers for numbers in self._guards.values())

    def lose_contact(self, reason: str) -> None:
        """No agent can be heard from again."""
        self._guards.clear()
        for window in self.windows.values():
            window.cut = window.cut or (reason if window.open_in else None)
            window.open_in.clear()

    def hear(self, message: dict[str, Any]) -> None:
        event, pid = message["event"], message["pid"]
        if "window" in message:
            self._hear_of_window(event, pid, message)
        elif event == "loaded":
            self.loaded, self.exit_began_ns, self.exception = True, None, None
        elif event == "imported":
            self.imported = True
        elif event == "stuck":
            self.stuck = True
        elif event == "guard":
            self._guards[pid] = message["signals"]
        elif event == "fault":
            self.fault = message["text"]
        elif event == "finished":
            self.finished = True
        elif event in ("progress", "exit"):
            self.steps_seen = max(self.steps_seen, message["steps"])
            self.exit_began_ns = (self.exit_began_ns or time.time_ns()) if event == "exit" else None
            self.exception = message.get("exception") or self.exception

    def _hear_of_window(self, event: str, pid: int, message: dict[str, Any]) -> None:
        window = self.window(message["window"])
        if event == "opened":
            self.opened(window.index).open_in.add(pid)
            self.trainers[pid] = message["rank"]
        elif event == "late":
            window.late = message["text"]
        elif event == "step":
            self._finished(window, range(message["step"], message["step"] + 1))
        elif event == "closing":
            window.closing_since = window.closing_since or time.monotonic()
        elif event == "file":
            window.files.append((message["kind"], message["path"], pid))
        elif event == "closed":
            window.open_in.discard(pid)
            window.used_cuda |= message["cuda"]
            window.cut = window.cut or message["cut"]
            self._finished(window, range(*message["steps"]))

    def _finished(self, window: Window, steps: range) -> None:
        window.steps.update(steps)
        self.steps_seen = max(self.steps_seen, steps.stop)
