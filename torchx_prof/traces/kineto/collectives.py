"""Gives NCCL's kernels what only the host's events say about them, as in older traces and in batches."""

from __future__ import annotations

import bisect
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from torchx_prof.traces.communication import known_operation, nccl_launches
from torchx_prof.traces.kineto.statements import HOST_RANGES, NCCL_RANGE
from torchx_prof.traces.model import NONE, Communication, Numbering, Trace

_BATCH = "coalesced"
_POINT_TO_POINT = ("send", "recv")
_LAUNCH_NOTHING = ("wait", "init")


@dataclass
class _Call:
    start: int
    end: int
    stated: Communication


class _Thread:
    """One thread's calls, which its launches use up in order of time."""

    def __init__(self) -> None:
        self.operators: list[_Call] = []
        self.ranges: list[_Call] = []
        self._last_launch = -1

    def calls_of(self, launch: int, on_kernel: Communication | None) -> tuple[Communication, ...]:
        operator, named = _around(self.operators, launch), _around(self.ranges, launch)
        told = [call for call in (on_kernel, operator, named) if call]
        since, self._last_launch = self._last_launch, launch
        # In a batch the sends and receives return at once, and one kernel then serves them all.
        if not told or told[0].operation == _BATCH:
            batch = _between(self.operators, since, launch) or _between(self.ranges, since, launch)
            return batch or tuple(told[:1])
        call = told[0]
        for other in told[1:]:
            if other.operation == call.operation:
                call = _merged(call, other)
        return (call,)


def describe_kernels(trace: Trace) -> Trace:
    """`trace.host_collectives` holds the calls of every backend, and keeps only those that the host runs."""
    calls = trace.host_collectives.take(np.argsort(trace.host_collectives.start, kind="stable"))
    on_host = np.array([trace.names[name].startswith(HOST_RANGES) for name in calls.name.tolist()], bool)
    trace = replace(trace, host_collectives=calls.take(on_host))
    if not len(trace.gpu) or not trace.collectives:
        return trace
    threads: dict[int, _Thread] = defaultdict(_Thread)
    calls = calls.take(~on_host)
    for start, end, name, lane, index in zip(
        *(c.tolist() for c in (calls.start, calls.end, calls.name, calls.lane, calls.collective)), strict=True
    ):
        (stated,) = trace.collectives[index]
        if stated.operation not in _LAUNCH_NOTHING:
            own = (
                threads[lane].ranges if trace.names[name].startswith(NCCL_RANGE) else threads[lane].operators
            )
            own.append(_Call(start, end, stated))
    collectives = Numbering((each, number) for number, each in enumerate(trace.collectives))
    column = trace.gpu.collective.copy()
    for row, launch, lane in zip(*(c.tolist() for c in nccl_launches(trace)), strict=True):
        on_kernel = None if column[row] == NONE else trace.collectives[column[row]][0]
        if served := threads[lane].calls_of(launch, on_kernel):
            column[row] = collectives[served]
    batches = [number for (first, *_), number in collectives.items() if first.operation == _BATCH]
    entries = list(collectives)
    for row in np.flatnonzero(np.isin(column, batches)).tolist():
        operation = known_operation(trace.names[trace.gpu.name[row]]) or "sendrecv"
        column[row] = collectives[(entries[column[row]][0]._replace(operation=operation, bytes=None),)]
    return replace(trace, gpu=replace(trace.gpu, collective=column), collectives=list(collectives))


def _around(calls: list[_Call], time: int) -> Communication | None:
    position = bisect.bisect_right(calls, time, key=lambda call: call.start) - 1
    return calls[position].stated if position >= 0 and time <= calls[position].end else None


def _between(calls: list[_Call], since: int, until: int) -> tuple[Communication, ...]:
    first, last = (bisect.bisect_right(calls, time, key=lambda call: call.start) for time in (since, until))
    return tuple(call.stated for call in calls[first:last] if call.stated.operation in _POINT_TO_POINT)


def _merged(call: Communication, other: Communication) -> Communication:
    """`call`, with its gaps filled from `other`."""
    if not call.group:
        call = call._replace(group=other.group, ranks=other.ranks, size=call.size or other.size)
    if call.bytes is None and call.bytes_per_member is None:
        call = call._replace(bytes=other.bytes, bytes_per_member=other.bytes_per_member)
    if call.peer is None and call.peer_in_group is None:
        call = call._replace(peer=other.peer, peer_in_group=other.peer_in_group)
    if call.peer_in_group is not None and call.peer_in_group < len(call.ranks):
        call = call._replace(peer=call.ranks[call.peer_in_group], peer_in_group=None)
    return call
