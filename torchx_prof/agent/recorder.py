"""Opens and closes the windows. It decides what to record in a step once, as that step begins."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from torchx_prof import protocol
from torchx_prof.agent import gpu
from torchx_prof.agent.backends.backend import Backend, Unavailable
from torchx_prof.agent.channel import Channel
from torchx_prof.agent.config import AgentConfig, launched_as
from torchx_prof.agent.hooks import endings
from torchx_prof.agent.hooks.signals import SignalGuard
from torchx_prof.schedule import NEVER, Schedule, Window, WindowState

if TYPE_CHECKING:
    from torchx_prof.agent.marks.window_marks import WindowMarks
    from torchx_prof.agent.probes.layers import LayerProbes

_AHEAD = (WindowState.PLANNED, WindowState.OPENING)


class Recorder:
    """Takes a window as far as `SAVING`. From there on it is the supervisor's."""

    def __init__(self, config: AgentConfig, channel: Channel, load: Callable[[], Backend | None]) -> None:
        self._config = config
        self._channel = channel
        self._lock = threading.RLock()
        self._workers: list[int] = []
        self.guard = SignalGuard(self.cut, lambda numbers: channel.send(protocol.Guard(numbers)))
        # The backend while this step is being recorded, else None. Every `range()` call reads it.
        self.marking: Backend | None = None
        self._backend: Backend | None = None
        # The same backend, kept after a switch-off to wait for a window that it is still closing.
        self._loaded: Backend | None = None
        self._probes: LayerProbes | None = None
        self._marks: WindowMarks | None = None
        self.schedule = Schedule(Window, None)
        self._windows_added = 0
        self._first = self._step = self._start = 0
        self._missed: dict[int, str] = {}  # why these windows open after their first step
        self._program_opens = config.steps == "api"
        with self.protected():
            self._backend = self._loaded = load()
            self.schedule = Schedule(Window, config.steps if self._backend else None)

    @property
    def backend(self) -> Backend | None:
        """None where this rank is not profiled, or no longer."""
        return self._backend

    @property
    def recording(self) -> bool:
        return self._open is not None

    @property
    def profiling(self) -> bool:
        """Whether the profiler is starting, recording or stopping."""
        return self.schedule.first(WindowState.OPENING, WindowState.OPEN, WindowState.CLOSING) is not None

    @property
    def busy(self) -> bool:
        """Whether this thread is doing the agent's own work."""
        return threading.get_ident() in self._workers

    @property
    def _open(self) -> Window | None:
        return self.schedule.first(WindowState.OPEN)

    @property
    def _next(self) -> Window | None:
        return self.schedule.first(*_AHEAD)

    @property
    def _closing(self) -> bool:
        return self.schedule.first(WindowState.CLOSING) is not None

    def start_at(self, step: int) -> None:
        """The number of the process's first step."""
        self._first = self._step = self._start = step
        for window in self.schedule.in_state(WindowState.PLANNED):
            if window.steps.start < step and window.steps.stop != NEVER:
                self._miss(window, step, f"the job's first step was {step}")

    def take_added_windows(self, step: int) -> bool:
        """Whether the supervisor has added any since the last call. Step `step` is about to begin."""
        if self._backend is None or not (orders := self._channel.added_windows()[self._windows_added :]):
            return False
        self._windows_added += len(orders)
        with self.protected():
            for order in orders:
                window = self.schedule.add(range(order.start, order.stop), order.window)
                # nsys's start is under way for a window that is opening, so no other can come before it.
                opening = self.schedule.first(WindowState.OPENING)
                reason = f"the rank heard of the window only at step {step}"
                if opening and order.start < opening.steps.start:
                    self._lose(window, reason)
                elif order.start < step:
                    self._miss(window, step, reason)
        return True

    def next_due(self, step: int) -> int:
        """The first step after `step` at whose beginning there is something to do."""
        if self.marking is not None or self._closing:
            return step + 1
        if self._backend is None or (window := self._next) is None:
            return NEVER
        return max(step + 1, window.steps.start - self._backend.warm_up_steps)

    def decide(self, step: int) -> None:
        """Step `step` begins, and the one before has finished."""
        with self.protected():
            if self._backend is not None:
                self._end_step(self._backend, step)
                self._begin_step(self._backend, step)
            self._release_guard()

    def cut(self, reason: str, limit_s: float) -> None:
        """A signal may end the process. Close the open window now, keeping its finished steps."""
        with self.protected():
            try:
                self._close(reason)
            finally:
                # Still guarded: a launcher repeats the signal that Slurm has sent.
                if self._closing and self._loaded is not None:
                    self._loaded.secure(limit_s)
                self._release_guard()
                self._channel.drain()

    def give_way(self, reason: str) -> None:
        """Stop all that runs, so that another profiler can. Later windows may still open."""
        with self.protected():
            if (window := self._open) is not None:
                self._channel.note(f"window {window.id} ends early: {reason}")
                self._close_and_summarize(reason)
            if self._backend is not None:
                self._backend.abandon()
            self._release_guard()

    def finish(self, reason: str, clean: bool, abrupt: bool = False) -> None:
        """The program is ending. If `abrupt`, no exit handler will run."""
        with self.protected():
            if clean and (window := self._open) is not None:
                cut_short = window.steps.stop != NEVER
                self._close_and_summarize(reason if cut_short else None, by_exit=cut_short)
            self._close(reason)
            if abrupt and self._backend is not None:
                self._backend.secure(0)
            self._switch_off()

    def before_exit(self) -> None:
        with self.protected():
            self.guard.holding_exit = self._closing
            if self._loaded is not None:
                self._loaded.before_exit()
            self.guard.release()
        self.guard.holding_exit = False

    def program_started_capture(self) -> None:
        with self.protected():
            if self._backend is not None and (window := self._next) and self._channel.stop_reason() is None:
                self._open_window(self._backend, window, self._step)
                # nsys did not see this step's mark begin.
                self._mark(self._backend)

    def program_stops_capture(self) -> None:
        with self.protected():
            self._close(None)
            self._release_guard()

    @contextlib.contextmanager
    def protected(self) -> Iterator[None]:
        """Run the agent's own work: signals wait for it, and an error in it ends only the profiling."""
        with self.guard.postponing(), self._lock:
            self._workers.append(threading.get_ident())
            try:
                yield
            except Exception as error:
                self.fail(error)
            finally:
                self._workers.pop()

    def fail(self, error: Exception) -> None:
        reason = f"{type(error).__name__}: {error}"
        with self.guard.postponing(), self._lock:
            with contextlib.suppress(Exception):
                self._close(f"a fault in the agent ({reason})")
            self._switch_off()
            self._channel.fault(reason)

    def _end_step(self, backend: Backend, step: int) -> None:
        if self.marking is not None:
            backend.end_step()
        self._step = step
        if (window := self._open) is None:
            return
        self._channel.send(protocol.Step(window.id, step - 1))
        if step >= window.steps.stop:
            self._close_and_summarize(None)
        elif (reason := self._channel.stop_reason()) is not None:
            self._close(reason)

    def _begin_step(self, backend: Backend, step: int) -> None:
        while self._open is None and (window := self._next) and not self._program_opens:
            if step < window.steps.start - backend.warm_up_steps:
                break
            if self._channel.stop_reason() is not None:
                self._switch_off()
            elif step < window.steps.start:
                window.move_to(WindowState.OPENING)
                self._channel.send(protocol.Opening(window.id))
                backend.warm_up(window, in_first_step=step == self._start)
                break
            else:
                self._open_window(backend, window, step)
        if self._open is not None or (self._program_opens and self._next):
            self._mark(backend)

    def _mark(self, backend: Backend) -> None:
        if self._open is not None:
            self.guard.engage()
        if self._probes is not None:
            self._probes.begin_step(self._step)
        backend.begin_step(self._step)
        if self._marks is not None:
            self._marks.begin_step()
        self.marking = backend

    def _open_window(self, backend: Backend, window: Window, step: int) -> None:
        window.move_to(WindowState.OPENING)
        self._first = step
        self.guard.engage()
        if self._config.layers and "torch" not in sys.modules:
            self._channel.note("`layers` marks nothing, since the program had not imported torch")
        elif self._config.layers:
            from torchx_prof.agent.probes.layers import LayerProbes

            self._probes = LayerProbes(self._config, self._channel, backend)
        if self._config.phases:
            from torchx_prof.agent.marks.window_marks import WindowMarks

            self._marks = WindowMarks(backend, self._channel)
        try:
            backend.open(window.id)
        except Unavailable as error:
            self._channel.note(f"window {window.id} is not recorded: {error}")
            self._remove_hooks()
            self._lose(window, str(error))
            return
        window.move_to(WindowState.OPEN)
        if backend.tied_to_thread:
            endings.when_this_thread_ends(lambda: self._thread_ends(window))
        launched = launched_as(self._config)
        self._channel.send(protocol.Opened(window.id, launched.rank if launched else None))
        if missed := self._missed.pop(window.id, None):
            self._channel.send(protocol.Missed(window.id, missed))
        if step > max(window.steps.start, self._start) and not self._program_opens:
            reason = f"step {self._start} was over before the agent could tell that it had begun"
            if not missed:
                fix = f"use a window that starts at {self._start + 1} or later"
                self._channel.note(f"{reason}, so it is not recorded; {fix}")
            if step >= window.steps.stop:
                self._close(reason)

    def _thread_ends(self, window: Window) -> None:
        if self._open is window:
            with self.protected():
                self._close_and_summarize(None if window.steps.stop == NEVER else "the training thread ended")
                self._release_guard()

    def _close_and_summarize(self, cut: str | None, by_exit: bool = False) -> None:
        """Where the process is not about to die, so there is time for slow work."""
        self._close(cut, by_exit)
        if self._backend is not None:
            self._backend.summarize(range(self._first, self._step))

    def _close(self, cut: str | None, by_exit: bool = False) -> None:
        if (window := self._open) is None or self._backend is None:
            return
        self.marking = None
        window.move_to(WindowState.CLOSING)
        self._channel.send(protocol.Closing(window.id))
        try:
            probes = self._remove_hooks()
            self._backend.close(window.id, cut is not None)
            if probes is not None:
                probes.save(window.id, range(self._first, self._step))
        except Exception as error:
            cut = cut or f"it could not be saved ({type(error).__name__}: {error})"
            raise
        finally:
            steps = [self._first, self._step]
            self._channel.send(protocol.Closed(window.id, steps, cut, gpu.in_use(), by_exit))

    def _miss(self, window: Window, step: int, reason: str) -> None:
        """The window's steps before `step` are over. What is left of it is recorded."""
        if window.steps.stop <= step:
            self._lose(window, f"the window {window} was over: {reason}")
        else:
            self._missed[window.id] = reason

    def _lose(self, window: Window, reason: str) -> None:
        window.move_to(WindowState.LOST)
        self._channel.send(protocol.Closed(window.id, [self._step] * 2, reason, gpu.in_use()))

    def _release_guard(self) -> None:
        """Give the program its signals back, once its death would cost no window."""
        if self._loaded is None or not self._loaded.closing:
            for window in self.schedule.in_state(WindowState.CLOSING):
                window.move_to(WindowState.SAVING)
        if self._open is None and not self._closing:
            self.guard.release()

    def _remove_hooks(self) -> LayerProbes | None:
        marks, self._marks = self._marks, None
        if marks is not None:
            marks.close()
        probes, self._probes = self._probes, None
        if probes is not None:
            probes.remove()
        return probes

    def _switch_off(self) -> None:
        backend, self._backend, self.marking = self._backend, None, None
        for window in self.schedule.in_state(*_AHEAD):
            window.move_to(WindowState.LOST)
        with contextlib.suppress(Exception):
            self._remove_hooks()
        if backend is not None:
            with contextlib.suppress(Exception):
                backend.abandon()
        self._release_guard()

    def disown(self) -> None:
        """In a forked child: the window, its files and its events are the parent's."""
        self._lock = threading.RLock()
        self._backend = self._loaded = self.marking = None
        self.schedule = Schedule(Window, None)
        marks, self._marks = self._marks, None
        if marks is not None:
            marks.disown()
        self._remove_hooks()
        self.guard.release_in_child()
