"""A rank's watch: it passes the step log on, takes and asks for windows, and looks out for a hang."""

from __future__ import annotations

import functools
import shlex
from pathlib import Path

from torchx_prof import protocol
from torchx_prof.errors import RunFailed
from torchx_prof.host.clock import Clock
from torchx_prof.host.memory import job_memory_limit
from torchx_prof.node.capture.capture import Capture
from torchx_prof.node.hang.hang_watch import HangWatch
from torchx_prof.node.hang.tools import HangTools
from torchx_prof.node.program import Program
from torchx_prof.node.record import RankRecord
from torchx_prof.node.task import Task
from torchx_prof.node.watch.exchange import NodeExchange
from torchx_prof.node.watch.pace import PaceMeter
from torchx_prof.node.watch.relay import Relay
from torchx_prof.node.watch.trigger import SlowSteps, SlowTrigger
from torchx_prof.notation import parse_windows
from torchx_prof.rundir import window_request
from torchx_prof.rundir.pulse import RankPulse
from torchx_prof.rundir.window_request import Pace, WindowRequest

# Slow steps may speed up a little before the window.
_TRIGGER_MARGIN = 0.85


def start_watch(
    task: Task, capture: Capture, program: Program, record: RankRecord, clock: Clock, profiled: bool
) -> Watch:
    relay = Relay(NodeExchange(capture.node_scratch, task.attempt, task.rank, str(record.status.host), clock))
    hangs = HangWatch(task, capture, HangTools(task, program, record), clock)
    watch = Watch(task, capture, record, relay, hangs, clock, profiled)
    relay.start()
    return watch


class Watch:
    def __init__(
        self,
        task: Task,
        capture: Capture,
        record: RankRecord,
        relay: Relay,
        hangs: HangWatch,
        clock: Clock,
        profiled: bool,
    ) -> None:
        self._task, self._capture, self._record, self._relay = task, capture, record, relay
        self.hangs = hangs
        self._clock, self._profiled = clock, profiled
        self._memory_limit = job_memory_limit(task.env)
        self._pace = PaceMeter(clock)
        self._followed: tuple[int, str] | None = None  # the rank and process whose pace counts
        self._heard: WindowRequest | None = None
        self._refused = False
        # Steps take equally long on all ranks of a synchronous job, so one decides.
        decides = task.profile.slow_trigger and task.speaks_for_job and profiled
        self._trigger = SlowTrigger(task.profile.slow_trigger) if decides else None
        self._captures_left = task.profile.max_captures
        relay.pulse = self._pulse()

    def poll(self) -> bool:
        """Whether the rank's status has changed."""
        before = self._heard, len(self._record.status.notes), self._pace.step is None
        self._pass_log_on()
        if (request := self._relay.request) is not None and request != self._heard:
            self._take(request)
        self.hangs.poll(self._relay.stack_request, self._pace.usual_step_us / 1e6)
        self._relay.answer = self.hangs.answer
        if self._relay.problem:
            self._record.note(self._relay.problem)
        self._relay.pulse = self._pulse()
        return before != (self._heard, len(self._record.status.notes), self._pace.step is None)

    def close(self) -> None:
        self._trigger = None
        self._pass_log_on()
        self.hangs.close()
        self._relay.pulse = self._pulse(ended=True)
        self._relay.stop()

    def _pass_log_on(self) -> None:
        for event in self._capture.agents.take_logged():
            batch = event.batch
            batch.host, batch.memory_limit = str(self._record.status.host), self._memory_limit
            self._relay.lines.append(batch.to_line())
            if self._followed is None or batch.rank <= self._followed[0]:
                self._follow(event)

    def _follow(self, event: protocol.Logged) -> None:
        process = event.batch.rank, event.batch.process
        if process != self._followed and self._trigger is not None:
            self._trigger = SlowTrigger(self._task.profile.slow_trigger)
        self._followed = process
        self._pace.hear(event)
        if self._trigger is None or (slow := self._trigger.hear(event.batch.rows)) is None:
            return
        # Saving a window takes CPU time from the job.
        busy = self._capture.saving and not self._capture.holds_reports
        if not busy and self._captures_left and self._capture.refusal is None and self._pace.step:
            self._trigger.start_afresh()
            self._relay.errands.append(functools.partial(self._ask_for_window, slow))

    def _ask_for_window(self, slow: SlowSteps, folder: Path) -> None:
        """On the relay's thread."""
        profile, step = self._task.profile, self._pace.step or 0
        age_s = (self._clock.time_ns() - self._pace.began_ns) / 1e9
        pace = Pace(step, age_s, _TRIGGER_MARGIN * self._pace.latest_step_us / 1e6)
        said = f"steps take {slow.now_us / 1000:.4g} ms, and took {slow.before_us / 1000:.4g} ms before"
        try:
            planned = parse_windows(profile.steps)
            steps, _ = window_request.choose_steps(
                pace, window_request.DEFAULT_STEPS, planned, profile.after == "exit"
            )
            request = window_request.post(folder, steps, "triggered", len(planned), step)
        except RunFailed as error:
            self._record.say(f"{said}; no window is added, since {error}")
            return
        self._captures_left -= 1
        report = f"torchx-prof report {shlex.quote(self._task.attempt.path)} --window {request.window}"
        self._record.say(f"{said}; capturing {request}. Once it is saved, run: {report}")

    def _take(self, request: WindowRequest) -> None:
        self._heard, self._refused = request, not self._profiled
        if self._profiled:
            try:
                self._capture.add_window(request.steps, request.window, request.origin)
            except RunFailed as error:
                self._refused = True
                self._record.note(f"{request} is not recorded: {error}")

    def _pulse(self, ended: bool = False) -> RankPulse:
        capture, pace = self._capture, self._pace
        seen = capture.agents.steps_seen
        # A window's steps are told one by one, ahead of the log.
        step = (
            max(pace.step, capture.agents.first_step + seen)
            if pace.step and capture.window_is_open
            else pace.step
        )
        pulse = RankPulse(self._task.rank, seen, step, pace.began_ns, ended=ended)
        pulse.step_us, pulse.short_step_us = pace.step_us, pace.short_step_us
        pulse.profiled, pulse.holds_reports = self._profiled, capture.holds_reports
        pulse.refusal = capture.refusal
        pulse.heard, pulse.answered, pulse.resumed = self.hangs.heard, self.hangs.answered, self.hangs.resumed
        if self._heard is not None:
            pulse.window = self._heard.window
            pulse.window_state = "refused" if self._refused else capture.schedule[pulse.window].state.value
        return pulse
