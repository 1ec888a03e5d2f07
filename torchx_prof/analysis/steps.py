"""Step marks, and which steps the profiler itself distorted."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from torchx_prof.analysis.intervals import locate
from torchx_prof.notation import KINETO_STEP, STEP_MARK
from torchx_prof.traces.model import PROCESS_LANE, Events, Trace

if TYPE_CHECKING:
    from torchx_prof.traces.model import Column

_EDGE_TOLERANCE = 0.2
_STUB_SHARE = 0.05


@dataclass
class Steps:
    """Sorted and disjoint. Without marks, one step numbered None covers the trace."""

    numbers: list[int | None]
    start: Column
    end: Column
    main_thread: int

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def marked(self) -> bool:
        return self.numbers != [None]

    def holding(self, times: Column) -> Column:
        return locate(self.start, self.end, times)

    def steady(self) -> list[int]:
        distorted = distorted_edges((self.end - self.start).tolist())
        return [index for index in range(len(self)) if index not in distorted]


def mark_names(trace: Trace) -> Column:
    """For each name of the trace, whether it marks a step."""
    return np.array([STEP_MARK.fullmatch(name) is not None for name in trace.names], bool)


def find_steps(trace: Trace, finished: Collection[int] | None = None) -> Steps:
    is_mark = mark_names(trace)
    # PyTorch 1.x wrote its marks as operators.
    marks = Events.join([table.take(is_mark[table.name]) for table in (trace.ranges, trace.operators)])
    found = []
    for start, end, name, lane in zip(
        *(c.tolist() for c in (marks.start, marks.end, marks.name, marks.lane)), strict=True
    ):
        mark = STEP_MARK.fullmatch(trace.names[name])
        if mark and end > start:
            found.append((start, end, int(mark[2]), (mark[1] == KINETO_STEP, lane == PROCESS_LANE, lane)))
    # A program may mark steps too. Follow one series of marks: the profiler's, if it is there.
    sizes = Counter(series for *_, series in found)
    chosen = max(sizes, key=lambda series: (series[:2], sizes[series]), default=None)
    allowed = None if finished is None else set(finished)
    kept: list[tuple[int, int, int]] = []
    for start, end, number, series in sorted(found):
        if series != chosen or (allowed is not None and number not in allowed):
            continue
        if kept and start < kept[-1][1]:
            if end <= kept[-1][1] or start == kept[-1][0]:
                continue
            # Times rounded to microseconds make neighbours overlap.
            kept[-1] = (kept[-1][0], start, kept[-1][2])
        kept.append((start, end, number))
    main_thread = trace.pid if chosen is None or chosen[1] else chosen[2]
    if kept:
        starts, ends, numbers = np.array(kept, np.int64).T
        return Steps(numbers.tolist(), starts, ends, main_thread)
    tables = [trace.gpu] if len(trace.gpu) else [table for table in trace.tables if len(table)]
    first, last = min(table.start.min() for table in tables), max(table.end.max() for table in tables)
    return Steps([None], np.array([first]), np.array([max(last, first + 1)]), main_thread)


def distorted_edges(durations: Sequence[int]) -> set[int]:
    """The indices of a window's first and last step, where they are unlike its usual step."""
    distorted = set()
    if ends_in_stub(durations):
        distorted.add(len(durations) - 1)
        durations = durations[:-1]
    if len(durations) > 1:
        # Where every other step pauses, both lengths are usual.
        ordered = sorted(durations[1:-1])
        usual = [usual_length(durations), *ordered[len(ordered) // 4 :][: len(ordered) > 2]]
        for edge in (0, len(durations) - 1):
            if all(abs(durations[edge] - length) > _EDGE_TOLERANCE * length for length in usual):
                distorted.add(edge)
    return distorted


def ends_in_stub(durations: Sequence[int]) -> bool:
    """torch.profiler begins a step that its stop then ends at once."""
    return len(durations) > 1 and durations[-1] < _STUB_SHARE * min(durations[:-1])


def usual_length(durations: Sequence[int]) -> int:
    """Of a window's steps. The first is the likeliest to be distorted, and a pause only ever adds time."""
    return low_median(durations[1:] or durations)


def low_median(values: Iterable[int]) -> int:
    """Unlike the median, it is still a usual value when half of them are not. 0 for no values."""
    ordered = sorted(values)
    return ordered[(len(ordered) - 1) // 2] if ordered else 0


def mean(values: Iterable[int]) -> int:
    """Rounded down, and 0 for no values."""
    listed = list(values)
    return sum(listed) // max(len(listed), 1)


def median(values: Iterable[float]) -> int:
    """Rounded to a whole number, and 0 for no values."""
    ordered = sorted(values)
    middle = len(ordered) // 2
    return int((ordered[middle] + ordered[~middle]) // 2) if ordered else 0
