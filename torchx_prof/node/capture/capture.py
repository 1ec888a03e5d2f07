"""A rank's profile, from the program's start until its last window is in the run folder."""

from __future__ import annotations

import os
import time

from torchx_prof import protocol
from torchx_prof.host import scratch
from torchx_prof.host.children import ChildProcesses
from torchx_prof.json_lines import LineReader
from torchx_prof.node.capture import verdict
from torchx_prof.node.capture.agent_log import AgentLog, Window
from torchx_prof.node.capture.agent_setup import agent_variables
from torchx_prof.node.capture.health import Health
from torchx_prof.node.capture.nsys_start import start_nsys
from torchx_prof.node.capture.save_queue import SaveOrder, SaveQueue
from torchx_prof.node.metrics.gpu_metrics import GpuMetrics, Nvml
from torchx_prof.node.program import Program
from torchx_prof.node.record import RankRecord
from torchx_prof.node.task import Task
from torchx_prof.nsys.session import NsysSession
from torchx_prof.rundir.status import WindowStatus

# How long the agent has to close the window by itself, before and after it has said that it will.
_AGENT_TURN_S = 1.0
_AGENT_CLOSING_S = 4.0
# How long nsys has to end by itself when it holds no window.
_NSYS_EXIT_S = 5.0


class Capture:
    def __init__(
        self, task: Task, children: ChildProcesses, record: RankRecord, program: Program, backend: str
    ) -> None:
        """`backend` is `none` for a rank that only counts steps."""
        self._task, self._children, self._record, self._program = task, children, record, program
        self._backend = backend
        self.log = AgentLog()
        self._saves = SaveQueue(children, record, task.profile.save_timeout)
        self._nsys: NsysSession | None = None
        self._metrics: GpuMetrics | None = None
        self._traces_cuda = backend == "torch"
        self._interrupted: tuple[str, float] | None = None
        self._ended: tuple[str, float] | None = None
        self._rescued = False
        name = f"{task.run_id}-{task.attempt.number}-{record.status.host}"
        self._scratch = scratch.Scratch(scratch.candidates(task.profile.scratch, task.env), name, task.rank)
        self._health = Health(task.profile, self._scratch, self.log, program, children.stalls)

    def start(self) -> None:
        task, folder = self._task, self._scratch.path
        os.mkfifo(folder / protocol.EVENTS)
        # Open for writing too, so that the FIFO does not end between one writer and the next.
        self._events = LineReader(os.open(folder / protocol.EVENTS, os.O_RDWR))
        env = task.env | agent_variables(task, self._backend, folder)
        if task.collects_metrics and self._backend != "none":
            nvml = Nvml(self._children, task.gpu_count, task.gpus_visible)
            self._metrics = GpuMetrics(nvml, self._record, required=task.profile.gpu_metrics == "on")
        if self._backend == "nsys":
            started = start_nsys(
                task, self._scratch, self._children, self._program, self._metrics, self._record
            )
            self._nsys, self._traces_cuda = started.session, started.traces_cuda
            self._program.start(task.command, env | started.variables)
            if task.profile.steps == "all" and self._metrics:
                self._metrics.begin_window()
            return
        if self._metrics:
            self._metrics.without_nsys()
        self._program.start_alone(task.command, env)

    @property
    def waitable(self) -> list[int]:
        return [self._events.fd, *self._saves.waitable, *(self._nsys.waitable if self._nsys else [])]

    @property
    def window_is_open(self) -> bool:
        all_along = self._nsys is not None and self._task.profile.steps == "all" and not self.log.windows
        return all_along or any(window.open_in and not self._rescued for window in self.log.windows.values())

    @property
    def saving(self) -> bool:
        """Whether something that was captured is still on its way to the run folder."""
        return self._saves.busy or self._awaits_files

    @property
    def _awaits_files(self) -> bool:
        waiting = (w for w in self.log.windows.values() if w.position is not None and not w.handed_over)
        return any(not window.is_open for window in waiting)

    @property
    def closing(self) -> bool:
        return any(window.is_open and window.closing_since for window in self.log.windows.values())

    @property
    def saved_by_force(self) -> bool:
        return self._nsys is not None and self._rescued and not self._nsys.needs_program

    @property
    def needs_program(self) -> bool:
        """Whether the program's death could still cost a window."""
        return self.window_is_open or self._rescued or self._awaits_files

    @property
    def ready_to_exit(self) -> bool:
        return self.log.finished and not self.saving and not self.window_is_open

    @property
    def done(self) -> bool:
        return self._ended is not None and not (self._nsys and self._nsys.running) and not self.saving

    def interrupt(self, reason: str) -> None:
        """Close the open window, by force if the program does not, and open no other."""
        if self._interrupted is None:
            self._interrupted = reason, time.monotonic()
            self._scratch.leave_note(protocol.STOP, reason)

    def release(self) -> None:
        self._scratch.leave_note(protocol.RELEASE)

    def abandon(self, reason: str) -> None:
        """Let the program run on, waiting for nothing. Scratch stays: it may hold a trace."""
        self._scratch.leave_note(protocol.STOP, reason)
        self._scratch.leave_note(protocol.ABANDON)
        self.release()
        if self._nsys is not None:
            # Nobody reads its output or watches it any more.
            self._nsys.kill()

    def program_ended(self, how: str) -> None:
        self._hear_agents()
        self._ended = how, time.monotonic()
        if self._nsys and self._task.profile.steps in ("all", "api") and not self.log.windows:
            # nsys may have recorded a program that never loaded the agent.
            window = self.log.opened(0)
            window.cut = how if self._program.returncode else None
        for window in self.log.windows.values():
            window.cut = window.cut or (how if window.open_in else None)

    def poll(self) -> bool:
        """Whether the rank's status has changed by more than its count of steps."""
        news, fault = self._hear_agents(), self._health.fault
        if self._nsys is not None:
            self._nsys.poll()
        self._health.check(self._nsys, self._ended and self._ended[1], self._interrupted is not None)
        if self._health.fault != fault and not self._record.status.settled and not self._ended:
            self._record.say(f"profiling is off, and training goes on: {self._health.fault}")
        if self._nsys is not None:
            self._rescue(self._nsys)
            if self._ended and not self._nsys.stopping and not self._nsys.importing:
                self._program.release()
            self._end_idle_nsys(self._nsys)
        for window in self.log.windows.values():
            if window.position is not None and not window.is_open:
                self._hand_over(window, window.position)
        return self._saves.poll() or news or self._health.fault != fault

    def _hear_agents(self) -> bool:
        messages = self._events.messages()
        for message in messages:
            self.log.hear(message)
            if message["event"] in ("note", "fault"):
                self._record.note(message["text"])
            elif message["event"] == "opened":
                self._opened(message["pid"], message["rank"])
            elif message["event"] == "closing":
                self._end_sampling(self.log.window(message["window"]))
        return any(message["event"] in ("note", "fault", "opened", "closed") for message in messages)

    def _opened(self, pid: int, rank: int | None) -> None:
        if self._metrics:
            self._metrics.begin_window()
        if rank is not None:
            self._record.status.launched_ranks[str(pid)] = rank

    def _end_sampling(self, window: Window) -> None:
        path = self._scratch.path / f"nvml-{window.index}.json"
        latest = window.index == max(self.log.windows)
        if self._metrics and latest and not window.handed_over and self._metrics.end_window(path):
            window.files.append(("nvml", str(path), 0))

    def _rescue(self, nsys: NsysSession) -> None:
        """A rank that is blocked in a collective runs no Python, so the agent cannot close its window."""
        if self._interrupted is None or self._ended or self._rescued or not self.window_is_open:
            return
        reason, since = self._interrupted
        window = next((w for w in self.log.windows.values() if w.open_in), None) or Window(0)
        patience = _AGENT_CLOSING_S if window.closing_since else _AGENT_TURN_S
        if time.monotonic() - since > patience and not nsys.is_writing(window.position or 0):
            self._rescued = True
            self.log.opened(window.index).cut = reason
            nsys.stop()

    def _end_idle_nsys(self, nsys: NsysSession) -> None:
        if self._ended and not self._awaits_files and time.monotonic() - self._ended[1] > _NSYS_EXIT_S:
            self._nsys = None
            nsys.kill()

    def _hand_over(self, window: Window, position: int) -> None:
        self._end_sampling(window)
        # The agent announces its own files just before it says that it has closed the window.
        if window.open_in and not self._ended and not self._rescued:
            return
        if window.handed_over and not (self._backend == "torch" and window.files):
            return
        no_trace = window.cut or "the agent wrote no trace"
        if self._nsys is not None:
            # Asked first, since nsys may finish and end between the two questions.
            running = self._nsys.running
            result = self._nsys.result(position)
            if result is None and running:
                return
            if result := result or self._nsys.take_raw_stream():
                window.files.insert(0, ("qdstrm" if result.suffix == ".qdstrm" else "trace", str(result), 0))
            no_trace = verdict.why_no_report(
                self._task.profile, window, self._fault_of(window), self._nsys.said
            )
        self._saves.add(self._order(window, scratch.trouble(self._scratch.path) or no_trace))
        window.files, window.handed_over = [], True

    def _fault_of(self, window: Window) -> str | None:
        return self._health.fault or (self._nsys.death if self._nsys else None) or window.late

    def _order(self, window: Window, no_trace: str) -> SaveOrder:
        task = self._task
        cut = window.cut and (self._interrupted[0] if self._interrupted else window.cut)
        several = task.launcher or len(self.log.trainers) > 1
        return SaveOrder(
            run_dir=task.attempt.handle,
            run_key=task.attempt.key,
            attempt=task.attempt.number,
            rank=task.rank,
            host=str(self._record.status.host),
            scratch=str(self._scratch.path),
            window=window.index,
            files=[(kind, path, f"pid{pid}." if pid and several else "") for kind, path, pid in window.files],
            steps=sorted(window.steps) if self.log.loaded else None,
            cut=cut,
            fault=self._fault_of(window),
            no_trace=no_trace,
            nsys=self._nsys.nsys if self._nsys else None,
            nsys_folder=self._nsys.install_folder if self._nsys and not self._nsys.death else None,
            expects_cuda=window.used_cuda and self._traces_cuda,
            expects_counters=self._record.status.metrics_source == "nsys",
            steps_are_marked=self._nsys is not None or task.profile.cpu_activity,
        )

    def windows(self) -> list[WindowStatus]:
        """Those saved so far, and a reason for each that can no longer open."""
        found, profile = dict(self._saves.windows), self._task.profile
        stopped_by = self._interrupted[0] if self._interrupted else None
        for index in range(profile.window_count if self.done or self._health.fault or self.log.fault else 0):
            if index not in found and self.log.windows.get(index, Window(index)).position is None:
                failed = bool(self._program.returncode)
                why = self._health.fault or verdict.why_never_opened(
                    profile, index, self.log, stopped_by, failed
                )
                found[index] = WindowStatus(index, "missing", why)
        return [found[index] for index in sorted(found)]

    def close(self) -> None:
        if self._metrics:
            self._metrics.close()
        if self._nsys and self._nsys.running:
            self._nsys.kill()
        if not self._saves.keep_scratch:
            self._scratch.remove()
