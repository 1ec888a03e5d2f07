"""Catches the signals that end jobs while a window is open or closing, to save it before they act."""

from __future__ import annotations

import _thread
import contextlib
import functools
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

GUARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM)
# A program's handler for these may end the process without running any exit handler.
_FINAL = (signal.SIGHUP, signal.SIGTERM)
# How long nsys may take to fetch a cut window. A handler needs most of Slurm's 30 s for its checkpoint.
_HANDLER_DELAY_S = 5.0
_DEATH_DELAY_S = 25.0
_RESEND_DELAY_S = 0.002
# The agent's callbacks whose errors Python discards, and with them a handler's SystemExit.
discarding: set[CodeType] = set()


class _Handler:
    """Takes the place of one disposition. A program may keep it, and call or reinstall it at any time."""

    def __init__(self, guard: SignalGuard, replaced: Any) -> None:
        self.guard = guard
        self.replaced = replaced

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if callable(self.replaced) and _send_again_if_discarded(number, frame):
            return
        if callable(self.replaced):
            self.guard.when_safe(lambda: self._run_programs_handler(number, frame))
        elif self.guard.installed(number) is self:
            self.guard.when_safe(lambda: self._die(number))
        # Otherwise the program's handler is passing the signal on to the one it found, and expects to live.

    def _run_programs_handler(self, number: int, frame: FrameType | None) -> None:
        if number in _FINAL:
            self.guard.close_window(signal.Signals(number).name, _HANDLER_DELAY_S)
        self.replaced(number, frame)

    def _die(self, number: int) -> None:
        if self.guard.holding_exit:
            return
        try:
            self.guard.close_window(signal.Signals(number).name, _DEATH_DELAY_S)
        finally:
            self.guard.install(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)


class SignalGuard:
    def __init__(
        self, close_window: Callable[[str, float], None], announce: Callable[[list[int]], None]
    ) -> None:
        self.close_window = close_window
        self._announce = announce
        self._announced: list[int] = []
        # The program has exited, and only waits for nsys. A signal must not replace its exit code.
        self.holding_exit = False
        self._active = False
        self._holds = 0
        self._postponed: list[Callable[[], None]] = []
        self.install: Any = signal.signal
        self.installed: Any = signal.getsignal

    def engage(self) -> None:
        """Get in front of every disposition, also those that have changed since the last call."""
        if not _on_main_thread():
            return
        if not self._active:
            self._active = True
            self._hide()
        for number in GUARDED:
            current = self.installed(number)
            if isinstance(current, _Handler):
                continue
            if callable(current) or (current == signal.SIG_DFL and not _caught_outside_python(number)):
                self.install(number, _Handler(self, current))
        found = {int(number): self.installed(number) for number in GUARDED}
        self._tell(
            [n for n, ours in found.items() if isinstance(ours, _Handler) and not callable(ours.replaced)]
        )

    def release(self) -> None:
        self._restore()
        self._tell([])

    def release_in_child(self) -> None:
        self._postponed.clear()
        self._holds = 0
        self._announced = []
        self._restore()

    @contextlib.contextmanager
    def postponing(self) -> Iterator[None]:
        """Handlers run between any two bytecodes. Keep them out of a half-open or half-saved window."""
        if not _on_main_thread():
            yield
            return
        self._holds += 1
        try:
            yield
        finally:
            self._holds = max(self._holds - 1, 0)
            if not self._holds:
                self._run_postponed()

    def when_safe(self, action: Callable[[], None]) -> None:
        if self._holds:
            self._postponed.append(action)
        else:
            action()

    def _run_postponed(self) -> None:
        if self._postponed:
            try:
                self._postponed.pop(0)()
            finally:
                self._run_postponed()

    def _hide(self) -> None:
        """Show programs the dispositions that they would find without us.

        Lightning, for one, leaves out its requeue handler when it sees that USR1 is taken.
        """
        install, installed = self.install, self.installed = signal.signal, signal.getsignal

        @functools.wraps(install)
        def set_handler(signalnum: Any, handler: Any) -> Any:
            before = _unwrapped(install(signalnum, handler))
            if self._active and signalnum in GUARDED:
                self.engage()
            return before

        @functools.wraps(installed)
        def get_handler(signalnum: Any) -> Any:
            return _unwrapped(installed(signalnum))

        self._disguises = (set_handler, get_handler)
        signal.signal, signal.getsignal = self._disguises

    def _restore(self) -> None:
        if not self._active:
            return
        self._active = False
        if (signal.signal, signal.getsignal) == self._disguises:
            signal.signal, signal.getsignal = self.install, self.installed
        # Only the main thread may do this. A handler that stays behind acts as what it replaced.
        with contextlib.suppress(ValueError):
            for number in GUARDED:
                current = self.installed(number)
                if isinstance(current, _Handler):
                    self.install(number, current.replaced)

    def _tell(self, numbers: list[int]) -> None:
        if numbers != self._announced:
            self._announced = numbers
            self._announce(numbers)


def raised_by_handler(error: BaseException) -> bool:
    """Whether it comes from one of the program's signal handlers, which run in the middle of any code."""
    handlers = [_Handler.__call__, *map(signal.getsignal, signal.valid_signals())]
    codes = [getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers]
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def _send_again_if_discarded(number: int, frame: FrameType | None) -> bool:
    if frame is None or not any(outer.f_code in discarding for outer, _ in traceback.walk_stack(frame)):
        return False
    receiver = threading.get_ident()

    def send() -> None:
        time.sleep(_RESEND_DELAY_S)
        signal.pthread_kill(receiver, number)

    try:
        _thread.start_new_thread(send, ())
    except RuntimeError:
        return False
    return True


def _unwrapped(handler: Any) -> Any:
    return handler.replaced if isinstance(handler, _Handler) else handler


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _caught_outside_python(number: int) -> bool:
    """Python reports the default for a signal that C code handles, as `faulthandler.register` does."""
    with contextlib.suppress(OSError), open("/proc/self/status", "rb") as status:
        for line in status:
            if line.startswith(b"SigCgt:"):
                return bool(int(line.split()[1], 16) >> (number - 1) & 1)
    return False
