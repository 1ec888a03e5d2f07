"""Runs one rank: starts its program, records what becomes of it, and ends with its exit code."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from dataclasses import replace

from torchx_prof.errors import RunFailed
from torchx_prof.host.children import ChildProcesses
from torchx_prof.host.clock import SYSTEM_CLOCK, Clock
from torchx_prof.host.processes import PASSED_ON
from torchx_prof.node import closing, logs, signals
from torchx_prof.node.barrier import NodeBarrier
from torchx_prof.node.capture import verdict
from torchx_prof.node.capture.capture import Capture
from torchx_prof.node.capture.start import start_capture
from torchx_prof.node.facts import FactsRecorder
from torchx_prof.node.metrics.gpu_metrics import MetricsRequired
from torchx_prof.node.post_mortem import PostMortem
from torchx_prof.node.program import Program
from torchx_prof.node.record import RankRecord, new_status
from torchx_prof.node.shutdown import ShutdownPolicy
from torchx_prof.node.task import Task
from torchx_prof.node.watch.watch import Watch, start_watch
from torchx_prof.rundir import outcome
from torchx_prof.terminal import say


def supervise(task: Task) -> int:
    try:
        children = ChildProcesses()
        facts = FactsRecorder(task, children, SYSTEM_CLOCK) if task.speaks_for_job else None
        supervisor = Supervisor(
            task, children, Program(children), signals.Signals(), SYSTEM_CLOCK, facts=facts
        )
    except Exception as error:
        return _become_program(task, error)
    return supervisor.run()


def _become_program(task: Task, error: Exception) -> int:
    say(f"rank {task.rank}: training goes on unprofiled: {_fault(error)}")
    with contextlib.suppress(Exception):
        status = replace(new_status(task.rank), status="missing", reason=_fault(error), settled=True)
        task.attempt.find().write_status(status)
    if task.profile.strict:
        return 1
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PASSED_ON)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvpe(task.command[0], task.command, task.env)
    except OSError as failure:
        say(f"error: the program could not start ({task.command[0]}: {failure.strerror})")
        return 127 if isinstance(failure, FileNotFoundError) else 126


def _fault(error: Exception) -> str:
    return f"a fault in the supervisor: {type(error).__name__}: {error}"


class Supervisor:
    """Holds the program. Its other work runs under `_isolate_profiler_errors`, and cannot fail a job."""

    def __init__(
        self,
        task: Task,
        children: ChildProcesses,
        program: Program,
        inbox: signals.Signals,
        clock: Clock,
        capture_starter: Callable[..., Capture] = start_capture,
        watch_starter: Callable[..., Watch] = start_watch,
        facts: FactsRecorder | None = None,
    ) -> None:
        self._task, self._children, self._program = task, children, program
        self._signals, self._clock, self._start_capture = inbox, clock, capture_starter
        self._record = RankRecord(task.attempt, task.rank, task.world_size, clock)
        self._shutdown = ShutdownPolicy(task, program, self._record, clock)
        self._post_mortem = PostMortem(task, clock)
        self._ended = NodeBarrier("ended", task, clock)
        self.exit_code: int | None = None  # the rank's, once the program has ended
        self._capture: Capture | None = None
        self._start_watch = watch_starter
        self._watch: Watch | None = None
        self._facts = facts
        self._lost: str | None = None  # why a rank that should be profiled is not
        self._pointer_to_log: str | None = None
        self._failed_by_itself = False  # and not because it was being ended

    def run(self) -> int:
        try:
            self.start()
        except Exception as error:
            return _become_program(self._task, error)
        while self.poll():
            pass
        assert self.exit_code is not None
        return self.exit_code

    def start(self) -> None:
        """Raises only for a fault of ours that has kept the program from starting."""
        try:
            self._start_program()
        except (MetricsRequired, RunFailed) as error:
            self._lost = self._shutdown.cause = str(error)
            self._record.say(f"error: {error}")
            self._program.returncode = 1
        except Exception:
            if not self._program.started:
                raise
        task = self._task
        with self._isolate_profiler_errors():
            self._shutdown.program_started()
            if task.reports_if_last:
                self._ended.join()
        if self._capture is not None and task.profile.watches:
            with self._isolate_watch_errors():
                profiled = task.left_out is None and not self._lost
                self._watch = self._start_watch(
                    task, self._capture, self._program, self._record, self._clock, profiled
                )
        with self._isolate_profiler_errors():
            self._update_status()

    def poll(self) -> bool:
        """Wait briefly for something to happen, and act on it. False once the rank has ended."""
        self._poll_facts()
        if self._program.returncode is None:
            self._wait()
            with self._isolate_profiler_errors():
                self._shutdown.tick(self._capture)
        elif self.exit_code is None:
            returned, forced = self._program.returncode, self._shutdown.forced_code
            self.exit_code = forced if forced is not None else returned if returned >= 0 else 128 - returned
            with self._isolate_profiler_errors():
                self._record_ending(self.exit_code)
        elif self._capture and not self._capture.done:
            with self._isolate_profiler_errors():
                self._wait()
        else:
            for stage in (self._end_watch, self._record_result, self._end_facts, self._clean_up, self._close):
                with self._isolate_profiler_errors():
                    stage()
            return False
        return True

    def _start_program(self) -> None:
        task = self._task
        if task.left_out is None:
            self._lost = self._try_capture(task.profile.backend)
            if self._lost and task.profile.strict:
                raise RunFailed(f"{self._lost} (strict is on)")
            if self._lost:
                self._record.warn(f"training goes on unprofiled: {self._lost}")
        counts = (task.profile.after == "exit" or task.profile.watches) and task.trains
        if counts and not self._program.started and (why := self._try_capture("none")):
            who = "after=exit" if task.profile.after == "exit" else "the step log"
            self._record.warn(f"{who} cannot count this rank's steps: {why}")
        if not self._program.started:
            self._program.start_alone(task.command, task.env)

    def _try_capture(self, backend: str) -> str | None:
        try:
            self._capture = self._start_capture(
                self._task, backend, self._children, self._program, self._record, self._clock
            )
        except MetricsRequired:
            raise
        except Exception as error:
            return str(error) if isinstance(error, RunFailed) else _fault(error)
        return None

    @contextlib.contextmanager
    def _isolate_profiler_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            capture, self._capture = self._capture, None
            self._lost = self._lost or _fault(error)
            if capture is not None:
                with contextlib.suppress(Exception):
                    capture.abandon(self._lost)
            self._end_watch()
            with contextlib.suppress(Exception):
                self._record.warn(f"profiling is off, and training goes on: {_fault(error)}")
                self._update_status()

    @contextlib.contextmanager
    def _isolate_watch_errors(self) -> Iterator[None]:
        """The planned windows go on without the watch."""
        try:
            yield
        except Exception as error:
            watch, self._watch = self._watch, None
            with contextlib.suppress(Exception):
                self._record.warn(f"the step log is off, and training goes on: {_fault(error)}")
                if watch is not None:
                    watch.close()

    def _poll_watch(self) -> bool:
        with self._isolate_watch_errors():
            changed = self._watch is not None and self._watch.poll()
            if self._watch is not None and (cause := self._watch.hangs.cancel_cause):
                self._shutdown.cancel(cause, self._capture)
            return changed
        return True

    def _end_watch(self) -> None:
        watch, self._watch = self._watch, None
        if watch is not None:
            with self._isolate_watch_errors():
                watch.close()

    def _poll_facts(self) -> None:
        if self._facts is not None:
            capture = self._capture
            under_nsys = self._task.profile.backend == "nsys" and not (self._lost or self._task.left_out)
            # A fault here must cost neither the job nor its profile.
            with contextlib.suppress(Exception):
                versions = capture.agents.versions if capture else {}
                due = self.exit_code is not None or bool(capture and capture.agents.loaded)
                self._facts.poll(versions, under_nsys, due)

    def _end_facts(self) -> None:
        if self._facts is not None:
            self._facts.close()

    def _wait(self) -> None:
        program = self._program
        hurried = self._shutdown.cause or program.returncode is not None
        sources = [*program.waitable] if program.returncode is None else []
        with self._isolate_profiler_errors():
            sources += self._capture.waitable if self._capture else []
        self._signals.wait(sources, 0.05 if hurried else 0.25)
        self._children.reap()
        program.poll()
        with self._isolate_profiler_errors():
            self._children.stalls.look(for_importers=bool(self._capture and self._capture.saving))
            self._post_mortem.read_memory(program.pid, self._capture.agents if self._capture else None)
            if capture := self._capture:
                stepped = capture.agents.steps_seen != self._record.status.steps_seen
                # The node's pulse has every rank's count, at a cost that does not grow with the ranks.
                progressed = stepped and self._watch is None and self._record.progress_is_due()
                if capture.poll() | self._poll_watch() or progressed:
                    self._update_status()
        for number in self._signals.received():
            with self._isolate_profiler_errors():
                self._shutdown.on_signal(number, self._capture)
            if number not in signals.OURS:
                self._shutdown.pass_on(number)

    def _record_ending(self, code: int) -> None:
        shutdown, status, returned = self._shutdown, self._record.status, self._program.returncode or 0
        how = signals.ending(returned)
        if self._program.error:
            how = f"could not start ({self._task.command[0]}: {self._program.error})"
            self._record.say(f"error: the program {how}")
        ended_ns = shutdown.killed_ns or self._clock.time_ns()
        with self._isolate_profiler_errors():
            if capture := self._capture:
                capture.program_ended(f"the program {how}", failed=bool(returned))
                # A program fails when it begins to exit, unless a peer's failure got it killed meanwhile.
                if not (shutdown.cause and returned < 0):
                    ended_ns = capture.agents.exit_began_ns or ended_ns
                if returned and capture.agents.exception:
                    how += f" after an uncaught {capture.agents.exception}"
        how += shutdown.program_ended(returned)
        if returned and not code and not shutdown.cause:
            self._record.warn(f"after its last window, the program {how}")
        # Settled now: a TERM that comes while the windows are saved gives `shutdown` a cause too.
        self._failed_by_itself = bool(code) and not shutdown.cause
        if self._failed_by_itself and not self._program.error:
            self._pointer_to_log = logs.pointer_to_log()
        status.exit_code, status.ending = code, shutdown.cause or (f"the program {how}" if code else None)
        status.state, status.ended_ns = "saving", ended_ns
        if code:
            self._record_failure(self._failure(code, f"rank {status.rank} {how}", ended_ns))
        self._update_status()

    def _failure(self, code: int, own_cause: str, ended_ns: int) -> outcome.Failure:
        """Slurm may end a rank for a victim's failure while that rank, the cause, is still on its way out."""
        shutdown, status = self._shutdown, self._record.status
        peers = shutdown.peer_failure()
        if shutdown.cause is None or (peers is not None and not peers.interrupted):
            with self._isolate_profiler_errors():
                agents = self._capture.agents if self._capture else None
                returned = self._program.returncode or 0
                since_ns = (shutdown.ending_since_ns or ended_ns) if shutdown.cause else None
                status.crash = self._post_mortem.crash(agents, returned, ended_ns, since_ns)
        if status.crash is not None and not status.crash.follows_peer:
            return outcome.Failure(status.rank, code, ended_ns, own_cause, interrupted=False)
        follows_peer = status.crash is not None or peers is not None
        cause = shutdown.cause or own_cause
        return outcome.Failure(status.rank, code, ended_ns, cause, shutdown.interrupted, follows_peer)

    def _record_failure(self, failure: outcome.Failure) -> None:
        with self._record.writing():
            outcome.record_failure(self._task.attempt.find(), failure)
            self._shutdown.tell_peers()
            return
        if self._task.batch_log is not None:
            with contextlib.suppress(OSError):
                logs.write_failure(self._task.batch_log, self._task.attempt.number, failure)

    def _record_result(self) -> None:
        status = self._record.status
        status.exit_code, status.state = self.exit_code, "ended"
        if self._failed_by_itself and (failure := self._shutdown.peer_failure()):
            status.ending = f"{status.ending}, once {failure.cause}"
        self._update_status()
        if self._task.left_out is None and not self._lost and status.status != "complete":
            # Only its first line: the others quote this same log.
            self._record.say(f"the profile is {status.status}: {str(status.reason).splitlines()[0]}")

    def _clean_up(self) -> None:
        self._program.release()
        try:
            self._shutdown.leave()
            capture, self._capture = self._capture, None
            if capture is not None:
                capture.close()
        finally:
            self._children.end_strays()

    def _close(self) -> None:
        if self._task.reports_if_last:
            with self._record.writing():
                closing.close_if_last(self._task.attempt, self._ended)
            logs.wait_until_copied(self._record.status.logs)

    def _update_status(self) -> None:
        status, capture, task = self._record.status, self._capture, self._task
        if capture is not None:
            status.steps_seen, status.first_step = capture.agents.steps_seen, capture.agents.first_step
        if task.left_out is not None:
            status.status, status.reason, status.settled = "not_profiled", task.left_out, True
        elif capture is not None and not self._lost:
            status.windows = capture.statuses()
            status.settled = capture.settled
            if task.profile.steps == "none" and all(w.status == "pending" for w in status.windows):
                status.status, status.reason = verdict.judge_without_windows(
                    status, capture.agents, capture.fault
                )
            else:
                status.status, status.reason = verdict.judge_rank(
                    status, capture.statuses(status.ending), capture.window_is_open or capture.saving
                )
            if self._pointer_to_log and not status.steps_seen and status.reason:
                status.reason += f"; {self._pointer_to_log}"
        elif not status.settled:
            status.windows = [window.interrupted(str(self._lost)) for window in status.windows]
            status.status, status.reason = "partial" if status.windows else "missing", self._lost
            status.settled = True
        self._record.save()
