"""The communication calls of all ranks, as columns on one axis of time."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from torchx_prof.analysis.intervals import Intervals
from torchx_prof.summary.model import Collectives

if TYPE_CHECKING:
    from torchx_prof.analysis.job.model import JobSummary
    from torchx_prof.analysis.job.rank_step import RankStep, StepKey
    from torchx_prof.traces.model import Column

POINT_TO_POINT = ("send", "recv", "sendrecv")
# Their members need not wait for each other: a broadcast's root can leave before the others arrive.
ROOTED = ("broadcast", "reduce", "gather", "scatter")
# Steps are taken until they hold this many calls, which bounds the replay's memory.
_MAX_CALLS = 1_000_000
_MAX_STEPS = 256
_FEWEST_STEPS = 2


class Lane(NamedTuple):
    """One step of one rank."""

    rank: int
    key: StepKey
    step: RankStep
    series: list[Collectives]
    begin_ns: int  # on the window's own clock
    end_ns: int


class CallTable:
    """Lanes lie end to end on the axis, a step's ranks together. A series' calls are neighbouring rows."""

    def __init__(self, job: JobSummary) -> None:
        self.lanes = lanes = _chosen_lanes(job)
        self.keys = list(dict.fromkeys(lane.key for lane in lanes))
        numbers = {key: number for number, key in enumerate(self.keys)}
        self.lane_step = np.array([numbers[lane.key] for lane in lanes], np.int64)
        self.lane_rank = np.array([lane.rank for lane in lanes], np.int64)
        length = np.array([lane.end_ns - lane.begin_ns for lane in lanes], np.int64)
        self.lane_end = np.cumsum(length + 1) - 1
        self.lane_begin = self.lane_end - length
        # Adding it to a time on the axis gives the time on the window's own clock.
        self.lane_shift = np.array([lane.begin_ns for lane in lanes], np.int64) - self.lane_begin

        self.series = [calls for lane in lanes for calls in lane.series]
        self.series_lane = np.repeat(np.arange(len(lanes)), [len(lane.series) for lane in lanes])
        self.series_size = np.array([len(calls.start_ns) for calls in self.series], np.int64)
        self.series_first = np.cumsum(self.series_size) - self.series_size
        self.lane = np.repeat(self.series_lane, self.series_size)
        self.start = self.column("start_ns") - self.lane_shift[self.lane]
        self.duration = self.column("duration_ns")
        self.end = self.start + self.duration
        self.blocked = self.column("blocked_ns")

    def __len__(self) -> int:
        return len(self.start)

    def column(self, name: str) -> Column:
        values = (getattr(calls, name) or [0] * len(calls.start_ns) for calls in self.series)
        return np.fromiter(chain.from_iterable(values), np.int64, int(self.series_size.sum()))

    def of_operations(self, *operations: str) -> Column:
        return np.repeat(np.array([c.operation in operations for c in self.series], bool), self.series_size)

    def rows(self, series: int) -> Column:
        return np.arange(self.series_first[series], self.series_first[series] + self.series_size[series])

    def inside(self, times: Column, lanes: Column) -> Column:
        return times.clip(self.lane_begin[lanes], self.lane_end[lanes])

    def last_parts(self, lengths: Column, rows: Column | slice = slice(None)) -> Intervals:
        """The time that the last `lengths` of the calls cover."""
        end, lane = self.end[rows], self.lane[rows]
        return Intervals.covering(self.inside(end - lengths[rows], lane), self.inside(end, lane))

    def per_lane(self, spans: Intervals) -> Column:
        return spans.length_within(self.lane_begin, self.lane_end)

    @cached_property
    def waits(self) -> Intervals:
        return self.last_parts(self.blocked)

    def own_time(self, times: Column, lanes: Column) -> Column:
        """How long the lane's rank had worked in that step by each time."""
        begin = self.lane_begin[lanes]
        return times - begin - self.waits.length_within(begin, times)

    @cached_property
    def lane_own(self) -> Column:
        return self.lane_end - self.lane_begin - self.per_lane(self.waits)


def _chosen_lanes(job: JobSummary) -> list[Lane]:
    by_step: dict[StepKey, list[Lane]] = {}
    for lane in (lane for rank in job.steps for lane in _lanes_of(job, rank)):
        by_step.setdefault(lane.key, []).append(lane)
    # The steps that are left out of the figures still tell how the clocks differ.
    keys = sorted(by_step, key=lambda key: key not in job.ranks_of_step)
    calls = sum(len(c.start_ns) for lanes in by_step.values() for lane in lanes for c in lane.series)
    affordable = max(min(len(keys) * _MAX_CALLS // max(calls, 1), _MAX_STEPS), _FEWEST_STEPS)
    if len(steady := [key for key in keys if key in job.ranks_of_step]) >= affordable:
        keys = [steady[n * len(steady) // affordable] for n in range(affordable)]
    return [lane for key in keys[:affordable] for lane in by_step[key]]


def _lanes_of(job: JobSummary, rank: int) -> Iterator[Lane]:
    by_position: dict[int, list[Collectives]] = {}
    reached = 0
    for key, step in job.steps[rank].items():
        span = step.span
        if step.position == 0:
            by_position, reached = {}, span.begin_ns
            for calls in step.window.collectives:
                by_position.setdefault(calls.step_index, []).append(calls)
        if step.position >= max(step.window.call_steps, 1):
            continue
        series = by_position.get(step.position, [])
        # A wait belongs to the step that made the call, even where it outlasts that step's mark.
        waits_end = [c.start_ns[-1] + c.duration_ns[-1] for c in series if c.blocked_ns and c.blocked_ns[-1]]
        begin = max(span.begin_ns, reached)
        reached = max([begin + 1, span.begin_ns + span.length_ns, *waits_end])
        yield Lane(rank, key, step, series, begin, reached)
