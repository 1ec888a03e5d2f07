"""Looking at processes, and signalling them."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Iterable, Iterator

PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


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
    pid = known.partition(":")[0]
    return int(pid) if pid.isdecimal() and identity(int(pid)) == known else None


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


def is_our_child(pid: int) -> bool:
    return _stat(pid, zombies=True)[1:2] == [b"%d" % os.getpid()]


def session_of(pid: int) -> int | None:
    fields = _stat(pid)
    return int(fields[3]) if fields else None


def is_stopped(pid: int) -> bool:
    return _stat(pid)[:1] == [b"T"]


def is_nsys(pid: int) -> bool:
    return name_of(pid).startswith(("nsys", "Qdstrm"))


def nsys_processes() -> list[int]:
    return list(filter(is_nsys, descendants()))


def arguments_of(pid: int) -> list[bytes]:
    try:
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            return file.read().split(b"\0")
    except OSError:
        return []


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
