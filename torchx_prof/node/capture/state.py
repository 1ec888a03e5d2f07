"""What is known about a rank's capture. The capture and its backend both read it and add to it."""

from __future__ import annotations

from typing import NamedTuple

from torchx_prof import protocol
from torchx_prof.host.clock import Clock
from torchx_prof.node.capture.agent_link import AgentLink
from torchx_prof.node.capture.agent_log import AgentLog
from torchx_prof.node.capture.window import TrackedSchedule


class Happened(NamedTuple):
    reason: str
    at: float


class CaptureState:
    def __init__(self, steps: str, link: AgentLink, clock: Clock, first_step: int = 0) -> None:
        self.link = link
        self.clock = clock
        self.schedule = TrackedSchedule(steps)
        self.agents = AgentLog(clock, first_step)
        self.fault: str | None = None  # what has put an end to profiling
        self.interruption: Happened | None = None  # the job is ending, or may be
        self.program_end: Happened | None = None

    def stop_profiling(self, fault: str) -> None:
        if self.fault is None:
            self.fault = fault
            self.link.send(protocol.Stop(fault))

    def interrupt(self, reason: str) -> None:
        if self.interruption is None:
            self.interruption = Happened(reason, self.clock.monotonic())
            self.link.send(protocol.Stop(reason))

    def seconds_since(self, happened: Happened) -> float:
        return self.clock.monotonic() - happened.at
