"""`after=exit`: no rank leaves before every rank's traces are whole."""

from __future__ import annotations

from torchx_prof.host.clock import Clock
from torchx_prof.node.record import RankRecord
from torchx_prof.node.task import Task
from torchx_prof.rundir.outcome import Barrier

# A shared file system may hide the last arrival from a listing for a while, and the folder may move.
_RECOUNT_S = 20.0


class EarlyExit:
    def __init__(self, task: Task, record: RankRecord, clock: Clock) -> None:
        self._clock = clock
        self._task = task
        self._record = record
        self._counted_at: float | None = None
        self._barrier: Barrier | None = None
        self._signed_in = False

    def arrive(self) -> None:
        if self._counted_at is None or self._clock.monotonic() - self._counted_at > _RECOUNT_S:
            self._counted_at, self._barrier = self._clock.monotonic(), None
            with self._record.writing():
                barrier = Barrier(self._task.attempt.find(), "saved", self._task.world_size)
                # A role that does not train may wait for days, and must not list the folder all that time.
                if self._task.trains or not self._signed_in:
                    barrier.arrive(self._task.rank)
                self._barrier, self._signed_in = barrier, True

    def may_leave(self) -> bool:
        self.arrive()
        # Where the folder cannot be written there is no way to know, and nothing to wait for.
        return self._task.trains if self._barrier is None else self._barrier.passed()
