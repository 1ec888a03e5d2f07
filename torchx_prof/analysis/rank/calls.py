"""A rank's communication calls, and when it had nothing to do but wait for them."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from torchx_prof.analysis.intervals import Intervals, last_before, locate
from torchx_prof.analysis.names import operation_of
from torchx_prof.notation import spell_numbers
from torchx_prof.summary.model import Collectives, Group, WindowSummary
from torchx_prof.traces.model import NONE, Communication, Events, Trace

if TYPE_CHECKING:
    from torchx_prof.analysis.rank.gpu_clock import GpuClock
    from torchx_prof.analysis.rank.launches import Launched
    from torchx_prof.analysis.steps import Steps
    from torchx_prof.traces.model import Column

# Enough to replay a job, and few enough to keep a summary small.
_MAX_CALLS = 10_000
_MAX_STEPS = 64
_FEWEST_STEPS = 4
_MAX_SPELLED_RANKS = 200
# A kernel that starts this soon after another's end was waiting for it.
_HANDOVER_NS = 50_000
# The next kernel can seem to start this long, and half a percent of the call, before the call has ended.
_OVERLAP_NS = 5_000
# A thread that waits for a call wakes this soon after its end, even on a busy host.
_WAKE_NS = 5_000_000


@dataclass
class Calls:
    start: Column
    end: Column
    launch: Column
    blocked: Column
    queued: Column
    statement: Column  # index into `statements`
    statements: list[tuple[Communication, ...]]
    known_waits: Intervals | None = None

    @cached_property
    def waits(self) -> Intervals:
        """All the time in which the rank was blocked."""
        return self.known_waits or Intervals.covering(self.end - self.blocked, self.end)


def kernel_calls(trace: Trace, comm: Launched, compute: Intervals, clock: GpuClock) -> Calls:
    """The GPU is blocked from its last compute until the kernel ends. Earlier gaps are the host's doing."""
    near_end = comm.end - np.minimum(_OVERLAP_NS + comm.duration // 200, comm.duration // 2) - 1
    computing = locate(compute.start, compute.end, near_end) >= 0
    idle_from = np.maximum(comm.start, last_before(compute.end, near_end, comm.start))
    follows = comm.start - last_before(np.sort(comm.end), comm.start, comm.start - 2**40) <= _HANDOVER_NS
    ready = np.minimum(clock.has_computed(comm.launch), comm.start)
    unstated = sorted(set(comm.name[comm.collective == NONE].tolist()))
    statements = [*trace.collectives, *((Communication(operation_of(trace.names[n])),) for n in unstated)]
    by_name = len(trace.collectives) + np.searchsorted(unstated, comm.name)
    return Calls(
        comm.start,
        comm.end,
        comm.launch,
        np.where(computing, 0, comm.end - idle_from),
        np.where(follows, comm.start - ready, 0),
        np.where(comm.collective == NONE, by_name, comm.collective),
        statements,
    )


def host_calls(trace: Trace, ranges: Events, main_thread: int) -> Calls:
    calls, waits = trace.host_collectives, None
    start, end = calls.start, calls.end
    if len(trace.waits):
        waits = Intervals.covering(trace.waits.start, trace.waits.end)
        wait = (np.searchsorted(waits.start, end) - 1).clip(min=0)
        ends_in_wait = (waits.start[wait] < end) & (end <= waits.end[wait] + _WAKE_NS)
        idle_from = np.where(ends_in_wait, waits.start[wait], end)
    else:
        idle_from = _last_activity(trace, ranges, main_thread, end)
    blocked = end - np.maximum(start, idle_from)
    return Calls(start, end, start, blocked, np.zeros_like(start), calls.collective, trace.collectives, waits)


def _last_activity(trace: Trace, ranges: Events, main_thread: int, moments: Column) -> Column:
    """Without marks of its waits, a thread counts as waiting since it last began or ended anything."""
    if not len(moments):
        return moments
    operators = trace.operators.take(trace.operators.lane == main_thread)
    computes = operators.take(np.array([name.startswith("aten::") for name in trace.names])[operators.name])
    busy = Intervals.covering(computes.start, computes.end)
    times = np.sort(np.concatenate([operators.start, operators.end, ranges.start, ranges.end]))
    since = last_before(times, moments - 1, np.zeros_like(moments))
    return np.where(locate(busy.start, busy.end, moments - 1) >= 0, moments, since)


def keep_calls(window: WindowSummary, calls: Calls, marks: Steps, steps: Steps, work: Intervals) -> None:
    """`marks` are the host's steps, `steps` the GPU's, and `work` the time that counts as computing."""
    step = marks.holding(calls.launch if marks.marked else calls.start)
    rows = np.lexsort((calls.start, calls.launch))
    rows = rows[step[rows] >= 0]
    window.call_steps = min(len(marks), _MAX_STEPS)
    if len(rows) > _MAX_CALLS and marks.marked:
        window.call_steps = min(window.call_steps, max(int(step[rows[_MAX_CALLS]]) + 1, _FEWEST_STEPS))
    rows = rows[step[rows] < window.call_steps]
    if len(rows) > _MAX_CALLS and not marks.marked:
        rows, window.call_steps = rows[:_MAX_CALLS], 0
    stated = {n: _as_issued(calls.statements[n]) for n in set(calls.statement[rows].tolist())}
    series: dict[tuple[int, str, str, int | None, int | None, bool], list[tuple[int, int]]] = defaultdict(
        list
    )
    for row, index, number in zip(
        *(c.tolist() for c in (rows, step[rows], calls.statement[rows])), strict=True
    ):
        for call in stated[number]:
            key = (
                index,
                call.group,
                call.operation,
                call.peer,
                call.peer_in_group,
                bool(call.bytes_per_member),
            )
            series[key].append((row, call.bytes_per_member or call.bytes or 0))
    computed = work.length_before(calls.start) - work.length_before(steps.start)[step]
    columns = (calls.start, calls.end - calls.start, calls.blocked, calls.queued, computed.clip(min=0))
    for (index, group, operation, peer, peer_in_group, per_member), found in series.items():
        members, sizes = (list(column) for column in zip(*found, strict=True))
        start, duration, *others = (column[members].tolist() for column in columns)
        blocked, queued, before, sizes = (column if any(column) else [] for column in (*others, sizes))
        window.collectives.append(
            Collectives(
                index, group, operation, start, duration, blocked, queued, before, sizes,
                per_member, peer, peer_in_group,
            )
        )  # fmt: skip
    for call in (call for issued in stated.values() for call in issued):
        if call.group and call.group not in window.groups:
            spelled = spell_numbers(sorted(set(call.ranks)))
            members_known = 0 < len(spelled) <= _MAX_SPELLED_RANKS
            window.groups[call.group] = Group(
                call.size or len(call.ranks) or None, spelled if members_known else None
            )


def _as_issued(calls: tuple[Communication, ...]) -> tuple[Communication, ...]:
    """NCCL has no all-to-all of its own: that is a send to each member and a receive from each."""
    sends, receives = (
        {call.peer_in_group for call in calls if call.operation == operation}
        for operation in ("send", "recv")
    )
    if len(sends) > 1 and sends == receives == set(range(len(sends))):
        sent = sum(call.bytes or call.bytes_per_member or 0 for call in calls if call.operation == "send")
        return (Communication("alltoall", calls[0].group, calls[0].ranks, len(sends), sent or None),)
    return calls
