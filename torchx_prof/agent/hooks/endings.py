"""How the process ends: noticing each way, and bringing it about for `after=exit`."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from torchx_prof import protocol
from torchx_prof.agent import gpu
from torchx_prof.agent.channel import Channel
from torchx_prof.host.clock import Clock
from torchx_prof.terminal import say

_RELEASE_WAIT_S = 15 * 60
_per_thread = threading.local()


def watch(process_ends: Callable[[str | None, int | None], None]) -> None:
    """Call `process_ends(uncaught exception's type, code given to os._exit)` while Python can still run."""

    def at_exit() -> None:
        uncaught = getattr(sys, "last_value", None)
        process_ends(None if uncaught is None else type(uncaught).__name__, None)

    real_exit = os._exit

    # Children of multiprocessing leave this way, and so do many signal handlers.
    @functools.wraps(real_exit)
    def exit_at_once(status: int) -> None:
        try:
            # Another thread is a watchdog that has found the program stuck, and must not get stuck too.
            if threading.current_thread() is threading.main_thread():
                process_ends(None, status)
        finally:
            real_exit(status)

    # So that it can be pickled, like the real one.
    exit_at_once.__module__ = "os"
    atexit.register(at_exit)
    os._exit = exit_at_once  # type: ignore[assignment]


def watch_failing_exits(exits: Callable[[FrameType], None]) -> None:
    """Call `exits(the caller's frame)` for an exit that means failure. No exit handler can see its code."""

    def telling(real_exit: Any) -> Any:
        @functools.wraps(real_exit)
        def exit_and_tell(*args: Any, **kwargs: Any) -> None:
            if [*args, *kwargs.values()] not in ([], [None], [0]):
                exits(sys._getframe(1))
            real_exit(*args, **kwargs)

        return exit_and_tell

    sys.exit, os._exit = telling(sys.exit), telling(os._exit)


def when_this_thread_ends(callback: Callable[[], None]) -> None:
    """Python drops a thread's locals on that same thread, as its last act."""
    if threading.current_thread() is not threading.main_thread():
        witness = threading.Event()
        vars(_per_thread).setdefault("witnesses", []).append(witness)
        weakref.finalize(witness, callback).atexit = False


def skip_native_exit_handlers() -> None:
    """Python still shuts down in full, and the exit code stays the program's."""
    import ctypes

    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)
    # Handlers run last to first, so C's buffered output is still written.
    libc["__cxa_atexit"](libc.fflush, None, None)


def exit_when_released(channel: Channel, clock: Clock) -> None:
    # Peers may still need this rank's queued collectives to finish their last step.
    gpu.drain(patient=True)
    channel.send(protocol.Finished())
    deadline = clock.monotonic() + _RELEASE_WAIT_S
    while not channel.released() and channel.flush() and clock.monotonic() < deadline:
        clock.sleep(0.05)
    say("the last window is over; ending the program, as after=exit asks")
    if threading.current_thread() is threading.main_thread():
        raise SystemExit(0)
    exit_now()


def exit_now() -> None:
    """Leave with 0 where a SystemExit would not end the process."""
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(0)
