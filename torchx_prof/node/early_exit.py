"""`after=exit`: no rank leaves before every rank's traces are whole."""

from __future__ import annotations

import time

from torchx_prof.node.record import RankRecord
from torchx_prof.node.task import Task
from torchx_prof.rundir.outcome import Barrier

# A shared file system may hide the last arrival from a listing for a while.
_RECOUNT_S = 20.0


class EarlyExit:
    def __init__(self, task: Task, record: RankRecord) -> None:
        self._barrier = Barrier(task.attempt, "saved", task.world_size)
        self._task = task
        self._record = record
        self._counted_at: float | None = None
        self._signed_in = False

    def arrive(self) -> None:
        if self._counted_at is None or (
            self._task.trains and time.monotonic() - self._counted_at > _RECOUNT_S
        ):
            self._counted_at = time.monotonic()
            with self._record.writing():
                self._barrier.arrive(self._task.rank)
                self._signed_in = True

    def may_leave(self) -> bool:
        self.arrive()
        # Where the folder cannot be written there is no way to know, and nothing to wait for.
        return self._barrier.passed() if self._signed_in else self._task.trains
