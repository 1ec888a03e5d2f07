"""Runs one rank: starts its program, records what becomes of it, and ends with its exit code."""

from __future__ import annotations

import contextlib
import select
import time
from collections.abc import Iterator

from torchx_prof.errors import RunFailed
from torchx_prof.node import closing, last_lines, signals, verdict
from torchx_prof.node.capture import Capture
from torchx_prof.node.gpu_metrics import MetricsRequired
from torchx_prof.node.processes import Family
from torchx_prof.node.program import Program
from torchx_prof.node.record import RankRecord
from torchx_prof.node.steering import Steering
from torchx_prof.node.task import Task
from torchx_prof.rundir import outcome


class Supervisor:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._family = Family()
        self._program = Program(self._family)
        self._signals = signals.Signals()
        self._record = RankRecord(task.attempt, task.rank)
        self._steering = Steering(task, self._program, self._record)
        self._capture: Capture | None = None
        self._lost: str | None = None  # why a rank that should be profiled is not

    def run(self) -> int:
        try:
            self._start()
        except (MetricsRequired, RunFailed) as error:
            self._lost = self._steering.cause = str(error)
            self._record.say(f"error: {error}")
            self._program.returncode = 1
        self._update_status()
        while self._program.returncode is None:
            self._wait()
            self._steering.tick(self._capture)
        code = self._record_ending()
        while self._capture and not self._capture.done:
            self._wait()
        return self._finish(code)

    def _start(self) -> None:
        task = self._task
        if task.left_out is None:
            self._lost = self._try_capture(task.profile.backend)
            if self._lost and task.profile.strict:
                raise RunFailed(f"{self._lost} (strict is on)")
            if self._lost:
                self._record.warn(f"training goes on unprofiled: {self._lost}")
        must_count = task.profile.after == "exit" and task.trains and not self._program.started
        if must_count and (why := self._try_capture("none")):
            self._record.warn(f"after=exit cannot count this rank's steps: {why}")
        if not self._program.started:
            self._program.start_alone(task.command, task.env)

    def _try_capture(self, backend: str) -> str | None:
        try:
            self._capture = Capture(self._task, self._family, self._record, self._program, backend)
            self._capture.start()
        except Exception as error:
            self._drop_capture()
            if isinstance(error, MetricsRequired):
                raise
            return str(error) if isinstance(error, RunFailed) else f"{type(error).__name__}: {error}"
        return None

    def _drop_capture(self) -> None:
        capture, self._capture = self._capture, None
        if capture is not None:
            capture.close()

    @contextlib.contextmanager
    def _at_the_profiles_expense(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._lost = f"a fault in the supervisor: {type(error).__name__}: {error}"
            self._record.warn(f"profiling is off, and training goes on: {self._lost}")
            capture, self._capture = self._capture, None
            if capture is not None:
                # Its scratch folder stays: the program still writes there, and it may hold a trace.
                capture.interrupt(self._lost)
                capture.release()

    def _wait(self) -> None:
        capture, program = self._capture, self._program
        hurried = self._steering.cause or program.returncode is not None
        sources = [self._signals.fd, *(capture.waitable if capture else [])]
        sources += program.waitable if program.returncode is None else []
        select.select(sources, [], [], 0.05 if hurried else 0.25)
        self._family.reap()
        program.poll()
        with self._at_the_profiles_expense():
            stepped = capture and capture.log.steps_seen != self._record.status.steps_seen
            if capture and (capture.poll() or (stepped and self._record.progress_is_due())):
                self._update_status()
        for number in self._signals.received():
            self._steering.on_signal(number, self._capture)

    def _record_ending(self) -> int:
        steering, status, returned = self._steering, self._record.status, self._program.returncode or 0
        own_code = returned if returned >= 0 else 128 - returned
        code = own_code if steering.forced_code is None else steering.forced_code
        how = f"was killed by {signals.name(-returned)}" if returned < 0 else f"exited with code {returned}"
        if self._program.error:
            how = f"could not start ({self._task.command[0]}: {self._program.error})"
            self._record.say(f"error: the program {how}")
        ended_ns = steering.killed_ns or time.time_ns()
        with self._at_the_profiles_expense():
            if capture := self._capture:
                capture.program_ended(f"the program {how}")
                ended_ns = capture.log.exit_began_ns or ended_ns
                if returned and capture.log.exception:
                    how += f" after an uncaught {capture.log.exception}"
        if own_code and not code and not steering.cause:
            self._record.warn(f"after its last window, the program {how}")
        if code:
            cause = steering.cause or f"rank {status.rank} {how}"
            failure = outcome.Failure(status.rank, code, ended_ns, cause, steering.interrupted)
            with self._record.writing():
                outcome.record_failure(self._task.attempt, failure)
        status.exit_code, status.ending = code, steering.cause or (f"the program {how}" if code else None)
        status.state = "saving"
        self._update_status()
        return code

    def _finish(self, code: int) -> int:
        status = self._record.status
        if code and not self._steering.cause and (failure := self._steering.peer_failure()):
            status.ending = f"{status.ending}, once {failure.cause}"
        status.state = "ended"
        self._update_status()
        if self._task.left_out is None and not self._lost and status.status != "complete":
            self._record.say(f"the profile is {status.status}: {status.reason}")
        self._steering.leave()
        self._program.release()
        self._drop_capture()
        self._family.end_strays()
        if self._task.reports_if_last:
            with self._record.writing():
                closing.close_if_last(self._task.attempt, self._task.rank, self._task.world_size)
            last_lines.wait_until_copied(status.logs)
        return code

    def _update_status(self) -> None:
        status, capture, task = self._record.status, self._capture, self._task
        status.steps_seen = capture.log.steps_seen if capture else status.steps_seen
        if task.left_out is not None:
            status.status, status.reason, status.settled = "not_profiled", task.left_out, True
        elif self._lost or capture is None:
            status.status, status.reason = "partial" if status.windows else "missing", self._lost
            status.settled = True
        else:
            status.windows = capture.windows()
            status.settled = len(status.windows) == task.profile.window_count and not capture.saving
            status.status, status.reason = verdict.judge_rank(
                status, capture.window_is_open or capture.saving
            )
        self._record.save()
