"""`slow_trigger`: decides from one rank's step log that steps have stayed slow."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import NamedTuple

from torchx_prof.rundir.step_log import COUNT, KIND, LONG, PROFILED, SET_UP, TIME

_WARM_UP_STEPS = 10
_GOOD_STEPS = 20
# The median of the latest stretch must be slow, and this share at least half as much, so no pause counts.
_SLOW_SHARE = 0.8
_STRETCH_STEPS = 10
# The stretch is a tenth of the run so far, within these bounds. A long run has more passing hiccups.
_SHORTEST_US, _LONGEST_US = 2_000_000, 30_000_000
_MOST_GOOD_ROWS = 2048


class _Row(NamedTuple):
    step_us: float
    steps: int
    counted_us: int


class SlowSteps(NamedTuple):
    before_us: float
    now_us: float


class SlowTrigger:
    def __init__(self, factor: float) -> None:
        self._factor = factor
        self._seen_steps = self._seen_us = 0
        self.start_afresh()

    def start_afresh(self) -> None:
        self._stretch: collections.deque[_Row] = collections.deque()
        self._stretch_steps, self._stretch_us = 0, 0
        # Every `_stride`th of the rows before the stretch.
        self._good: list[_Row] = []
        self._stride, self._good_rows = 1, 0

    def hear(self, rows: list[list[int]]) -> SlowSteps | None:
        for row in rows:
            self._seen_steps += row[COUNT]
            if row[KIND] == PROFILED:
                # Steps can stay slower once a profiler has been attached.
                self.start_afresh()
            elif row[KIND] != SET_UP and self._seen_steps > _WARM_UP_STEPS:
                # One pause must not stand in for the time that slow steps have lasted.
                counted = min(row[TIME], _SHORTEST_US // _STRETCH_STEPS) if row[KIND] == LONG else row[TIME]
                self._add(_Row(row[TIME] / row[COUNT], row[COUNT], counted))
        if sum(row.steps for row in self._good) * self._stride < _GOOD_STEPS:
            return None
        before, now = _quantile(self._good, 0.5), _quantile(self._stretch, 0.5)
        steady = _quantile(self._stretch, 1 - _SLOW_SHARE) >= (1 + self._factor) / 2 * before
        return SlowSteps(before, now) if steady and now >= self._factor * before else None

    def _add(self, row: _Row) -> None:
        self._stretch.append(row)
        self._stretch_steps += row.steps
        self._stretch_us += row.counted_us
        self._seen_us += row.counted_us
        needed_us = min(max(self._seen_us / 10, _SHORTEST_US), _LONGEST_US)
        while True:
            oldest = self._stretch[0]
            steps, time = self._stretch_steps - oldest.steps, self._stretch_us - oldest.counted_us
            if steps < _STRETCH_STEPS or time < needed_us:
                return
            self._stretch_steps, self._stretch_us = steps, time
            self._keep_as_good(self._stretch.popleft())

    def _keep_as_good(self, row: _Row) -> None:
        if not self._good_rows % self._stride:
            self._good.append(row)
        self._good_rows += 1
        if len(self._good) >= _MOST_GOOD_ROWS:
            self._good, self._stride = self._good[::2], 2 * self._stride


def _quantile(rows: Iterable[_Row], share: float) -> float:
    ordered = sorted(rows)
    left = share * sum(row.steps for row in ordered)
    for row in ordered:
        if (left := left - row.steps) < 0:
            break
    return row.step_us
