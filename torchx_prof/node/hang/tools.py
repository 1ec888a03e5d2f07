"""The hang watch's slow work. It runs on threads, so that a hung tool or file system holds up no signal."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import NamedTuple, TypeVar

from torchx_prof import json_lines
from torchx_prof.host.children import start_shielded
from torchx_prof.host.runtime import python_command
from torchx_prof.node.hang.examination import Stall, examine
from torchx_prof.node.program import Program
from torchx_prof.node.record import RankRecord
from torchx_prof.node.task import Task
from torchx_prof.rundir import hangs
from torchx_prof.rundir.evidence import RankEvidence
from torchx_prof.terminal import printable, say

_Result = TypeVar("_Result")
_RECORDING_S = 2.0


class InquiryOrder(NamedTuple):
    idle_s: int
    limit_s: int
    heard: int  # the latest request for stacks that the asker knows of
    earlier: int | None  # the request of this stall's record
    cancels: bool


class HangTools:
    def __init__(self, task: Task, program: Program, record: RankRecord) -> None:
        self._task, self._program, self._record = task, program, record
        self._worker: subprocess.Popen[bytes] | None = None
        self._recording: Future[None] | None = None

    def examine(self, stall: Stall) -> Future[list[RankEvidence]]:
        task, status = self._task, self._record.status

        def unseen(error: Exception) -> list[RankEvidence]:
            return [RankEvidence(task.rank, "unseen", status.host, remark=f"a fault of ours: {error!r}")]

        return _on_a_thread(lambda: examine(task, self._program.pid, status, stall), unseen)

    def inquire(self, order: InquiryOrder) -> Future[int | None]:
        """Gives the request of the record that it has saved, if any."""
        return _on_a_thread(lambda: self._run_worker(order), lambda _: None)

    def record_pause(self, request: int, lasted_s: int) -> None:
        def record() -> None:
            if hangs.mark_as_pause(self._task.attempt.find(), request, lasted_s):
                self._tell(f"steps go on after {lasted_s:,} s, so that was a pause, and no hang")

        self._recording = _on_a_thread(record, lambda _: None)

    def _tell(self, text: str) -> None:
        """In the rank's log, and in the job's."""
        say(text)
        if self._task.batch_log is not None:
            with contextlib.suppress(OSError):
                os.write(self._task.batch_log, f"torchx-prof: {printable(text)}\n".encode(errors="replace"))

    def close(self) -> None:
        if self._worker is not None:
            self._worker.kill()
        if self._recording is not None:
            wait([self._recording], _RECORDING_S)

    def _run_worker(self, order: InquiryOrder) -> int | None:
        held, saved = self._task.attempt, None
        place = (held.handle, held.key, str(held.number), str(self._task.rank))
        command = python_command("workers.hang_inquiry", *place, json.dumps(order._asdict()))
        with start_shielded(command, stdout=subprocess.PIPE) as worker:
            self._worker = worker
            for message in filter(None, map(json_lines.decode, worker.stdout or ())):
                saved = message.get("saved", saved)
                if "say" in message:
                    self._tell(message["say"])
        return saved


def _on_a_thread(work: Callable[[], _Result], failed: Callable[[Exception], _Result]) -> Future[_Result]:
    """Not an executor's, which the supervisor's exit would wait for."""
    future: Future[_Result] = Future()

    def run() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            future.set_result(work())
        except Exception as error:
            future.set_result(failed(error))

    threading.Thread(target=run, daemon=True).start()
    return future
