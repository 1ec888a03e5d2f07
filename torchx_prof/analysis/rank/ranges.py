"""The time that each step spent in the program's ranges, and a coarse picture of one step."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from torchx_prof.analysis.intervals import Intervals, sum_by
from torchx_prof.summary.model import Sketch
from torchx_prof.traces.model import PROCESS_LANE

if TYPE_CHECKING:
    from torchx_prof.analysis.rank.device import Coverage
    from torchx_prof.analysis.steps import Steps
    from torchx_prof.traces.model import Column, Events

_MAX_RANGES = 48
_SLICES = 240
_MAX_SKETCHED_RANGES = 40


def on_main_thread(ranges: Events, steps: Steps) -> Events:
    """The main thread's ranges, without those that hold a whole step, such as an epoch."""
    following = np.searchsorted(steps.start, ranges.start).clip(max=len(steps) - 1)
    holds_step = (ranges.start <= steps.start[following]) & (ranges.end >= steps.end[following])
    return ranges.take(((ranges.lane == steps.main_thread) | (ranges.lane == PROCESS_LANE)) & ~holds_step)


def time_in_ranges(ranges: Events, names: list[str], steps: Steps) -> dict[str, list[int]]:
    return _longest_per_step(ranges.name, ranges.start, ranges.end, names, steps)


def time_before_ranges(ranges: Events, names: list[str], steps: Steps) -> dict[str, list[int]]:
    """The time outside every range, under the name of the range that ends it."""
    if not len(ranges):
        return {}
    ranges = ranges.take(np.lexsort((-ranges.end, ranges.start)))
    gaps = Intervals.covering(ranges.start, ranges.end).gaps(int(steps.start[0]), int(ranges.start[-1]))
    name = ranges.name[np.searchsorted(ranges.start, gaps.end)]
    # Only the part inside the step where a gap ends counts.
    step = steps.holding(gaps.end)
    start = np.where(step >= 0, np.maximum(gaps.start, steps.start[step]), gaps.end)
    return _longest_per_step(name, start, gaps.end, names, steps)


def _longest_per_step(
    name: Column, start: Column, end: Column, names: list[str], steps: Steps
) -> dict[str, list[int]]:
    totals = sum_by(name, end - start, len(names))
    per_step = {}
    for number in np.argsort(-totals, kind="stable")[:_MAX_RANGES].tolist():
        if totals[number]:
            covered = Intervals.covering(start[name == number], end[name == number])
            per_step[names[number]] = covered.length_within(steps.start, steps.end).tolist()
    return per_step


def sketch(ranges: Events, names: list[str], steps: Steps, coverage: Coverage | None) -> Sketch:
    """The middle step, so that all ranks pick the same one."""
    steady = steps.steady()
    index = len(steps) // 2 if len(steps) // 2 in steady else steady[0]
    start, end = int(steps.start[index]), int(steps.end[index])
    busy = {}
    if coverage:
        edges = start + np.linspace(0, end - start, _SLICES + 1).astype(np.int64)
        parts = coverage.split(edges[:-1], edges[1:])
        del parts["idle_ns"]
        # Rounding the stacked heights up keeps short work visible, and the stack within nine.
        heights = np.ceil(9 * np.cumsum(list(parts.values()), axis=0) / np.maximum(np.diff(edges), 1))
        for kind, ninths in zip(parts, np.diff(heights.astype(int), axis=0, prepend=0).tolist(), strict=True):
            busy[kind.removesuffix("_ns")] = "".join(map(str, ninths))
    opens, closes = ranges.start.clip(start, end), ranges.end.clip(start, end)
    longest = np.argsort(opens - closes, kind="stable")[:_MAX_SKETCHED_RANGES].tolist()
    drawn: list[tuple[str, int, int, int]] = []
    row_ends: list[int] = []
    for row in sorted(longest, key=lambda row: (opens[row], -closes[row])):
        if (closes[row] - opens[row]) * _SLICES >= end - start:
            depth = next((n for n, row_end in enumerate(row_ends) if row_end <= opens[row]), len(row_ends))
            row_ends[depth : depth + 1] = [closes[row]]
            drawn.append(
                (names[ranges.name[row]][:120], int(opens[row] - start), int(closes[row] - opens[row]), depth)
            )
    return Sketch(index, busy, drawn)
