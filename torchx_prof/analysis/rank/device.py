"""Where one GPU's time went: in all, and in each step, with the idle time split by cause."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from torchx_prof.analysis.intervals import Intervals, locate, sum_by
from torchx_prof.analysis.names import COMPUTE_KERNEL, PAGEABLE_COPY, matching
from torchx_prof.analysis.rank.averages import averages
from torchx_prof.summary.model import Device, StepCost, Totals
from torchx_prof.traces.model import Events, GpuKind

if TYPE_CHECKING:
    from torchx_prof.analysis.rank.launches import Launched
    from torchx_prof.analysis.steps import Steps
    from torchx_prof.traces.model import Column

# A longer gap is other work on the host, and not the cost of launching.
_LAUNCH_GAP_NS = 2_000_000
# From a launch until an idle GPU runs the work.
_LAUNCH_LATENCY_NS = 20_000
_MAX_OFFSETS = 32


@dataclass
class HostSide:
    """What the process did beside its GPU."""

    names: list[str]
    marks: Steps
    steps: Steps  # the GPU's, where the host runs ahead
    input: Intervals | None  # None if nothing marks the loading of data
    other_work: Intervals  # what is known to be something else
    blocking_calls: Events
    blocked: Intervals  # by communication


@dataclass
class Coverage:
    """When the GPU ran compute kernels, any kernel (communication too), and any work (copies too)."""

    compute: Intervals
    kernels: Intervals
    busy: Intervals

    @classmethod
    def of(cls, gpu: Launched, is_comm: Column) -> Coverage:
        runs_code = gpu.kind <= GpuKind.GRAPH
        computes = runs_code & ~is_comm
        compute = Intervals.covering(gpu.start[computes], gpu.end[computes])
        kernels = Intervals.covering(gpu.start[runs_code], gpu.end[runs_code])
        return cls(compute, kernels, Intervals.covering(gpu.start, gpu.end))

    def split(self, start: Column, end: Column) -> dict[str, Column]:
        compute, kernels, busy = (
            s.length_within(start, end) for s in (self.compute, self.kernels, self.busy)
        )
        return {
            "compute_ns": compute,
            "exposed_comm_ns": kernels - compute,
            "exposed_memory_ns": busy - kernels,
            "idle_ns": end - start - busy,
        }


def summarise_device(
    gpu: Launched, is_comm: Column, coverage: Coverage, idle: dict[str, Intervals], host: HostSide
) -> Device:
    marks, steps, names = host.marks, host.steps, host.names
    kernels = gpu.take(gpu.kind == GpuKind.KERNEL)
    first, last = gpu.start.min(keepdims=True), gpu.end.max(keepdims=True)
    totals = Totals(
        kernel_count=len(kernels),
        kernel_sum_ns=int(kernels.duration.sum()),
        span_ns=int(last[0] - first[0]),
        comm_ns=Intervals.covering(gpu.start[is_comm], gpu.end[is_comm]).length,
        **{name: int(value[0]) for name, value in coverage.split(first, last).items()},
    )
    pageable = gpu.take(matching(names, PAGEABLE_COPY)[gpu.name])
    # Work belongs to the step that launched it. An unmarked trace's one step begins with the first work.
    kernel_step = marks.holding(kernels.launch if marks.marked else kernels.start)
    columns = {
        **coverage.split(steps.start, steps.end),
        **_per_step({**idle, "blocked": host.blocked}, steps),
        "kernel_count": sum_by(kernel_step, 1, len(steps)),
        "sync_count": sum_by(marks.holding(host.blocking_calls.start), 1, len(steps)),
        "pageable_count": sum_by(steps.holding(pageable.start), 1, len(steps)),
        "pageable_ns": sum_by(steps.holding(pageable.start), pageable.duration, len(steps)),
    }
    tables = {
        "kernels": kernels,
        "copies": gpu.take(gpu.kind >= GpuKind.COPY),
        "graphs": gpu.take(gpu.kind == GpuKind.GRAPH),
    }
    found = {name: averages(table, names, marks, when=table.launch) for name, table in tables.items()}
    offsets = _kernel_offsets(kernels, np.where(is_comm[gpu.kind == GpuKind.KERNEL], -1, kernel_step), host)
    return Device(int(gpu.device[0]), totals, _costs(columns), found, kernel_offsets=offsets)


def without_device(lost: dict[str, Intervals], host: HostSide) -> Device:
    return Device(None, Totals(), _costs(_per_step({**lost, "blocked": host.blocked}, host.steps)), {})


def _per_step(spans: dict[str, Intervals], steps: Steps) -> dict[str, Column]:
    return {f"{cause}_ns": part.length_within(steps.start, steps.end) for cause, part in spans.items()}


def _costs(columns: dict[str, Column]) -> list[StepCost]:
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [StepCost(**dict(zip(columns, row, strict=True))) for row in rows]


def _kernel_offsets(kernels: Launched, step: Column, host: HostSide) -> dict[str, tuple[int, int]]:
    name, size = np.where(step >= 0, kernels.name, -1), len(host.names)
    count, total = sum_by(name, 1, size), sum_by(name, kernels.duration, size)
    offset = sum_by(name, kernels.start - host.steps.start[step], size)
    return {
        host.names[n]: (int(offset[n] // count[n]), int((offset[n] + total[n]) // count[n]))
        for n in np.argsort(-total, kind="stable")[:_MAX_OFFSETS].tolist()
        if count[n] and not COMPUTE_KERNEL.search(host.names[n])
    }


def idle_causes(gpu: Launched, busy: Intervals, host: HostSide) -> dict[str, Intervals]:
    """The GPU's idle time, by cause. Short gaps between work that was already launched have none."""
    steps, calls, busy = host.steps, host.blocking_calls, busy | host.blocked
    loading = host.input or _before_first_kernel(gpu, host.marks) - host.other_work
    gaps = (busy | loading).gaps(int(steps.start[0]), int(steps.end[-1]))
    length = gaps.end - gaps.start
    # A blocking call explains a gap only up to the call's own length: the lead that the host lost.
    blocked = sum_by(locate(gaps.start, gaps.end, calls.end), calls.duration, len(length))
    after_sync = gaps.start + np.minimum(length, blocked)
    # Once the next work is launched, the rest of the gap is a queue on the GPU and not the host's doing.
    next_launch = np.append(gpu.issued, steps.end[-1])[np.searchsorted(gpu.start, gaps.end)]
    starved_until = np.minimum(gaps.end, next_launch + _LAUNCH_LATENCY_NS)
    short = starved_until - gaps.start < _LAUNCH_GAP_NS
    queued_from = np.maximum(after_sync, starved_until)
    long_queue = gaps.end - queued_from >= _LAUNCH_GAP_NS
    # A long gap in a named part of the program is that part's, whatever came before it.
    stalled = Intervals.covering(gaps.start[~short], starved_until[~short])
    sync_gaps = Intervals.covering(gaps.start, after_sync) - (stalled & host.other_work)
    return {
        "input": loading - busy,
        "sync_gap": sync_gaps,
        "launch_gap": Intervals.covering(after_sync[short], starved_until[short]),
        "host_gap": stalled - sync_gaps,
        "queued_gap": Intervals.covering(queued_from[long_queue], gaps.end[long_queue]),
    }


def _before_first_kernel(gpu: Launched, steps: Steps) -> Intervals:
    """Where no range marks it, loading data is what a step does before it launches any code."""
    launches = np.sort(gpu.launch[gpu.kind <= GpuKind.GRAPH])
    first = np.append(launches, steps.end[-1])[np.searchsorted(launches, steps.start)]
    return Intervals.covering(steps.start, np.where((first < steps.end) & steps.marked, first, steps.start))
