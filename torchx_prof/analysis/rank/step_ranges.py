"""Makes step marks of the ranges that the user names, for programs that mark their steps in their own way."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace

import numpy as np

from torchx_prof.analysis.names import matching
from torchx_prof.analysis.steps import mark_names
from torchx_prof.notation import KINETO_STEP
from torchx_prof.traces.model import NONE, Events, Numbering, Trace

_STEP_NUMBER = re.compile(r"[0-9]{1,18}")


def with_step_ranges(trace: Trace, pattern: re.Pattern[str]) -> Trace:
    """The ranges and operators that match become the only step marks. Nested ones stay as they are."""
    matches, was_mark = matching(trace.names, pattern), mark_names(trace)
    both = Events.join([trace.ranges, trace.operators])
    rows = _outermost(both, np.flatnonzero(matches[both.name] & (both.end > both.start)).tolist())
    stays = ~was_mark[both.name]
    stays[rows] = False
    names = Numbering((name, number) for number, name in enumerate(trace.names))
    marks = both.take(np.array(rows, np.int64))
    numbers = _numbers([trace.names[name] for name in marks.name.tolist()], pattern)
    # A server may run its steps on several threads. Marks are followed on one.
    lanes = Counter(marks.lane.tolist())
    marks = replace(
        marks,
        name=np.array([names[f"{KINETO_STEP}{number}"] for number in numbers], np.int32),
        lane=np.full(len(marks), max(lanes, key=lanes.__getitem__, default=NONE), np.int32),
    )
    count = len(trace.ranges)
    return replace(
        trace,
        names=list(names),
        ranges=Events.join([trace.ranges.take(stays[:count]), marks]),
        operators=trace.operators.take(stays[count:]),
    )


def longest_ranges(traces: list[Trace], count: int) -> list[str]:
    """Names to choose from: those of ranges by their total time, or of operators where there is no range."""
    totals: Counter[str] = Counter()
    has_ranges = any(len(trace.ranges) for trace in traces)
    for trace in traces:
        table = trace.ranges if has_ranges else trace.operators
        sums = np.bincount(table.name, table.duration)
        totals.update({trace.names[name]: int(sums[name]) for name in np.unique(table.name).tolist()})
    # Numbered ranges are one choice.
    kinds: dict[str, str] = {}
    for name, _ in totals.most_common():
        kinds.setdefault(re.sub(r"\d+", "0", name), name)
    return list(kinds.values())[:count]


def _outermost(events: Events, rows: list[int]) -> list[int]:
    kept: list[int] = []
    spans = zip(events.start[rows].tolist(), (-events.end[rows]).tolist(), rows, strict=True)
    busy_until = None
    for start, negative_end, row in sorted(spans):
        # Times rounded to microseconds make neighbours overlap a little.
        if busy_until is None or (start - negative_end) // 2 >= busy_until:
            kept.append(row)
            busy_until = -negative_end
    return kept


def _numbers(names: list[str], pattern: re.Pattern[str]) -> list[int]:
    """A group that repeats holds something else, such as a batch's size, so the order counts then too."""
    groups = [found[1] or "" for found in map(pattern.search, names) if found and pattern.groups]
    numbers = [int(group) for group in groups if _STEP_NUMBER.fullmatch(group)]
    return numbers if len(set(numbers)) == len(names) else list(range(len(names)))
