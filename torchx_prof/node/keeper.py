"""The program's parent, and the process that nsys launches.

nsys runs with signals blocked, takes over its child's output, and does not return its exit code faithfully.
The keeper undoes all that: it gets the command and the real descriptors from the supervisor, starts the
program with no signal blocked, and reports how it ended. It also sees whether a signal went to every
process or to the supervisor alone, so that the program gets each one once.
"""

import contextlib
import fcntl
import os
import select
import signal
import socket
import time

from torchx_prof.host.processes import PASSED_ON
from torchx_prof.json_lines import decode, encode

MAX_DESCRIPTORS = 200
# How far apart the processes of a task may get one broadcast signal.
_BROADCAST_AFTER_S = 0.2
_BROADCAST_BEFORE_S = 5.0


def main(address: str) -> int:
    link = socket.socket(socket.AF_UNIX)
    orders, descriptors = _await_orders(link, address)
    if not orders:
        # The supervisor has given up on this keeper.
        return 0
    # nsys clears it, which would leave the program's checkpoints open to everyone.
    os.umask(orders["umask"])
    try:
        pid = _start(
            orders["command"], orders["env"], dict(zip(orders["descriptors"], descriptors, strict=True))
        )
    except OSError as error:
        _tell(link, code=127 if isinstance(error, FileNotFoundError) else 126, error=error.strerror)
        return 0
    _tell(link, pid=pid)
    _keep(link, pid)
    return 0


def _await_orders(link: socket.socket, address: str) -> tuple[dict, list[int]]:
    with open("/proc/self/environ", "rb") as file:
        environment = os.fsdecode(file.read())
    try:
        link.connect(f"\0{address}")
        _tell(link, environment=environment)
        _, descriptors, _, _ = socket.recv_fds(link, 1, MAX_DESCRIPTORS)
    except ConnectionError:
        return {}, []
    return _read_line(link), descriptors


def _start(command: list[str], env: dict[str, str], descriptors: dict[int, int]) -> int:
    # Move them above every target number first, so that no dup2 overwrites one that is still needed.
    moved = {}
    for target, received in descriptors.items():
        moved[target] = fcntl.fcntl(received, fcntl.F_DUPFD_CLOEXEC, max(descriptors) + 1)
        os.close(received)
    os.environ["PATH"] = env.get("PATH", os.defpath)
    try:
        return os.posix_spawnp(
            command[0],
            command,
            env,
            file_actions=[(os.POSIX_SPAWN_DUP2, source, target) for target, source in moved.items()],
            setpgroup=0,
            setsigmask=(),
            setsigdef=(*PASSED_ON, signal.SIGPIPE, signal.SIGXFSZ),
        )
    finally:
        for source in moved.values():
            os.close(source)


def _keep(link: socket.socket, pid: int) -> None:
    """Stays until the supervisor hangs up, since nsys ends its session when this process ends."""
    wake, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    # Drop the pending signals: they were sent before the program started, so it has not had them.
    while signal.sigtimedwait(PASSED_ON, 0):
        pass
    seen: dict[int, float] = {}
    for number in (*PASSED_ON, signal.SIGCHLD):
        signal.signal(number, lambda number, _: seen.update({number: time.monotonic()}))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    running = True
    while True:
        if running and (ended := os.waitpid(pid, os.WNOHANG))[0]:
            running = False
            _tell(link, code=os.waitstatus_to_exitcode(ended[1]))
        ready, _, _ = select.select([link.fileno(), wake], [], [])
        if wake in ready:
            os.read(wake, 4096)
        if link.fileno() not in ready:
            continue
        order = _read_line(link)
        if not order:
            if running:
                os.killpg(pid, signal.SIGKILL)
            return
        if running:
            time.sleep(_BROADCAST_AFTER_S if order["signal"] not in seen else 0)
            if time.monotonic() - seen.pop(order["signal"], -_BROADCAST_BEFORE_S) >= _BROADCAST_BEFORE_S:
                _signal(pid, order["signal"], order["group"])


def _signal(pid: int, number: int, group: bool) -> None:
    try:
        os.kill(-pid if group else pid, number)
    except ProcessLookupError:
        # The program has left its group, as interactive shells do.
        os.kill(pid, number)


def _read_line(link: socket.socket) -> dict:
    line = b""
    try:
        while not line.endswith(b"\n") and (waiting := link.recv(65536, socket.MSG_PEEK)):
            line += link.recv(waiting.find(b"\n") + 1 or len(waiting))
    except ConnectionError:
        return {}
    return decode(line) or {}


def _tell(link: socket.socket, **message: object) -> None:
    with contextlib.suppress(ConnectionError):
        link.sendall(encode(**message))
