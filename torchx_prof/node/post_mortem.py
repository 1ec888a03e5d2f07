"""Says how a rank's program died, from its agents' last words and from readings of its memory."""

from __future__ import annotations

import collections
import contextlib
import math
import shutil
import signal
from pathlib import Path

from torchx_prof.host import processes
from torchx_prof.host.clock import Clock
from torchx_prof.host.memory import JobCgroup, job_memory_limit
from torchx_prof.node import signals
from torchx_prof.node.capture.agent_log import AgentLog
from torchx_prof.node.task import Task
from torchx_prof.rundir.atomic import replacing
from torchx_prof.rundir.crash import Allocator, Crash, HostMemory

_READINGS = 5
_READ_EVERY_S = 0.2
# A signal may reach the program before it reaches us. None stands for a plain exit, as in a handler.
_BY_A_SIGNAL = (None, "KeyboardInterrupt", "SignalException")


class PostMortem:
    def __init__(self, task: Task, clock: Clock) -> None:
        self._task, self._clock = task, clock
        self._cgroup = JobCgroup()
        self._oom_kills = self._cgroup.oom_kills()
        self._program: int | None = None
        # Each process's latest reading in each of the last seconds.
        self._rss: dict[int, dict[int, int]] = collections.defaultdict(dict)
        self._job_bytes: int | None = None
        self._read_at = -math.inf

    def read_memory(self, program: int | None, agents: AgentLog | None) -> None:
        """A KILL leaves no time to ask."""
        now, self._program = self._clock.monotonic(), program
        if now - self._read_at < _READ_EVERY_S:
            return
        self._read_at = now
        for pid in filter(None, {program, *(agents.ranks if agents else ())}):
            if rss := processes.resident_bytes(pid):
                readings = self._rss[pid]
                readings[int(now)] = rss
                self._job_bytes = self._cgroup.used_bytes()
                if len(readings) > _READINGS:
                    del readings[min(readings)]

    def crash(
        self, agents: AgentLog | None, returncode: int, ended_ns: int, ending_since_ns: int | None
    ) -> Crash | None:
        """None for a program that only died because it was being ended, since `ending_since_ns`."""
        told = self._told(agents, ending_since_ns) if agents else None
        if told is None and ending_since_ns is not None:
            return None
        killed = returncode < 0 and ending_since_ns is None
        # A shell reports its child's KILL in this way.
        number = -returncode if killed else signal.SIGKILL if returncode == 128 + signal.SIGKILL else None
        if told is None or (number and not (told.exception or told.signal)):
            told = Crash(ended_ns, signal=signals.name(number) if number else None)
        if agents and told.pid is not None and told.pid != self._program and told.rank is None:
            told.rank = agents.ranks.get(told.pid)
        if agents and agents.steps_seen and told.signal is not None:
            told.step = agents.first_step + agents.steps_seen
        if told.signal == "SIGKILL" or told.exception == "MemoryError" or "signal: Killed" in told.message:
            told.memory = self._memory(told.pid)
        if told.allocator is not None:
            self._keep_snapshot(told.allocator, self._task.rank if told.rank is None else told.rank)
        return told

    def _told(self, agents: AgentLog, ending_since_ns: int | None) -> Crash | None:
        """Of a launcher's processes, the first that did not just lose a peer."""
        since_ns = -math.inf
        if agents.stepped_at is not None:
            # Training went on after earlier ones. A peer may still end the step that a rank died in.
            since_ns = self._clock.time_ns() - (self._clock.monotonic() - agents.stepped_at + 60) * 1e9
        found = [crash for crash in agents.crashes if crash.time_ns > since_ns]
        if ending_since_ns is not None:
            found = [
                crash
                for crash in found
                if crash.exception not in _BY_A_SIGNAL and crash.time_ns < ending_since_ns
            ]

        def order(crash: Crash) -> tuple[bool, bool, int]:
            # Any Python that a script runs may fail, and only the last one can have ended the script.
            trains = crash.pid in agents.ranks or crash.pid == self._program or crash.rank is not None
            return not trains, crash.follows_peer, crash.time_ns if trains else -crash.time_ns

        return min(found, key=order, default=None)

    def _memory(self, pid: int | None) -> HostMemory:
        trails = [self._rss[pid]] if pid in self._rss else list(self._rss.values())
        largest = max(trails, key=lambda readings: max(readings.values()), default={})
        oom_killed = self._cgroup.oom_kills() > self._oom_kills
        return HostMemory(
            job_memory_limit(self._task.env), list(largest.values()), self._job_bytes, oom_killed
        )

    def _keep_snapshot(self, allocator: Allocator, rank: int) -> None:
        source, allocator.snapshot = allocator.snapshot, None
        if source is not None:
            with contextlib.suppress(OSError):
                attempt = self._task.attempt.find()
                with replacing(path := attempt.path / "oom" / f"rank{rank}.memory.pickle") as draft:
                    shutil.copyfile(source, draft)
                allocator.snapshot = str(Path(path).relative_to(attempt.run.path))
