"""One step of one rank as lanes of events: from its trace, or failing that from its summary."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from torchx_prof.analysis import names as known
from torchx_prof.analysis.rank.phases import phase_spans
from torchx_prof.analysis.rank.ranges import on_main_thread
from torchx_prof.analysis.steps import find_steps, mark_names
from torchx_prof.notation import PHASES
from torchx_prof.report.render.timeline import call_label
from torchx_prof.summary.lean import sketched_step
from torchx_prof.traces.model import PROCESS_LANE, Events, GpuKind, Trace, distinct

if TYPE_CHECKING:
    from torchx_prof.analysis.job.rank_step import RankStep
    from torchx_prof.traces.model import Column

# What an event is. The page's script colours it by that.
KINDS = ("compute", "communication", "copy", "phase", "range", "source", "operator", "call", "wait")
_COMPUTE, _COMMUNICATION, _COPY, _PHASE, _RANGE, _SOURCE, _OPERATOR, _CALL, _WAIT = range(len(KINDS))
_MAX_THREADS = 4


@dataclass
class Lane:
    label: str
    start: Column  # from the step's start, in order
    end: Column
    name: Column  # index into `names`
    kind: Column
    names: list[str]
    stream: Column  # or thread
    on_gpu: bool = False
    gap: str | None = None  # what the time between its events is
    fine: bool = False  # shown only on request


@dataclass
class Scene:
    length_ns: int
    lanes: list[Lane] = field(default_factory=list)
    busy: dict[str, str] | None = None  # a summary's sketch of the GPU
    coarse_because: str | None = None


def _bounds(step: RankStep) -> tuple[int, int]:
    """From the host's mark until the GPU has done the step's work."""
    span = step.span
    return span.start_ns, span.start_ns + max(span.duration_ns + max(span.end_lag_ns, 0), 1)


class TraceLanes:
    def __init__(self, trace: Trace, comm_kernels: re.Pattern[str] | None) -> None:
        self._trace, marks = trace, find_steps(trace, None)
        self._main = marks.main_thread
        labels = [" + ".join(map(call_label, served)) for served in trace.collectives]
        self._names, self._first_label = [*trace.names, *PHASES, *labels], len(trace.names) + len(PHASES)
        self._ranges = trace.ranges.take(~mark_names(trace)[trace.ranges.name])
        self._phases = phase_spans(trace, on_main_thread(self._ranges, marks), marks, len(trace.names))
        self._communicates = known.matching(trace.names, known.COMM_KERNEL, comm_kernels)

    def scene(self, step: RankStep) -> Scene:
        first, last = _bounds(step)
        return Scene(last - first, [lane for lane in self._lanes(first, last) if len(lane.start)])

    def _lanes(self, first: int, last: int) -> Iterator[Lane]:
        trace = self._trace

        def inside(events: Events) -> Column:
            return (events.start < last) & (np.maximum(events.end, events.start + 1) > first)

        def lane(label: str, events: Events, kind: int | Column, name: Column | None = None) -> Lane:
            rows = np.flatnonzero(inside(events))
            rows = rows[np.lexsort((-events.end[rows], events.start[rows]))]
            start, end = (times[rows].clip(first, last) - first for times in (events.start, events.end))
            kinds = np.broadcast_to(kind, len(events))[rows]
            numbers = (events.name if name is None else name)[rows]
            return Lane(label, start, end, numbers, kinds, self._names, events.lane[rows])

        def by_thread(label: str, events: Events, kind: int, fine: bool = False) -> Iterator[Lane]:
            events = events.take(inside(events))
            main = np.isin(events.lane, (self._main, PROCESS_LANE))
            gap = "outside any range" if kind == _RANGE else None
            yield replace(lane(label, events.take(main), kind), gap=gap, fine=fine)
            others = events.take(~main)
            for thread, own in _threads(others.lane):
                yield replace(lane(f"{label}, {thread}", others.take(own), kind), fine=True)

        yield replace(lane("phase", self._phases, _PHASE), gap="no phase")
        yield from by_thread("source line", trace.sources, _SOURCE)
        yield from by_thread("ranges", self._ranges, _RANGE)
        yield from by_thread("operators", trace.operators, _OPERATOR, fine=True)
        yield from by_thread("CUDA calls", trace.calls, _CALL, fine=True)
        calls = trace.host_collectives
        yield lane("communication", calls, _COMMUNICATION, calls.collective + self._first_label)
        yield lane("waiting", trace.waits, _WAIT)
        gpu = trace.gpu.take(inside(trace.gpu))
        communicates = self._communicates[gpu.name] & (gpu.kind == GpuKind.KERNEL)
        kind = np.where(gpu.kind >= GpuKind.COPY, _COPY, np.where(communicates, _COMMUNICATION, _COMPUTE))
        for device in distinct(gpu.device).tolist():
            # Not by stream: NCCL takes one for each group, and most of those are nearly empty.
            for label, own, gap in (
                ("compute", ~communicates, "no compute"),
                ("communication", communicates, None),
            ):
                own = own & (gpu.device == device)
                yield replace(lane(f"GPU {device} {label}", gpu.take(own), kind[own]), on_gpu=True, gap=gap)


def _threads(lanes: Column) -> Iterator[tuple[str, Column]]:
    """The busiest, and then all others together."""
    numbers, counts = np.unique(lanes, return_counts=True)
    busiest = numbers[np.argsort(-counts, kind="stable")][: _MAX_THREADS - (len(numbers) > _MAX_THREADS)]
    yield from ((f"thread {number}", lanes == number) for number in busiest.tolist())
    if len(busiest) < len(numbers):
        yield "other threads", ~np.isin(lanes, busiest)


def summary_scene(step: RankStep, because: str) -> Scene:
    """A summary has every step's communication, and the ranges and the GPU's load of one step."""
    (first, last), window = _bounds(step), step.window
    scene = Scene(last - first, coarse_because=because)

    def add(label: str, kind: int, rows: list[tuple[int, int, str]], gap: str | None = None) -> None:
        if rows := sorted(rows, key=lambda row: (row[0], -row[1])):
            start, end = (np.array([row[n] for row in rows]).clip(0, last - first) for n in (0, 1))
            names, numbers = [row[2] for row in rows], np.arange(len(rows))
            scene.lanes.append(
                Lane(label, start, end, numbers, np.full(len(rows), kind), names, numbers, gap=gap)
            )

    if sketched_step(window) == step.position and (sketch := window.sketch):
        add("ranges", _RANGE, [(at, at + ns, name) for name, at, ns, _ in sketch.ranges], "outside any range")
        scene.busy = sketch.busy or None
    calls = [
        (start - first, start - first + ns, series.operation)
        for series in window.collectives
        if series.step_index == step.position
        for start, ns in zip(series.start_ns, series.duration_ns, strict=True)
    ]
    add("communication", _COMMUNICATION, calls)
    return scene
