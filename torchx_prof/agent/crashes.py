"""Describes the exception or the exit with which this process dies. It records no variable."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
import traceback
from types import FrameType
from typing import Any

from torchx_prof.agent import gpu
from torchx_prof.agent.source_lines import plain_frames, stack_of
from torchx_prof.frames import Frame, spell_stack
from torchx_prof.rundir.crash import Allocator, Crash

_LONGEST_MESSAGE = 2000


def of_exit(caller: FrameType | None) -> Crash:
    return _placed(Crash(time.time_ns(), pid=os.getpid()), stack_of(caller))


def of_exception(error: BaseException, scratch: str) -> Crash:
    crash = Crash(time.time_ns(), pid=os.getpid(), exception=type(error).__name__)
    # Whatever the exception's own code does, its type and line are still told.
    with contextlib.suppress(Exception):
        if killed := _killed_child(error):
            return killed
        crash.message = str(error).strip()[:_LONGEST_MESSAGE]
        if crash.exception == "OutOfMemoryError" or "CUDA out of memory" in crash.message:
            crash.allocator = _allocator()
            crash.allocator.snapshot = _save_snapshot(scratch)
    return _placed(crash, plain_frames(traceback.walk_tb(error.__traceback__)))


def _placed(crash: Crash, frames: list[Frame]) -> Crash:
    folder = ""
    with contextlib.suppress(OSError):
        folder = os.getcwd()
    crash.stack, crash.source = spell_stack(frames, folder)
    return crash


def _killed_child(error: Any) -> Crash | None:
    """A process that dies of a signal says nothing, but torchrun and `spawn` name it. They send TERM."""
    if type(error).__name__ == "ChildFailedError":
        failures = [(rank, failure.pid, failure.exitcode) for rank, failure in error.failures.items()]
    elif type(error).__name__ == "ProcessExitedException":
        failures = [(None, getattr(error, "error_pid", None) or error.pid, error.exit_code)]
    else:
        return None
    for rank, pid, code in failures:
        if code < 0 and code != -signal.SIGTERM:
            return Crash(time.time_ns(), rank, pid, signal=signal.Signals(-code).name)
    return None


def _allocator() -> Allocator:
    """The traceback keeps the failed step's tensors alive, so these are still the figures at the error."""
    return max(map(gpu.allocator_figures, gpu.used_devices() if gpu.in_use() else []), key=_reserved)


def _reserved(allocator: Allocator) -> int:
    return allocator.reserved_bytes


def _save_snapshot(scratch: str) -> str | None:
    torch = sys.modules["torch"]
    if not getattr(torch._C, "_cuda_isHistoryEnabled", bool)():
        return None
    torch.cuda.memory._dump_snapshot(path := os.path.join(scratch, f"oom.{os.getpid()}.pickle"))
    return path
