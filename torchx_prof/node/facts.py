"""On one rank of a job: has a worker record the job's versions and commit, while training goes on."""

from __future__ import annotations

import contextlib
import json
import subprocess
from collections.abc import Mapping
from typing import NamedTuple

from torchx_prof.host.children import ChildProcesses
from torchx_prof.host.clock import Clock
from torchx_prof.host.runtime import python_command
from torchx_prof.node.task import Task

# One worker is enough for a program that imports torch this soon.
_AWAIT_VERSIONS_S = 10.0
# Only a job that is shorter than the worker waits for it.
_LAST_WAIT_S = 3.0


class FactsOrder(NamedTuple):
    run_dir: str
    run_key: str
    attempt: int
    command: str | None
    versions: dict[str, str]
    nsys: str | None  # the program to ask for its version, and where to look for it
    path: str | None
    asks_git: bool


class FactsRecorder:
    """Its workers run one at a time, so `run.json` has a single writer."""

    def __init__(self, task: Task, children: ChildProcesses, clock: Clock) -> None:
        self._task, self._children, self._clock = task, children, clock
        self._latest_start = clock.monotonic() + _AWAIT_VERSIONS_S
        self._versions: dict[str, str] = {}
        self._under_nsys = False
        self._ordered: dict[str, str] | None = None
        self._worker: subprocess.Popen[bytes] | None = None

    def poll(self, versions: Mapping[str, str], under_nsys: bool, due: bool) -> None:
        """`due` says not to wait for versions any longer: the program trains already, or has ended."""
        self._versions = dict(versions) or self._versions
        self._under_nsys |= under_nsys
        if self._worker is not None and self._worker.poll() is not None:
            self._end_worker()
        if self._worker is None and (self._versions or due or self._clock.monotonic() >= self._latest_start):
            self._start_if_needed()

    def close(self) -> None:
        deadline = self._clock.monotonic() + _LAST_WAIT_S
        self.poll({}, False, due=True)
        while self._worker is not None and self._clock.monotonic() < deadline:
            self._clock.sleep(0.01)
            self.poll({}, False, due=True)
        self._end_worker()

    def _start_if_needed(self) -> None:
        if self._ordered == self._versions:
            return
        task, first = self._task, self._ordered is None
        self._ordered = self._versions
        order = FactsOrder(
            run_dir=task.attempt.handle,
            run_key=task.attempt.key,
            attempt=task.attempt.number,
            command=task.recorded_command,
            versions=self._versions,
            nsys=task.nsys if first and self._under_nsys else None,
            path=task.env.get("PATH"),
            asks_git=first and not task.runs_copy,
        )
        command = python_command("workers.record_facts", json.dumps(order._asdict()), bare=True)
        with contextlib.suppress(OSError):
            self._worker = self._children.start(command, stdout=subprocess.DEVNULL)

    def _end_worker(self) -> None:
        """With whatever git has started."""
        if self._worker is not None:
            self._children.kill_group(self._worker)
            self._worker = None
