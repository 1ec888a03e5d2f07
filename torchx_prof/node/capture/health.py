"""Decides when a rank's profiling is beyond saving, so that neither the program nor the job waits for it."""

from __future__ import annotations

import time

from torchx_prof import protocol
from torchx_prof.host.scratch import Scratch, trouble
from torchx_prof.host.stalls import StallWatch
from torchx_prof.node.capture.agent_log import AgentLog
from torchx_prof.node.program import Program
from torchx_prof.nsys.session import NsysSession
from torchx_prof.options.profile import Profile


class Health:
    def __init__(
        self, profile: Profile, scratch: Scratch, log: AgentLog, program: Program, stalls: StallWatch
    ) -> None:
        self.fault: str | None = None  # what has put an end to profiling
        self._profile, self._scratch, self._log = profile, scratch, log
        self._program, self._stalls = program, stalls

    def check(self, nsys: NsysSession | None, ended_at: float | None, interrupted: bool) -> None:
        """`ended_at` is when the program ended, if it has."""
        if not self._scratch.exists():
            self._give_up(nsys, str(trouble(self._scratch.path)))
            self._log.lose_contact(str(self.fault))
        if nsys is None:
            return
        if self._stalls.stopped_nsys:
            self._give_up(nsys, self._stalls.stopped_nsys)
        elif self._log.stuck or self._overdue(nsys, ended_at):
            slow = f"nsys did not finish writing within {self._profile.save_timeout} s; raise `save_timeout`"
            self._give_up(nsys, nsys.death or slow)
        elif self._program.keeper_was_killed:
            # nsys ends its session with that process, and may yet save what it has.
            self._stop_profiling("the keeper, the process that nsys had launched, was killed")
        if nsys.can_record:
            return
        self._scratch.leave_note(protocol.ABANDON)
        closed = sum(bool(window.closing_since) for window in self._log.windows.values())
        if nsys.death:
            self._give_up(nsys, nsys.death)
        elif not (nsys.running or ended_at or interrupted or closed == self._profile.window_count):
            self._stop_profiling(f"nsys ended before the program did ({nsys.said or 'it gave no reason'})")

    def _overdue(self, nsys: NsysSession, ended_at: float | None) -> bool:
        profile, waits = self._profile, [ended_at] if ended_at else []
        # nsys writes `all` once the program has ended, and old versions write after the last window.
        last = self._log.windows.get(profile.window_count - 1)
        if profile.steps != "all" and last and last.closing_since and not last.handed_over:
            waits.append(last.closing_since)
        return bool(waits) and time.monotonic() - min(waits) > profile.save_timeout and nsys.running

    def _stop_profiling(self, reason: str) -> None:
        if self.fault is None:
            self.fault = reason
            self._scratch.leave_note(protocol.STOP, reason)

    def _give_up(self, nsys: NsysSession | None, reason: str) -> None:
        self._stop_profiling(reason)
        if nsys is not None and not nsys.gave_up:
            nsys.gave_up = self.fault
            self._scratch.leave_note(protocol.ABANDON)
            nsys.kill()
