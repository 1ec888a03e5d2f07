"""The supervisor's descendants: started, adopted, reaped, and ended."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from typing import Any

from torchx_prof.host.clock import SYSTEM_CLOCK, Clock
from torchx_prof.host.processes import descendants, send, shielding
from torchx_prof.host.stalls import StallWatch

_PR_SET_CHILD_SUBREAPER = 36


def start_shielded(command: list[str], **options: Any) -> subprocess.Popen[bytes]:
    """Start a process that neither a cancel nor Ctrl-C reaches."""
    options.setdefault("stdin", subprocess.DEVNULL)
    with shielding():
        return subprocess.Popen(command, start_new_session=True, **options)


def output_of(command: list[str], limit_s: float) -> bytes:
    """Raises OSError and TimeoutExpired. A process that is stuck in the kernel is not waited for."""
    child = start_shielded(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    try:
        return child.communicate(timeout=limit_s)[0]
    finally:
        child.kill()


class ChildProcesses:
    def __init__(self, clock: Clock = SYSTEM_CLOCK) -> None:
        self._children: dict[int, subprocess.Popen[bytes]] = {}
        self.orphan_codes: dict[int, int | None] = {}
        self.stalls = StallWatch(clock)
        # nsys writes from a daemon. Adopting it keeps it in Slurm's view and in ours.
        with contextlib.suppress(ImportError, OSError, AttributeError):
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    @property
    def running(self) -> list[subprocess.Popen[bytes]]:
        return [child for child in self._children.values() if child.returncode is None]

    def start(self, command: list[str], **options: Any) -> subprocess.Popen[bytes]:
        return self.add(start_shielded(command, **options))

    def add(self, child: subprocess.Popen[bytes]) -> subprocess.Popen[bytes]:
        self._children[child.pid] = child
        self.stalls.watch([child.pid])
        return child

    def kill_group(self, child: subprocess.Popen[bytes]) -> None:
        send([-child.pid], signal.SIGKILL)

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
