"""The supervisor's descendants: started, adopted, reaped, and ended."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterable, Iterator
from typing import Any

from torchx_prof.node.keeper import PASSED_ON

_PR_SET_CHILD_SUBREAPER = 36


def _stat(pid: int | str, zombies: bool = False) -> list[bytes]:
    """The fields of /proc/PID/stat from the state on. Empty for a process that has ended."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
    except OSError:
        return []
    return [] if fields[:1] == [b"Z"] and not zombies else fields


def identity(pid: int) -> str | None:
    """`pid:start time`, which no later process with that pid shares. None once it has ended."""
    fields = _stat(pid)
    return f"{pid}:{int(fields[19])}" if fields else None


def running_pid(known: str) -> int | None:
    pid = int(known.partition(":")[0])
    return pid if identity(pid) == known else None


def descendants(zombies: bool = False) -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        if fields := _stat(name, zombies):
            children.setdefault(int(fields[1]), []).append(int(name))
    found = list(children.get(os.getpid(), ()))
    for pid in found:
        found += children.get(pid, ())
    return found


def have_zombies() -> bool:
    return any(not identity(pid) for pid in descendants(zombies=True))


def name_of(pid: int) -> str:
    try:
        return os.path.basename(os.readlink(f"/proc/{pid}/exe"))
    except OSError:
        return ""


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


@contextlib.contextmanager
def shielding() -> Iterator[None]:
    """Processes started inside inherit the mask, so a cancel does not reach them."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Family:
    def __init__(self) -> None:
        self._children: dict[int, subprocess.Popen[bytes]] = {}
        self.orphan_codes: dict[int, int | None] = {}
        # nsys writes from a daemon. Adopting it keeps it in Slurm's view and in ours.
        with contextlib.suppress(ImportError, OSError, AttributeError):
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    def start(self, command: list[str], **options: Any) -> subprocess.Popen[bytes]:
        options.setdefault("stdin", subprocess.DEVNULL)
        with shielding():
            child = subprocess.Popen(command, start_new_session=True, **options)
        self._children[child.pid] = child
        return child

    def reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                child = self._children.pop(ended.si_pid, None)
                if child is not None and child.returncode is None:
                    child.wait()
                    continue
                code = os.waitstatus_to_exitcode(os.waitpid(ended.si_pid, 0)[1])
                if ended.si_pid in self.orphan_codes:
                    self.orphan_codes[ended.si_pid] = code

    def end_strays(self, grace_s: float = 3.0) -> None:
        send(descendants(), signal.SIGTERM)
        killing_at = time.monotonic() + grace_s
        # A process that is stuck in the kernel outlives KILL, and is not waited for.
        while (strays := descendants()) and time.monotonic() < killing_at + grace_s:
            if time.monotonic() > killing_at:
                send(strays, signal.SIGKILL)
            time.sleep(0.02)
        self.reap()
