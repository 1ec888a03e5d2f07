"""A rank's profile: it takes each window from the agents' events to a verdict in the run folder."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from torchx_prof import protocol
from torchx_prof.errors import RunFailed
from torchx_prof.host import scratch
from torchx_prof.node.capture import verdict
from torchx_prof.node.capture.backend import NodeBackend, Output
from torchx_prof.node.capture.save_queue import SaveOrder, SaveQueue
from torchx_prof.node.capture.state import CaptureState, Happened
from torchx_prof.node.capture.window import ScratchFile, TrackedWindow
from torchx_prof.node.metrics.gpu_metrics import GpuMetrics
from torchx_prof.node.record import RankRecord
from torchx_prof.node.task import Task
from torchx_prof.rundir.status import Origin, WindowStatus
from torchx_prof.schedule import WindowState

# Events that change the rank's status by more than its count of steps.
_NEWS = (protocol.Note, protocol.Fault, protocol.Opened, protocol.Closed, protocol.Numbered)


class Capture:
    def __init__(
        self,
        task: Task,
        record: RankRecord,
        folder: scratch.Scratch,
        state: CaptureState,
        backend: NodeBackend,
        saves: SaveQueue,
        metrics: GpuMetrics | None,
    ) -> None:
        self._task, self._record, self._scratch, self._state = task, record, folder, state
        self._backend, self._saves, self._metrics = backend, saves, metrics
        self.agents = state.agents
        self.schedule = state.schedule
        self._program_failed = False
        # The program has ended, and every window is saved or lost.
        self.done = False

    @property
    def waitable(self) -> list[int]:
        return [*self._state.link.waitable, *self._saves.waitable, *self._backend.waitable]

    @property
    def window_is_open(self) -> bool:
        return self._backend.recording

    @property
    def closing(self) -> bool:
        """Whether an agent is in the middle of closing a window."""
        return any(window.is_recording and window.closing_since for window in self.schedule)

    @property
    def saving(self) -> bool:
        """Whether something that was captured is still on its way to the run folder."""
        return self._saves.busy or self.schedule.awaits_files

    @property
    def saved_by_force(self) -> bool:
        return self._backend.saved_by_force

    @property
    def needs_program(self) -> bool:
        """Whether the program's death could still cost a window."""
        return self.window_is_open or self._backend.forced or self.schedule.awaits_files

    @property
    def ready_to_exit(self) -> bool:
        return self.agents.finished and not self.saving and not self.window_is_open

    @property
    def program_runs(self) -> bool:
        return self._state.program_end is None

    @property
    def interrupted(self) -> bool:
        return self._state.interruption is not None

    @property
    def node_scratch(self) -> Path:
        return self._scratch.shared

    @property
    def holds_reports(self) -> bool:
        return self._backend.holds_reports

    @property
    def fault(self) -> str | None:
        """What has put an end to profiling."""
        return self._state.fault or self.agents.fault

    @property
    def refusal(self) -> str | None:
        """Why no further window can be recorded."""
        if ending := self._state.interruption or self._state.program_end:
            return f"the job is ending: {ending.reason}"
        return f"profiling is off: {self.fault}" if self.fault else self._backend.refusal

    @property
    def settled(self) -> bool:
        """Whether every window has been dealt with."""
        dealt_with = all(w.result is not None or w.state is WindowState.LOST for w in self.schedule)
        return dealt_with and not self.saving

    def add_window(self, steps: range, id: int | None = None, origin: Origin = "requested") -> TrackedWindow:
        """Have the agents record these steps too. They look for new windows about once a second."""
        if refusal := self.refusal:
            raise RunFailed(refusal)
        try:
            window = self.schedule.add(steps, id)
        except ValueError as error:
            raise RunFailed(str(error)) from None
        window.origin = origin
        self._state.link.send(protocol.AddWindow(window.id, steps.start, steps.stop))
        return window

    def interrupt(self, reason: str) -> None:
        """Close the open window, by force if the program does not, and open no other."""
        self._state.interrupt(reason)

    def release(self) -> None:
        self._state.link.send(protocol.Release())

    def abandon(self, reason: str) -> None:
        """Let the program run on, waiting for nothing. Scratch stays: it may hold a trace."""
        for order in (protocol.Stop(reason), protocol.Abandon(), protocol.Release()):
            self._state.link.send(order)
        # Nobody reads its output or watches it any more.
        self._backend.kill()

    def program_ended(self, how: str, failed: bool) -> None:
        self._hear_agents()
        self._state.program_end, self._program_failed = Happened(how, self._state.clock.monotonic()), failed
        self._backend.program_ended(how if failed else None)
        for window in self.schedule:
            window.cut_short(how)
        self._settle()

    def poll(self) -> bool:
        """Whether the rank's status has changed by more than its count of steps."""
        state = self._state
        news, fault = self._hear_agents(), state.fault
        if scratch.was_deleted(self._scratch.path):
            self._lose_contact()
        self._backend.poll()
        if state.fault != fault and not self._record.status.settled and not state.program_end:
            self._record.say(f"profiling is off, and training goes on: {state.fault}")
        for window in self.schedule.in_state(WindowState.CLOSING):
            if not window.is_recording:
                self._hand_over(window)
        news |= self._saves.poll()
        self._settle()
        return news or state.fault != fault

    def statuses(self, ending: str | None = None) -> list[WindowStatus]:
        """Those saved so far, and a reason for each that can no longer open.

        With `ending`, a reason that blames the program's exit says how it exited.
        """
        found = []
        for window in sorted(self.schedule, key=lambda window: window.id):
            if window.result is not None:
                found.append(
                    replace(verdict.with_ending(window, window.result, ending), origin=window.origin)
                )
            elif window.state is WindowState.LOST and not self._never_reached(window):
                why = verdict.why_never_opened(
                    self._task.profile, window, self._state, self._program_failed, ending
                )
                found.append(WindowStatus(window.id, "missing", why, origin=window.origin))
        return found

    def close(self) -> None:
        if self._metrics:
            self._metrics.close()
        if self._backend.running:
            self._backend.kill()
        self._state.link.close()
        if not self._saves.keep_scratch:
            self._scratch.remove()

    def _never_reached(self, window: TrackedWindow) -> bool:
        """Of a window that was added just before the job's end. The profile lacks nothing without it."""
        ahead = window.steps.start >= self.agents.first_step + self.agents.steps_seen
        return window.origin != "planned" and ahead and not window.cut and not self.fault

    def _hear_agents(self) -> bool:
        events = self._state.link.receive()
        for event in events:
            self.agents.hear(event)
            if isinstance(event, protocol.WindowEvent):
                self.schedule.hear(event, self._state.clock.monotonic())
            match event:
                case protocol.Note() | protocol.Fault():
                    self._record.note(event.text)
                case protocol.Opened():
                    if self._metrics:
                        self._metrics.begin_window()
                    if event.rank is not None:
                        self._record.status.launched_ranks[str(event.pid)] = event.rank
                case protocol.Closing():
                    self._end_sampling(self.schedule[event.window])
        return any(isinstance(event, _NEWS) for event in events)

    def _lose_contact(self) -> None:
        """With the FIFO gone, no agent can be heard from again."""
        self._backend.give_up(str(scratch.trouble(self._scratch.path)))
        self.agents.lose_contact()
        for window in self.schedule:
            window.cut_short(str(self._state.fault))
            window.recorders.clear()

    def _end_sampling(self, window: TrackedWindow) -> None:
        path = self._scratch.path / f"nvml-{window.id}.json"
        latest = window.position == self.schedule.opened - 1
        if self._metrics and latest and not window.save_orders and self._metrics.end_window(path):
            window.files.append(ScratchFile("nvml", str(path)))

    def _hand_over(self, window: TrackedWindow) -> None:
        """Queue the window for saving, once all of its files are whole."""
        self._end_sampling(window)
        # An agent announces its files just before it says that it has closed the window.
        if window.recorders and not self._state.program_end and not self._backend.forced:
            return
        if not window.save_orders or (window.files and self._backend.one_trace_per_process):
            if (output := self._backend.output(window)) is None:
                return
            self._saves.add(self._save_order(window, output))
            window.files = []
            window.save_orders += 1
        window.move_to(WindowState.SAVING)

    def _save_order(self, window: TrackedWindow, output: Output) -> SaveOrder:
        task, interruption = self._task, self._state.interruption
        several = task.launcher or len(self.agents.trainers) > 1
        return SaveOrder(
            run_dir=task.attempt.handle,
            run_key=task.attempt.key,
            attempt=task.attempt.number,
            rank=task.rank,
            host=str(self._record.status.host),
            scratch=str(self._scratch.path),
            window=window.id,
            files=[
                (kind, path, f"pid{pid}." if pid and several else "")
                for kind, path, pid in (*output.files, *window.files)
            ],
            steps=sorted(window.finished_steps) if self.agents.loaded else None,
            processes=len(window.steppers),
            cut=window.cut and (interruption.reason if interruption else window.cut),
            fault=output.fault,
            no_trace=scratch.trouble(self._scratch.path) or output.no_trace,
            nsys=output.nsys,
            nsys_folder=output.nsys_folder,
            expects_cuda=window.used_cuda and output.traces_cuda,
            expects_counters=self._record.status.metrics_source == "nsys",
            steps_are_marked=output.steps_are_marked,
            missed=window.missed,
        )

    def _settle(self) -> None:
        """Give each window that nothing more will happen to its last state."""
        for window in self.schedule:
            window.result = self._saves.results.get(window.id)
            if window.state is WindowState.SAVING and not self._saves.holds(window.id):
                usable = window.result is not None and window.result.status in ("complete", "partial")
                window.move_to(WindowState.SAVED if usable else WindowState.LOST)
        self.done = self._state.program_end is not None and not self._backend.running and not self.saving
        if self.done or self.fault:
            for window in self.schedule.in_state(WindowState.PLANNED, WindowState.OPENING):
                window.move_to(WindowState.LOST)
                if self._never_reached(window):
                    self._record.note(f"the job ended before window {window.id} (steps {window})")
