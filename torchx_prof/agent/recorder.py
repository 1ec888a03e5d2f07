"""Opens and closes the windows. All that a step needs to know is decided here, once, as it begins."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torchx_prof.agent import gpu
from torchx_prof.agent.backends.backend import Backend, Unavailable
from torchx_prof.agent.channel import Channel
from torchx_prof.agent.config import launched_as
from torchx_prof.agent.hooks import endings
from torchx_prof.agent.hooks.signals import SignalGuard
from torchx_prof.agent.steps.counter import NEVER, Window, parse_windows
from torchx_prof.protocol import AgentConfig

if TYPE_CHECKING:
    from torchx_prof.agent.probes.layers import LayerProbes


class Recorder:
    def __init__(self, config: AgentConfig, channel: Channel) -> None:
        self._config = config
        self._channel = channel
        self._lock = threading.RLock()
        self._workers: list[int] = []
        self.guard = SignalGuard(self.cut, lambda numbers: channel.send("guard", signals=numbers))
        # The backend while this step is marked, else None: the cached answer for every range in the step.
        self.marking: Backend | None = None
        self._backend: Backend | None = None
        # Outlives a switch-off: a window that it is still closing must be waited for.
        self._loaded: Backend | None = None
        self._closing = False
        self._probes: LayerProbes | None = None
        self._ahead: list[Window] = []
        self._open: Window | None = None
        self._first = self._step = 0
        self._program_opens = config.steps == "api"
        with self.protected():
            self._backend = self._loaded = _load_backend(config, channel)
            self._ahead = parse_windows(config.steps) if self._backend else []

    @property
    def backend(self) -> Backend | None:
        """None where this rank is not profiled, or no longer."""
        return self._backend

    @property
    def recording(self) -> bool:
        return self._open is not None

    @property
    def busy(self) -> bool:
        """Whether this thread is doing the agent's own work."""
        return threading.get_ident() in self._workers

    def next_due(self, step: int) -> int:
        """The first step after `step` at whose beginning there is something to do."""
        if self.marking is not None or self._closing:
            return step + 1
        if self._backend is None or not self._ahead:
            return NEVER
        return max(step + 1, self._ahead[0].start - self._backend.warm_up_steps)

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

    def give_way(self, reason: str) -> None:
        """Stop all that runs, so that another profiler can. Later windows may still open."""
        with self.protected():
            if self._open is not None:
                self._channel.note(f"window {self._open.number} ends early: {reason}")
                self._close_at_leisure(reason)
            if self._backend is not None:
                self._backend.abandon()
            self._release_guard()

    def finish(self, reason: str, clean: bool, abrupt: bool = False) -> None:
        """The program is ending. If `abrupt`, no exit handler will run."""
        with self.protected():
            if self._open is not None and clean:
                self._close_at_leisure(None if self._open.stop == NEVER else reason)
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
            if self._backend is not None and self._ahead and self._channel.stop_reason() is None:
                self._open_next(self._backend, self._step)
                # nsys did not see this step's mark begin.
                self._mark(self._backend)

    def program_stops_capture(self) -> None:
        with self.protected():
            self._close(None)
            self._release_guard()

    @contextlib.contextmanager
    def protected(self) -> Iterator[None]:
        """Run the agent's own work: undisturbed by signals, and at the price of the profile, not the job."""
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
        if self._open is None:
            return
        self._channel.send("step", window=self._open.number, step=step - 1)
        if step >= self._open.stop:
            self._close_at_leisure(None)
        elif (reason := self._channel.stop_reason()) is not None:
            self._close(reason)

    def _begin_step(self, backend: Backend, step: int) -> None:
        while self._open is None and self._ahead and not self._program_opens:
            window = self._ahead[0]
            if step < window.start - backend.warm_up_steps:
                break
            if self._channel.stop_reason() is not None:
                self._switch_off()
            elif step < window.start:
                backend.warm_up(window)
                break
            else:
                self._open_next(backend, step)
        if self._open is not None or (self._program_opens and self._ahead):
            self._mark(backend)

    def _mark(self, backend: Backend) -> None:
        if self._open is not None:
            self.guard.engage()
        if self._probes is not None:
            self._probes.begin_step(self._step)
        backend.begin_step(self._step)
        self.marking = backend

    def _open_next(self, backend: Backend, step: int) -> None:
        window = self._ahead.pop(0)
        self._first = step
        self.guard.engage()
        if self._config.layers and "torch" not in sys.modules:
            self._channel.note("`layers` marks nothing, since the program had not imported torch")
        elif self._config.layers:
            from torchx_prof.agent.probes.layers import LayerProbes

            self._probes = LayerProbes(self._config, self._channel, backend)
        try:
            backend.open(window.number)
        except Unavailable as error:
            self._channel.note(f"window {window.number} is not recorded: {error}")
            self._remove_probes()
            self._report_closed(window, str(error))
            return
        self._open = window
        if backend.tied_to_thread:
            endings.when_this_thread_ends(lambda: self._thread_ends(window))
        launched = launched_as(self._config)
        self._channel.send("opened", window=window.number, rank=launched and launched.rank)
        if step > window.start and not self._program_opens:
            reason = "step 0 was over before the agent could tell that it had begun"
            self._channel.note(f"{reason}, so it is not recorded; use a window that starts at 1 or later")
            if step >= window.stop:
                self._close(reason)

    def _thread_ends(self, window: Window) -> None:
        if self._open is window:
            with self.protected():
                self._close_at_leisure(None if window.stop == NEVER else "the training thread ended")
                self._release_guard()

    def _close_at_leisure(self, cut: str | None) -> None:
        self._close(cut)
        if self._backend is not None:
            self._backend.summarize(range(self._first, self._step))

    def _close(self, cut: str | None) -> None:
        window, self._open = self._open, None
        if window is None or self._backend is None:
            return
        self.marking, self._closing = None, True
        self._channel.send("closing", window=window.number)
        try:
            probes = self._remove_probes()
            self._backend.close(window.number, cut is not None)
            if probes is not None:
                probes.save(window.number, range(self._first, self._step))
        except Exception as error:
            cut = cut or f"it could not be saved ({type(error).__name__}: {error})"
            raise
        finally:
            self._report_closed(window, cut)

    def _release_guard(self) -> None:
        """Give the program its signals back, once its death would cost no window."""
        self._closing = self._closing and self._loaded is not None and self._loaded.closing
        if self._open is None and not self._closing:
            self.guard.release()

    def _report_closed(self, window: Window, cut: str | None) -> None:
        steps = [self._first, self._step]
        self._channel.send("closed", window=window.number, steps=steps, cut=cut, cuda=gpu.in_use())

    def _remove_probes(self) -> LayerProbes | None:
        probes, self._probes = self._probes, None
        if probes is not None:
            probes.remove()
        return probes

    def _switch_off(self) -> None:
        backend, self._backend, self.marking, self._ahead = self._backend, None, None, []
        with contextlib.suppress(Exception):
            self._remove_probes()
        if backend is not None:
            with contextlib.suppress(Exception):
                backend.abandon()
        self._release_guard()

    def disown(self) -> None:
        """In a forked child: the window, its files and its events are the parent's."""
        self._lock = threading.RLock()
        self._backend, self.marking, self._open, self._ahead = None, None, None, []
        self._loaded, self._closing = None, False
        self._remove_probes()
        self.guard.release_in_child()


def _load_backend(config: AgentConfig, channel: Channel) -> Backend | None:
    if config.backend == "nsys":
        from torchx_prof.agent.backends.nsys_backend import NsysBackend

        return NsysBackend(config, channel)
    if config.backend == "torch":
        from torchx_prof.agent.backends.torch_backend import TorchBackend

        return TorchBackend(config, channel)
    return None
