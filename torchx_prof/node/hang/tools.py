"""Runs the hang watch's workers. Threads wait for them, so that a hung tool holds up no signal."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Generic, TypeVar

from torchx_prof import json_lines
from torchx_prof.host.children import start_shielded
from torchx_prof.host.runtime import python_command
from torchx_prof.node.hang.orders import VARIABLES, ExaminationOrder, InquiryOrder
from torchx_prof.node.program import Program
from torchx_prof.node.record import RankRecord
from torchx_prof.node.task import Task
from torchx_prof.terminal import printable, say

_Result = TypeVar("_Result")
_LAST_LINES_S = 1.0


class Work(Generic[_Result]):
    """A worker process. Each line that it prints may change `result`, which is final once it is done."""

    def __init__(
        self, words: list[str], order: object, result: _Result, hear: Callable[[_Result, bytes], _Result]
    ) -> None:
        self.result = result
        self._command = python_command(*words, json_lines.encode(**vars(order)).decode(), bare=True)
        self._hear = hear
        self._process: subprocess.Popen[bytes] | None = None
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def is_done(self, wait_s: float = 0.0) -> bool:
        self._thread.join(wait_s)
        return not self._thread.is_alive()

    def kill(self) -> None:
        if self._process is not None:
            self._process.kill()
        self.is_done(_LAST_LINES_S)

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with contextlib.suppress(OSError), start_shielded(self._command, stdout=subprocess.PIPE) as process:
            self._process = process
            for line in process.stdout or ():
                self.result = self._hear(self.result, line)


class HangTools:
    def __init__(self, task: Task, program: Program, record: RankRecord) -> None:
        self._task, self._program, self._record = task, program, record

    def examine(self, order: ExaminationOrder) -> Work[bytes]:
        """Gives the rank's answer as a line, or nothing."""
        task, status, program = self._task, self._record.status, self._program
        order = replace(order, host=status.host, ending=status.ending, launcher=task.launcher)
        order.tasks = task.world_size
        order.program = program.pid if program.returncode is None else None
        order.env = {name: task.env[name] for name in VARIABLES if name in task.env}
        return Work(["node.hang.examination"], order, b"", bytes.__add__)

    def inquire(self, order: InquiryOrder) -> Work[int | None]:
        """Gives the request of the record that it saves, if any."""
        held = self._task.attempt
        place = [held.handle, held.key, str(held.number), str(self._task.rank)]
        return Work(["workers.hang_inquiry", *place], order, None, self._hear)

    def _hear(self, saved: int | None, line: bytes) -> int | None:
        message = json_lines.decode(line) or {}
        if "say" in message:
            self._tell(message["say"])
        return message.get("saves", saved)

    def _tell(self, text: str) -> None:
        """In the rank's log, and in the job's."""
        say(text)
        if self._task.batch_log is not None:
            with contextlib.suppress(OSError):
                os.write(self._task.batch_log, f"torchx-prof: {printable(text)}\n".encode(errors="replace"))
