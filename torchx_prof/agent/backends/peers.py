"""Lets the training processes under one nsys share its capture, through empty files in scratch.

The first to reach a window opens the capture, and closes it when the others have finished their steps.
It opens all later windows too, because nsys ignores a further capture range from any other process.
`enter` and `leave` wait, so they are not for the training thread.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable

from torchx_prof.agent.backends.backend import Unavailable
from torchx_prof.agent.channel import Channel
from torchx_prof.host import processes
from torchx_prof.host.clock import Clock

_WAIT_S = 60.0
_HURRIED_WAIT_S = 3.0
# nsys returns to the opener before the other processes have begun to record.
_SETTLE_S = 1.0


class Peers:
    def __init__(self, scratch: str, channel: Channel, clock: Clock) -> None:
        self._clock = clock
        self._folder = os.path.join(scratch, "peers")
        self._channel = channel
        self._opener = 0
        os.makedirs(self._folder, exist_ok=True)
        self._create(f"member.{os.getpid()}")

    def enter(self, window: int, start_capture: Callable[[], None]) -> None:
        with contextlib.suppress(FileExistsError):
            os.symlink(str(os.getpid()), os.path.join(self._folder, "opener"))
        self._opener = int(os.readlink(os.path.join(self._folder, "opener")))
        if self._opener == os.getpid():
            start_capture()
            if len(self._members()) > 1:
                self._clock.sleep(_SETTLE_S)
            self._create(f"open.{window}")
            return
        self._wait_for_opener(f"open.{window}", "open the window")
        if self._exists(f"closed.{window}") or not self._exists(f"open.{window}"):
            raise Unavailable("the process that drives this rank's nsys did not have it open at that step")

    def leave(self, window: int, end_capture: Callable[[], None], hurry: bool) -> None:
        self._create(f"done.{window}.{os.getpid()}")
        if self._opener == os.getpid():
            self._wait(lambda: self._all_done(window), "finish the window's steps", hurry)
            end_capture()
            self._create(f"closed.{window}")
        else:
            # This process must live until nsys has fetched its events.
            self._wait_for_opener(f"closed.{window}", "close the window")

    def resign(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(self._folder, f"member.{os.getpid()}"))

    def _members(self) -> list[int]:
        names = (name.partition(".") for name in os.listdir(self._folder))
        return [int(pid) for kind, _, pid in names if kind == "member" and processes.identity(int(pid))]

    def _all_done(self, window: int) -> bool:
        # A parent that built an optimizer is waiting for its children, not training beside them.
        return all(self._exists(f"done.{window}.{pid}") for pid in self._members() if pid != os.getppid())

    def _wait_for_opener(self, name: str, what: str) -> None:
        self._wait(lambda: self._exists(name) or self._opener not in self._members(), what)

    def _wait(self, ready: Callable[[], bool], what: str, hurry: bool = False) -> None:
        started = self._clock.monotonic()
        while not ready():
            waited = self._clock.monotonic() - started
            if waited > _HURRIED_WAIT_S and (hurry or self._channel.stop_reason()):
                return
            if waited > _WAIT_S:
                self._channel.note(
                    f"waited {_WAIT_S:.0f} s for another process to {what}; the report may lack some steps"
                )
                return
            self._clock.sleep(0.01)

    def _exists(self, name: str) -> bool:
        return os.path.exists(os.path.join(self._folder, name))

    def _create(self, name: str) -> None:
        os.close(os.open(os.path.join(self._folder, name), os.O_CREAT, 0o600))
