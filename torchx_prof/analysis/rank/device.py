"""Where one GPU's time went: in all, and in each step, with the idle time split by cause."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from torchx_prof.analysis.intervals import Intervals, locate, sum_by
from torchx_prof.analysis.names import PAGEABLE_COPY, matching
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


@dataclass
class HostSide:
    """What the process did beside its GPU."""

    names: list[str]
    steps: Steps
    input: Intervals | None  # None if no range marks the loading of data
    blocking_calls: Events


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


def summarise_device(gpu: Launched, is_comm: Column, coverage: Coverage, host: HostSide) -> Device:
    steps, names = host.steps, host.names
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
    columns = {
        **coverage.split(steps.start, steps.end),
        **_idle_causes(gpu, coverage.busy, host),
        "kernel_count": sum_by(steps.holding(_step_time(kernels, steps)), 1, len(steps)),
        "sync_count": sum_by(steps.holding(host.blocking_calls.start), 1, len(steps)),
        "pageable_count": sum_by(steps.holding(pageable.start), 1, len(steps)),
        "pageable_ns": sum_by(steps.holding(pageable.start), pageable.duration, len(steps)),
    }
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    costs = [StepCost(**dict(zip(columns, row, strict=True))) for row in rows]
    tables = {
        "kernels": kernels,
        "copies": gpu.take(gpu.kind >= GpuKind.COPY),
        "graphs": gpu.take(gpu.kind == GpuKind.GRAPH),
    }
    found = {name: averages(table, names, steps, when=table.launch) for name, table in tables.items()}
    return Device(int(gpu.device[0]), totals, costs, found)


def without_device(host: HostSide) -> Device:
    steps = host.steps
    waits = host.input.length_within(steps.start, steps.end).tolist() if host.input else [0] * len(steps)
    return Device(None, Totals(), [StepCost(input_ns=wait) for wait in waits], {})


def _step_time(gpu: Launched, steps: Steps) -> Column:
    """Work belongs to the step that launched it. An unmarked trace's one step begins with the first work."""
    return gpu.launch if steps.marked else gpu.start


def _idle_causes(gpu: Launched, busy: Intervals, host: HostSide) -> dict[str, Column]:
    steps, calls = host.steps, host.blocking_calls
    explained = busy | (host.input or _before_first_kernel(gpu, steps))
    gaps = explained.gaps(int(steps.start[0]), int(steps.end[-1]))
    length = gaps.end - gaps.start
    # A blocking call explains a gap only up to the call's own length: the lead that the host lost.
    blocked = sum_by(locate(gaps.start, gaps.end, calls.end), calls.duration, len(length))
    after_sync = gaps.start + np.minimum(length, blocked)
    # Once the next work is launched, the rest of the gap is a queue on the GPU and not the host's doing.
    next_launch = np.append(gpu.issued, steps.end[-1])[np.searchsorted(gpu.start, gaps.end)]
    starved_until = np.minimum(gaps.end, next_launch + _LAUNCH_LATENCY_NS)
    short = starved_until - gaps.start < _LAUNCH_GAP_NS

    def per_step(start: Column, end: Column) -> Column:
        return Intervals.covering(start, end).length_within(steps.start, steps.end)

    return {
        "input_ns": per_step(explained.start, explained.end) - busy.length_within(steps.start, steps.end),
        "sync_gap_ns": per_step(gaps.start, after_sync),
        "launch_gap_ns": per_step(after_sync[short], starved_until[short]),
        "host_gap_ns": per_step(after_sync[~short], starved_until[~short]),
    }


def _before_first_kernel(gpu: Launched, steps: Steps) -> Intervals:
    """Where no range marks it, loading data is what a step does before it launches any code."""
    launches = np.sort(gpu.launch[gpu.kind <= GpuKind.GRAPH])
    first = np.append(launches, steps.end[-1])[np.searchsorted(launches, steps.start)]
    return Intervals.covering(steps.start, np.where((first < steps.end) & steps.marked, first, steps.start))
