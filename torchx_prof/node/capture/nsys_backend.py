"""nsys as the supervisor's backend: it watches nsys for faults, and saves a window that the agent cannot."""

from __future__ import annotations

from torchx_prof import protocol
from torchx_prof.host.stalls import StallWatch
from torchx_prof.node.capture import verdict
from torchx_prof.node.capture.backend import Output
from torchx_prof.node.capture.state import CaptureState
from torchx_prof.node.capture.window import ScratchFile, TrackedWindow
from torchx_prof.node.program import Program
from torchx_prof.nsys.session import NsysSession
from torchx_prof.options.profile import Profile
from torchx_prof.plan.nsys_flags import AT_ONCE, AT_THE_END

# How long the agent has to close the window by itself, before and after it has said that it will.
_AGENT_TURN_S = 1.0
_AGENT_CLOSING_S = 4.0
# How long nsys has to end by itself when it holds no window.
_NSYS_EXIT_S = 5.0


class NsysNodeBackend:
    one_trace_per_process = False

    def __init__(
        self,
        state: CaptureState,
        profile: Profile,
        session: NsysSession,
        program: Program,
        stalls: StallWatch,
        traces_cuda: bool,
        range_end: str | None,
    ) -> None:
        """`range_end` is the value that this nsys got for `--capture-range-end`."""
        self._range_end = range_end
        self.holds_reports = range_end == AT_THE_END
        self._state, self._profile, self._session = state, profile, session
        self._program, self._stalls, self._traces_cuda = program, stalls, traces_cuda
        self._abandoned = False
        self._dismissed = False  # it outlived the program with nothing left to write
        self.forced = False

    @property
    def refusal(self) -> str | None:
        if self._range_end in (AT_ONCE, AT_THE_END):
            return None
        if not self._profile.takes_requests:
            return "nsys was started for the planned windows alone"
        return (
            "its nsys cannot write the report of a further window before the job ends, so it was started for "
            "the planned windows alone; launch with steps=none, a newer nsys, or backend=torch"
        )

    @property
    def waitable(self) -> list[int]:
        return [] if self._dismissed else self._session.waitable

    @property
    def running(self) -> bool:
        return not self._dismissed and self._session.running

    @property
    def recording(self) -> bool:
        schedule = self._state.schedule
        # Under `all`, nsys records from its start, before any agent has loaded.
        from_start = self._profile.steps == "all" and not schedule.opened
        return from_start or (not self.forced and any(window.recorders for window in schedule))

    @property
    def saved_by_force(self) -> bool:
        return self.forced and not self._session.needs_program

    def poll(self) -> None:
        if self._dismissed:
            return
        self._session.poll()
        self._check_health()
        self._force_save()
        if end := self._state.program_end:
            if not self._session.stopping and not self._session.importing:
                self._program.release()
            if not self._state.schedule.awaits_files and self._state.seconds_since(end) > _NSYS_EXIT_S:
                self._dismissed = True
                self._session.kill()

    def program_ended(self, failure: str | None) -> None:
        schedule = self._state.schedule
        if self._profile.steps in ("all", "api") and not schedule.opened:
            # nsys may have recorded a program that never loaded the agent.
            schedule.close_without_agent(schedule[0], failure)

    def output(self, window: TrackedWindow) -> Output | None:
        assert window.position is not None
        session = self._session
        # Asked first, since nsys may finish and end between the two questions.
        running = session.running
        path = session.result(window.position)
        if path is None and running:
            return None
        path = path or session.take_raw_stream()
        is_raw = path is not None and path.suffix == ".qdstrm"
        fault = self._state.fault or session.death or window.late
        return Output(
            files=[ScratchFile("qdstrm" if is_raw else "trace", str(path))] if path else [],
            no_trace=fault or verdict.why_no_report(self._profile, window, is_raw, session.said),
            fault=fault,
            steps_are_marked=True,
            traces_cuda=self._traces_cuda,
            nsys=session.nsys,
            nsys_folder=None if session.death else session.install_folder,
        )

    def give_up(self, reason: str) -> None:
        self._state.stop_profiling(reason)
        if not self._session.gave_up:
            self._session.gave_up = self._state.fault
            self._abandon()
            self._session.kill()

    def kill(self) -> None:
        self._session.kill()

    def _abandon(self) -> None:
        if not self._abandoned:
            self._abandoned = True
            self._state.link.send(protocol.Abandon())

    def _check_health(self) -> None:
        """Decide whether nsys is beyond saving, so that neither the program nor the job waits for it."""
        state, session = self._state, self._session
        if self._stalls.stopped_nsys:
            self.give_up(self._stalls.stopped_nsys)
        elif state.agents.stuck or self._is_overdue():
            slow = f"nsys did not finish writing within {self._profile.save_timeout} s; raise `save_timeout`"
            self.give_up(session.death or slow)
        elif self._program.keeper_was_killed:
            # nsys ends its session with that process, and may yet save what it has.
            state.stop_profiling("the keeper, the process that nsys had launched, was killed")
        if session.can_record:
            return
        self._abandon()
        all_closed = self.refusal and all(window.closing_since for window in state.schedule)
        if session.death:
            self.give_up(session.death)
        elif not (session.running or state.program_end or state.interruption or all_closed):
            state.stop_profiling(f"nsys ended before the program did ({session.said or 'it gave no reason'})")

    def _is_overdue(self) -> bool:
        state = self._state
        waits = [state.program_end.at] if state.program_end else []
        # nsys writes `all` once the program has ended, and old versions write after the last window.
        if self._profile.steps != "all" and not self.holds_reports:
            windows = list(state.schedule)[0 if self._range_end == AT_ONCE else -1 :]
            waits += [w.closing_since for w in windows if w.closing_since and not w.save_orders]
        late = bool(waits) and state.clock.monotonic() - min(waits) > self._profile.save_timeout
        return late and self._session.running

    def _force_save(self) -> None:
        """A rank that is blocked in a collective runs no Python, so the agent cannot close its window."""
        state = self._state
        if state.interruption is None or state.program_end or not self.recording:
            return
        window = next((window for window in state.schedule if window.recorders), None) or state.schedule[0]
        patience = _AGENT_CLOSING_S if window.closing_since else _AGENT_TURN_S
        waited = state.seconds_since(state.interruption)
        if waited > patience and not self._session.is_writing(window.position or 0):
            self.forced = True
            state.schedule.close_without_agent(window, state.interruption.reason)
            self._session.stop()
