"""What nsys has put into this process, kept from a program that tidies up: variables and descriptors.

With its descriptors closed, nsys's library crashes the process inside a window, and hangs it at exit.
"""

from __future__ import annotations

import _socket
import atexit
import contextlib
import functools
import os
from collections.abc import Callable

from torchx_prof.nsys import INJECTION_VARIABLE

# As they were when Python started.
variables = dict(os.environ)
_descriptors: dict[int, str] = {}
_pid = os.getpid()


def protect() -> None:
    """Call at start-up, before the program has opened anything."""
    if INJECTION_VARIABLE not in variables:
        return
    _descriptors.update({fd: _target(fd) for fd in _open_descriptors() if _opened_by_nsys(fd)})
    if _descriptors:
        # A partial, like the built-in, does not become a method where a class keeps it.
        os.close = functools.update_wrapper(functools.partial(_close, os.close), os.close)
        os.closerange = functools.update_wrapper(functools.partial(_closerange, os.closerange), os.closerange)
        atexit.register(_leave_without_nsys)


def forked() -> bool:
    """nsys does not follow a fork."""
    return os.getpid() != _pid


def intact() -> bool:
    """False once native code has closed or replaced nsys's descriptors. It may close a socket itself."""
    return all(_target(fd) == kept for fd, kept in _descriptors.items() if kept.startswith("anon_inode:"))


def restore_variables() -> None:
    """Without them nsys's library records nothing. `os.environ` stays as the program left it."""
    for name, value in variables.items():
        if (
            name.startswith(("NSYS_", "QUADD_")) or name.endswith("_INJECTION64_PATH")
        ) and name not in os.environ:
            os.putenv(name, value)


def keep_nsys_out_of_children() -> None:
    """Take nsys's libraries off LD_PRELOAD. A child that uses CUDA or NVTX still loads them by itself.

    nsys waits 30 s for a preloaded child that has died and is not yet reaped, as a cancel leaves them. That
    is all the time that Slurm gives.
    """
    if INJECTION_VARIABLE in variables and "LD_PRELOAD" in os.environ:
        folder = os.path.dirname(variables[INJECTION_VARIABLE])
        entries = os.environ.pop("LD_PRELOAD").split(":")
        if own := [entry for entry in entries if entry and os.path.dirname(entry) != folder]:
            os.environ["LD_PRELOAD"] = ":".join(own)


def _close(close: Callable[[int], None], fd: int) -> None:
    if not _is_nsyss(fd):
        close(fd)


def _closerange(closerange: Callable[[int, int], None], low: int, high: int) -> None:
    for fd in _open_descriptors():
        if low <= fd < high and _is_nsyss(fd):
            closerange(low, fd)
            low = fd + 1
    closerange(low, high)


def _is_nsyss(fd: int) -> bool:
    """nsys opens the file for a window's events when the window opens."""
    target = _target(fd)
    return not forked() and (target == _descriptors.get(fd) or "/injection_files/injection_" in target)


def _opened_by_nsys(fd: int) -> bool:
    """Its event loop, and its TCP connections to the daemon. A launcher hands down pipes and Unix sockets."""
    target = _target(fd)
    if fd > 2 and target.startswith("socket:"):
        probe = _socket.socket(fileno=fd)
        try:
            return probe.family == _socket.AF_INET
        finally:
            probe.detach()
    return target.startswith("anon_inode:") and not os.get_inheritable(fd)


def _open_descriptors() -> list[int]:
    with contextlib.suppress(OSError):
        return sorted(map(int, os.listdir("/proc/self/fd")))
    return []


def _target(fd: int) -> str:
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/self/fd/{fd}")
    return ""


def _leave_without_nsys() -> None:
    if not forked() and not intact():
        from torchx_prof.agent.hooks.endings import skip_native_exit_handlers

        skip_native_exit_handlers()
