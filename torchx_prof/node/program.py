"""The supervisor's hold on the user's program, through its keeper."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import struct
import subprocess
import time
from collections.abc import Mapping

from torchx_prof.host import processes
from torchx_prof.host.children import ChildProcesses
from torchx_prof.host.runtime import python_command
from torchx_prof.json_lines import LineReader, encode
from torchx_prof.node import keeper


class Program:
    def __init__(self, children: ChildProcesses) -> None:
        self.pid: int | None = None
        self.returncode: int | None = None  # negative for a signal
        self.error: str | None = None
        self.started = False
        self.keeper_was_killed = False
        self._children = children
        self._descriptors = _inherited_descriptors()
        self._listen()
        self._link: socket.socket | None = None
        self._reader: LineReader | None = None

    @property
    def keeper_command(self) -> list[str]:
        return python_command("node.keeper", self._address, bare=True)

    @property
    def waitable(self) -> list[int]:
        return self._reader.waitable if self._reader else []

    def await_keeper(self, parent: subprocess.Popen[bytes], timeout_s: float) -> dict[str, str] | None:
        """The environment that the keeper was given. None if `parent` ends first, or the time is up."""
        self.release()
        slow_at, deadline = time.monotonic() + 2, time.monotonic() + timeout_s
        stalls = self._children.stalls
        stalls.stopped_nsys = None
        while parent.poll() is None and time.monotonic() < deadline and not stalls.stopped_nsys:
            if time.monotonic() > slow_at:
                stalls.watch(processes.descendants())
                stalls.look()
            if self._reader is None:
                self._accept()
            elif select.select([self._reader.fd], [], [], 0.05)[0]:
                for message in self._reader.messages():
                    pairs = (entry.partition("=") for entry in message["environment"].split("\0") if entry)
                    return {name: value for name, _, value in pairs}
                if self._reader.ended:
                    self.release()
        # Listen at a new address: this keeper may still connect, and must not be taken for the next.
        self._listener.close()
        self._listen()
        return None

    def start(self, command: list[str], env: Mapping[str, str]) -> None:
        assert self._link is not None
        os.umask(umask := os.umask(0o077))
        self._link.setblocking(True)
        socket.send_fds(self._link, [b"."], self._descriptors)
        self._link.sendall(encode(command=command, env=dict(env), descriptors=self._descriptors, umask=umask))
        self.started = True
        self._link.setblocking(False)
        self._listener.close()

    def start_alone(self, command: list[str], env: Mapping[str, str]) -> None:
        if self.await_keeper(self._children.start(self.keeper_command), timeout_s=600) is None:
            raise ChildProcessError("the program's parent process did not start")
        self.start(command, env)

    def poll(self) -> None:
        if self._reader is None or self.returncode is not None:
            return
        for message in self._reader.messages():
            if "pid" in message:
                self.pid = message["pid"]
                self._children.orphan_codes[message["pid"]] = None
            else:
                self.returncode, self.error = message["code"], message.get("error")
        self.keeper_was_killed = self._reader.ended and self.returncode is None
        if self.keeper_was_killed:
            # The program has become our child. It looks dead a moment before its last thread has ended.
            self._children.reap()
            code, pid = self._children.orphan_codes.get(self.pid or 0), self.pid
            lives = pid and (processes.identity(pid) or processes.is_our_child(pid))
            self.returncode = code if code is not None or lives else -signal.SIGKILL

    def pass_on(self, number: int, group: bool) -> None:
        if number == signal.SIGTERM and self.pid and self.returncode is None:
            # As Slurm does: a stopped process would not act on it.
            family = [self.pid, *processes.parents_below(self.pid)]
            processes.send(filter(processes.is_stopped, family), signal.SIGCONT)
        if self._link is not None and self.waitable:
            with contextlib.suppress(OSError):
                self._link.sendall(encode(signal=number, group=group))
        elif self.pid and self.returncode is None:
            processes.send([self.pid], number)

    def kill(self) -> None:
        if self.pid and self.returncode is None:
            processes.send([-self.pid, self.pid], signal.SIGKILL)

    def release(self) -> None:
        """Let the keeper go, and with it nsys."""
        if self._link is not None:
            self._link.close()
        self._link = self._reader = None

    def _listen(self) -> None:
        # An abstract socket needs no disk, and has no path to be too long.
        self._address = f"torchx-prof-{os.urandom(12).hex()}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{self._address}")
        self._listener.listen()

    def _accept(self) -> None:
        if select.select([self._listener], [], [], 0.02)[0]:
            link, _ = self._listener.accept()
            pid, uid, _ = struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            if uid == os.geteuid():
                self._link, self._reader = link, LineReader(link.fileno())
                self._children.stalls.watch([pid])
            else:
                link.close()


def _inherited_descriptors() -> list[int]:
    """The standard three, and any that a launcher left for the program, such as MPI's PMI_FD."""
    found = []
    for fd in sorted(map(int, os.listdir("/proc/self/fd"))):
        with contextlib.suppress(OSError):
            if os.get_inheritable(fd):
                found.append(fd)
    return found[: keeper.MAX_DESCRIPTORS]
