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


def parents_below(root: int, zombies: bool = False) -> dict[int, int]:
    """The parent of each descendant. A parent comes before its children."""
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        if fields := _stat(name, zombies):
            children.setdefault(int(fields[1]), []).append(int(name))
    found = [(child, root) for child in children.get(root, ())]
    for pid, _ in found:
        found += [(child, pid) for child in children.get(pid, ())]
    return dict(found)


def descendants(zombies: bool = False) -> list[int]:
    return list(parents_below(os.getpid(), zombies))


def state_and_cpu_s(pid: int) -> tuple[str, float]:
    """The kernel's letter for the main thread, and the CPU time of all. No letter once it has ended."""
    if not (fields := _stat(pid)):
        return "", 0.0
    return fields[0].decode(), (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def resident_bytes(pid: int) -> int:
    fields = _stat(pid)
    return int(fields[21]) * os.sysconf("SC_PAGE_SIZE") if fields else 0


def proc_text(pid: int, name: str) -> str:
    """A file under /proc/PID. Empty where it cannot be read."""
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def proc_link(pid: int, name: str) -> str:
    try:
        return os.readlink(f"/proc/{pid}/{name}")
    except OSError:
        return ""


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
    return os.path.basename(proc_link(pid, "exe"))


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
