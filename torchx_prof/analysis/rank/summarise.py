"""From the traces of one file to their summaries."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np

from torchx_prof.analysis import names as known
from torchx_prof.analysis.intervals import Intervals
from torchx_prof.analysis.rank import nesting
from torchx_prof.analysis.rank.averages import averages
from torchx_prof.analysis.rank.device import Coverage, HostSide, summarise_device, without_device
from torchx_prof.analysis.rank.launches import Launched, gpu_time_inside, tie_to_calls
from torchx_prof.analysis.rank.margins import without_margins
from torchx_prof.analysis.rank.metrics import summarise_samples
from torchx_prof.analysis.rank.ranges import on_main_thread, sketch, time_before_ranges, time_in_ranges
from torchx_prof.analysis.steps import Steps, find_steps, mark_names
from torchx_prof.summary.model import Average, Collectives, StepSpan, WindowSummary
from torchx_prof.traces.model import NONE, Events, GpuKind, Trace

if TYPE_CHECKING:
    from torchx_prof.traces.model import Column

# Enough to find a straggler, and few enough to keep a summary small.
_MAX_COLLECTIVES = 10_000
_MAX_COLLECTIVE_STEPS = 64


def training_processes(traces: list[Trace]) -> list[Trace]:
    """Without launchers and data workers, in the order of their local ranks."""
    if len(traces) == 1:
        return traces
    training = [trace for trace in traces if len(trace.gpu) or mark_names(trace)[trace.ranges.name].any()]
    return sorted(training or traces, key=lambda trace: (trace.gpu.device[:1].tolist(), trace.pid))


def summarise(
    traces: list[Trace], finished: Collection[int] | None = None, comm_kernels: re.Pattern[str] | None = None
) -> list[WindowSummary]:
    traces = without_margins(traces, finished)
    windows = [_summarise(trace, finished, comm_kernels) for trace in training_processes(traces)]
    windows[0].metrics = summarise_samples([samples for trace in traces for samples in trace.samples])
    return windows


def _summarise(
    trace: Trace, finished: Collection[int] | None, comm_kernels: re.Pattern[str] | None
) -> WindowSummary:
    window = WindowSummary(
        source=trace.source,
        pid=trace.pid,
        rank=trace.rank,
        world_size=trace.world_size,
        host=trace.host,
        origin_ns=trace.origin_ns,
        event_count=len(trace),
        dropped_events=trace.dropped_events,
        repaired_events=trace.repaired_events,
        unclosed_ranges=trace.unclosed_ranges,
        cut_short=trace.cut_short,
    )
    if not len(trace):
        return window
    window.first_ns = min(int(table.start.min()) for table in trace.tables if len(table))
    names, steps, is_mark = trace.names, find_steps(trace, finished), mark_names(trace)
    times = zip(steps.numbers, steps.start.tolist(), steps.end.tolist(), strict=True)
    window.steps = [StepSpan(number, start, end - start) for number, start, end in times]
    gpu = tie_to_calls(trace.gpu, trace.calls)
    window.averages = _host_averages(trace, gpu, steps, is_mark)

    ranges = on_main_thread(trace.ranges.take(~is_mark[trace.ranges.name]), steps)
    window.range_ns = time_in_ranges(ranges, names, steps)
    window.before_range_ns = time_before_ranges(ranges, names, steps)
    loading = ranges.take(known.matching(names, known.INPUT_RANGE)[ranges.name])
    if len(loading):
        window.input_range = names[loading.name[loading.duration.argmax()]]
    blocking = trace.calls.take(known.matching(names, known.BLOCKING_CALL)[trace.calls.name])
    host = HostSide(
        names, steps, Intervals.covering(loading.start, loading.end) if len(loading) else None, blocking
    )

    comm_names = known.matching(names, known.COMM_KERNEL, comm_kernels)
    coverage = None
    for number in sorted(set(gpu.device.tolist())):
        work = gpu.take(gpu.device == number)
        is_comm = comm_names[work.name] & (work.kind == GpuKind.KERNEL)
        covered = Coverage.of(work, is_comm)
        window.devices.append(summarise_device(work, is_comm, covered, host))
        window.devices[-1].pci = trace.gpu_addresses.get(number)
        if window.main_device is window.devices[-1]:
            coverage, comm = covered, work.take(is_comm)
            window.collectives = _collectives(trace, steps, comm, comm.launch, comm.collective)
    window.devices = window.devices or [without_device(host)]
    if not window.collectives:
        calls = trace.ranges.take(known.matching(names, known.HOST_COLLECTIVE)[trace.ranges.name])
        window.collectives = _collectives(trace, steps, calls, calls.start, np.full(len(calls), NONE))
    window.sketch = sketch(ranges, names, steps, coverage)
    return window


def _host_averages(trace: Trace, gpu: Launched, steps: Steps, is_mark: Column) -> dict[str, list[Average]]:
    found = {"cuda_calls": averages(trace.calls, trace.names, steps)}
    # As in PyTorch, an operator's self time leaves out its CUDA calls. An NVTX range's keeps them.
    tables = [trace.ranges, trace.operators, *([trace.calls] if len(trace.operators) else [])]

    self_ns, counts = nesting.self_times(tables, merge_repeats=trace.source == "kineto")
    first = 0
    for name, table in (("ranges", trace.ranges), ("operators", trace.operators)):
        rows = slice(first, first + len(table))
        first += len(table)
        main_thread = steps.main_thread if name == "ranges" else None
        gpu_ns = gpu_time_inside(table, gpu, main_thread) if len(gpu) else None
        counted = counts[rows] & ~is_mark[table.name]
        found[name] = averages(
            table, trace.names, steps, counted=counted, self_ns=self_ns[rows], gpu_ns=gpu_ns
        )
    return found


def _collectives(
    trace: Trace, steps: Steps, calls: Events, launch: Column, stated: Column
) -> list[Collectives]:
    step = steps.holding(launch if steps.marked else calls.start)
    rows = np.lexsort((calls.start, launch))
    rows = rows[(step[rows] >= 0) & (step[rows] < _MAX_COLLECTIVE_STEPS)]
    if len(rows) > _MAX_COLLECTIVES:
        # Whole steps, and at least the few that a verdict needs.
        last_step = max(step[rows[_MAX_COLLECTIVES]], 3)
        rows = rows[step[rows] <= last_step] if steps.marked else rows[:_MAX_COLLECTIVES]
    operations = {name: known.operation_of(trace.names[name]) for name in set(calls.name[rows].tolist())}
    series: dict[tuple[int, str, str], list[int]] = defaultdict(list)
    for row, index, name, given in zip(
        *(c.tolist() for c in (rows, step[rows], calls.name[rows], stated[rows])), strict=True
    ):
        operation, group = (operations[name], "") if given == NONE else trace.collectives[given][0][:2]
        series[index, group, operation].append(row)
    duration = calls.duration
    return [
        Collectives(index, group, operation, calls.start[members].tolist(), duration[members].tolist())
        for (index, group, operation), members in series.items()
        if not known.POINT_TO_POINT.search(operation)
    ]
