"""How far a rank is, and how fast it goes."""

from __future__ import annotations

import collections

from torchx_prof import protocol
from torchx_prof.host.clock import Clock
from torchx_prof.rundir.step_log import COUNT, KIND, LONG, SET_UP, TIME, end_of

_RECENT_US = 10_000_000
_RECENT_STEPS = 5
_LATEST_US = 2_000_000


class PaceMeter:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.step: int | None = None  # the one now running
        self.began_ns = 0
        # The steps and the time of each batch.
        self._batches: collections.deque[tuple[int, int]] = collections.deque()
        self._usual: collections.deque[tuple[int, int]] = collections.deque(maxlen=10)

    def hear(self, event: protocol.Logged) -> None:
        rows = event.batch.rows
        self.step = end_of(event.batch)
        self.began_ns = self._clock.time_ns() - event.idle_us * 1000
        if timed := [row for row in rows if row[KIND] != SET_UP]:
            self._batches.append(_sums(timed))
            while _covers(list(self._batches)[1:]):
                self._batches.popleft()
        if usual := [row for row in timed if row[KIND] != LONG]:
            self._usual.append(_sums(usual))

    @property
    def step_us(self) -> int:
        """The mean of the last ten seconds, pauses included. 0 until it is known."""
        return _mean(list(self._batches))

    @property
    def latest_step_us(self) -> int:
        """Of the last two seconds, without pauses."""
        latest: list[tuple[int, int]] = []
        for batch in reversed(self._usual):
            if sum(time for _, time in latest) < _LATEST_US:
                latest.append(batch)
        return _mean(latest) or self.step_us

    @property
    def usual_step_us(self) -> int:
        """The median of the last batches. A pause in a window is not marked as long, and spoils a mean."""
        means = sorted(_mean([batch]) for batch in self._usual)
        return means[(len(means) - 1) // 2] if means else 0

    @property
    def short_step_us(self) -> int:
        """A job that has slowed may speed up again, and must still hear of a window in time."""
        fastest = min((_mean([batch]) for batch in self._usual), default=self.step_us)
        return max(fastest, self.latest_step_us // 2)


def _sums(rows: list[list[int]]) -> tuple[int, int]:
    return sum(row[COUNT] for row in rows), sum(row[TIME] for row in rows)


def _covers(batches: list[tuple[int, int]]) -> bool:
    steps, time = sum(count for count, _ in batches), sum(time for _, time in batches)
    return steps >= _RECENT_STEPS and time >= _RECENT_US


def _mean(batches: list[tuple[int, int]]) -> int:
    steps = sum(count for count, _ in batches)
    return max(sum(time for _, time in batches) // steps, 1) if steps else 0
