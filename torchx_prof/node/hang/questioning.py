"""The other end of the responder: asks each of a rank's processes for its stacks, with deadlines."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import time

from torchx_prof import json_lines
from torchx_prof.agent.watch import responder
from torchx_prof.agent.watch.answers import RecordAnswer, StacksAnswer, ThreadFrames
from torchx_prof.host import processes
from torchx_prof.rundir import typed
from torchx_prof.rundir.evidence import FlightRecord, RankState

# A thread that has not got the GIL by the first time is dumped without it, and is given up at the second.
_DUMP_AFTER_S, _ASLEEP_S = 3.0, 5.0
_AWAKE_S = 15.0
_CPU_LOOK_S = 0.3
_BUSY_SHARE = 0.1
# glibc has a function for it only from 2.30.
_TGKILL = {"x86_64": 234, "aarch64": 131, "ppc64le": 250}
_THREAD = re.compile(rf"{responder.THREAD_NAME}(\d+)({responder.NO_DUMP})?\n")
_DUMPED_THREAD = re.compile(r"^Thread 0x\w+ .*\n((?:  .*\n)*)", re.MULTILINE)
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


class Questioned:
    """One process."""

    def __init__(self, pid: int, parent: int | None) -> None:
        self.pid, self.parent = pid, parent
        self.letter, self._cpu_s = processes.state_and_cpu_s(pid)
        self.folder = processes.proc_link(pid, "cwd")
        self.busy = False
        self.answer: StacksAnswer | None = None
        self.threads: list[ThreadFrames] = []  # the training thread first
        self.record: FlightRecord | None = None
        self._began, self._wants_record, self._dumped = time.monotonic(), False, False
        self._thread = None if self.state == "stopped" else self._find_thread()

    @property
    def state(self) -> RankState:
        if self.letter in ("T", "t"):
            return "stopped"
        return "running" if self.answer else "gil" if self._dumped and self.threads else "unseen"

    @property
    def is_python(self) -> bool:
        return bool(self.threads) or "python" in processes.name_of(self.pid)

    @property
    def is_loader(self) -> bool:
        return self.is_inside("/torch/utils/data/", "_worker_loop")

    def is_inside(self, folder: str, function: str) -> bool:
        frames = self.threads[0].frames if self.threads else []
        return any(name == function and folder in path for path, _, name in frames)

    def ask(self, with_record: bool) -> None:
        self._wants_record = with_record
        with contextlib.suppress(OSError):
            os.truncate(self._file() or "", 0)
        self._signal(responder.ASK_STACKS)
        if with_record:
            self._signal(responder.ASK_RECORD)

    def listen(self) -> bool:
        """Whether more may come."""
        if self._thread is None or not processes.identity(self.pid):
            return False
        content, waited_s = self._read(), time.monotonic() - self._began
        for fields in filter(None, map(json_lines.decode, content.splitlines())):
            if "threads" in fields:
                self.answer = typed.or_none(StacksAnswer, fields) or self.answer
            elif said := typed.or_none(RecordAnswer, fields):
                self.record, self._wants_record = said.record, False
        if self.answer is not None:
            self.threads = self.answer.threads
            return self._wants_record and waited_s < _AWAKE_S
        self.threads = _dumped_threads(content.decode(errors="replace"))
        # A dump reads the stacks with no lock, which is safe only while no Python runs.
        grace_s = _AWAKE_S - _ASLEEP_S if responder.AWAKE in content else 0
        if waited_s > _DUMP_AFTER_S + grace_s and not self._dumped and self._may_dump():
            self._dumped = True
            self._signal(responder.ASK_DUMP)
        return waited_s < _ASLEEP_S + grace_s

    def measure_cpu(self) -> None:
        letter, cpu_s = processes.state_and_cpu_s(self.pid)
        # On a crowded host, one that is ready to run gets little time.
        ready = self.letter == letter == "R"
        self.busy = ready or cpu_s - self._cpu_s > _BUSY_SHARE * (time.monotonic() - self._began)
        # A process may only have been passing through the kernel.
        self.letter = "S" if self.letter == "D" != letter else self.letter

    def restart_cpu_clock(self) -> None:
        self._began, self._cpu_s = time.monotonic(), processes.state_and_cpu_s(self.pid)[1]

    def _find_thread(self) -> int | None:
        with contextlib.suppress(OSError):
            return next(filter(self._name, map(int, os.listdir(f"/proc/{self.pid}/task"))), None)
        return None

    def _name(self, thread: int | None) -> re.Match[str] | None:
        return _THREAD.fullmatch(processes.proc_text(self.pid, f"task/{thread}/comm"))

    def _file(self) -> str | None:
        """None where the program has closed it. The number may be one of its own files by now."""
        name = self._name(self._thread)
        if name and processes.proc_link(self.pid, f"fd/{name[1]}").startswith(
            f"/memfd:{responder.FILE_NAME}"
        ):
            return f"/proc/{self.pid}/fd/{name[1]}"
        return None

    def _read(self) -> bytes:
        with contextlib.suppress(OSError), open(self._file() or "", "rb") as file:
            return file.read()
        return b""

    def _may_dump(self) -> bool:
        """Python drops the handler as it shuts down, and the signal would then end the process."""
        caught = re.search(r"^SigCgt:\s*(\w+)", processes.proc_text(self.pid, "status"), re.MULTILINE)
        name = self._name(self._thread)
        handled = caught and int(caught[1], 16) >> (responder.ASK_DUMP - 1) & 1
        return bool(handled and name and not name[2] and self._file())

    def _signal(self, number: int) -> None:
        if self._thread is not None and (call := _TGKILL.get(os.uname().machine)):
            ctypes.CDLL(None).syscall(*map(ctypes.c_long, (call, self.pid, self._thread, number)))


def question(everyone: list[Questioned], with_record: bool) -> None:
    waiting = everyone
    for process in everyone:
        process.ask(with_record)
    while waiting := [process for process in waiting if process.listen()]:
        time.sleep(0.05)
    # Only now, since answering takes CPU time too.
    for process in everyone:
        process.restart_cpu_clock()
    time.sleep(_CPU_LOOK_S)
    for process in everyone:
        process.measure_cpu()


def _dumped_threads(text: str) -> list[ThreadFrames]:
    """faulthandler lists the main thread last, the innermost call first, and escapes what is not ASCII."""

    def unescaped(name: str) -> str:
        return name.encode().decode("unicode_escape", errors="replace")

    stacks = (reversed(_DUMPED_FRAME.findall(lines)) for lines in reversed(_DUMPED_THREAD.findall(text)))
    return [
        ThreadFrames(
            "", [[unescaped(path), int(line), unescaped(function)] for path, line, function in stack]
        )
        for stack in stacks
    ]
