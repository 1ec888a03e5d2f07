"""Reads the Chrome trace that torch.profiler writes, plain or gzipped."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from torchx_prof.traces.chunks import Chunks
from torchx_prof.traces.json_stream import EventStream
from torchx_prof.traces.model import (
    NONE,
    Communication,
    Events,
    GpuEvents,
    GpuKind,
    Growing,
    Numbering,
    Trace,
    Unreadable,
)

if TYPE_CHECKING:
    from torchx_prof.traces.model import Column

SCHEMA_VERSION = 1

# The capitalised categories are those of PyTorch 1.x.
_HOST_TABLES = {
    "cpu_op": "operators",
    "Operator": "operators",
    "user_annotation": "ranges",
    "cuda_runtime": "calls",
    "cuda_driver": "calls",
    "Runtime": "calls",
}
_GPU_KINDS = {
    "kernel": GpuKind.KERNEL,
    "Kernel": GpuKind.KERNEL,
    "gpu_memcpy": GpuKind.COPY,
    "Memcpy": GpuKind.COPY,
    "gpu_memset": GpuKind.MEMSET,
    "Memset": GpuKind.MEMSET,
}
_OTHER_CATEGORIES = {"Trace", "python_function", "overhead"}
# Past this many microseconds a float no longer tells nanoseconds apart.
_FLOAT_LIMIT_US = 2**43
_TIME_LIMIT_US = 4 * 10**15


class _Args(msgspec.Struct, gc=False, frozen=True):
    correlation: int = NONE
    device: Any = None
    operation: Any = msgspec.field(name="Collective name", default=None)
    group: Any = msgspec.field(name="Process Group Name", default="")
    members: Any = msgspec.field(name="Process Group Ranks", default="")


class _Event(msgspec.Struct, gc=False):
    cat: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: int | float = 0
    dur: float | None = None
    args: _Args = _Args()


class _ExactEvent(_Event, gc=False):
    ts: Decimal = Decimal(0)  # type: ignore[assignment]


class _FloatsTooCoarse(Exception):
    """The file has Unix times with a fraction, as PyTorch 2.3 wrote them."""


def read_kineto(path: Path) -> list[Trace]:
    """One trace per process. A file without events gives one empty trace."""
    try:
        return _read(path, _Event)
    except _FloatsTooCoarse:
        return _read(path, _ExactEvent)


def _read(path: Path, event_type: Any) -> list[Trace]:
    chunks = Chunks(path)
    stream: EventStream[_Event] = EventStream(chunks, msgspec.json.Decoder(list[event_type]).decode)
    columns = _Columns()
    for batch in stream:
        columns.add(batch)
    version = stream.member("schemaVersion")
    if isinstance(version, int) and version > SCHEMA_VERSION:
        raise Unreadable(
            f"it has Kineto schema {version}, and this release reads {SCHEMA_VERSION}; upgrade torchx_prof"
        )
    if columns.event_count and version is None and not columns.from_pytorch:
        raise Unreadable("none of its events come from PyTorch; give a trace that torch.profiler wrote")
    job = stream.member("distributedInfo")
    job = job if isinstance(job, dict) else {}
    host = stream.member("host_name")
    whole = Trace(
        "kineto",
        pid=0,
        names=list(columns.names),
        gpu=columns.gpu.finish(),
        calls=columns.host["calls"].finish(),
        operators=columns.host["operators"].finish(),
        ranges=columns.host["ranges"].finish(),
        origin_ns=_natural(stream.member("baseTimeNanoseconds")) or 0,
        rank=_natural(job.get("rank")),
        world_size=_natural(job.get("world_size")),
        host=host if isinstance(host, str) else None,
        collectives=list(columns.collectives),
        dropped_events=stream.dropped + columns.dropped,
        repaired_events=stream.repaired,
        cut_short=chunks.damage or (None if stream.closed else "the file ends inside its list of events"),
    )
    return _split_processes(whole, list(columns.lanes))


def _natural(value: object) -> int | None:
    return value if isinstance(value, int) and 0 <= value < 2**62 else None


class _Columns:
    """Collects batches of events as arrays."""

    def __init__(self) -> None:
        self.names = Numbering()
        self.lanes = Numbering()  # of (pid, tid)
        self.collectives = Numbering()
        self.host = {table: Growing(Events) for table in _HOST_TABLES.values()}
        self.gpu = Growing(GpuEvents)
        self.event_count = 0
        self.dropped = 0
        self.from_pytorch = False

    def add(self, batch: list[_Event]) -> None:
        self.event_count += len(batch)
        by_category: dict[str, list[_Event]] = defaultdict(list)
        for event in batch:
            if event.dur is not None:
                by_category[event.cat].append(event)
        for category, events in by_category.items():
            if category in _HOST_TABLES or category in _GPU_KINDS:
                self._add_category(category, events)
            elif category not in _OTHER_CATEGORIES:
                continue
            self.from_pytorch = True

    def _add_category(self, category: str, events: list[_Event]) -> None:
        try:
            table = self._table(events)
        except ArithmeticError:
            sound = [event for event in events if _is_sound(event)]
            self.dropped += len(events) - len(sound)
            if not sound:
                return
            events, table = sound, self._table(sound)
        if category in _HOST_TABLES:
            self.host[_HOST_TABLES[category]].add(table)
            return
        devices = [event.pid if event.args.device is None else event.args.device for event in events]
        collectives = [NONE if e.args.operation is None else self._collective(e.args) for e in events]
        self.gpu.add(
            GpuEvents(
                **vars(table),
                kind=np.full(len(events), _GPU_KINDS[category], np.int8),
                device=np.array([d if type(d) is int and 0 <= d < 2**31 else 0 for d in devices], np.int32),
                collective=np.array(collectives, np.int32),
            )
        )

    def _table(self, events: list[_Event]) -> Events:
        start = _starts([event.ts for event in events])
        duration = _nanoseconds(np.array([event.dur for event in events], np.float64))
        names, lanes = self.names, self.lanes
        return Events(
            start,
            start + duration,
            np.array([names[event.name] for event in events], np.int32),
            np.array([lanes[event.pid, event.tid] for event in events], np.int32),
            np.array([event.args.correlation for event in events], np.int64),
        )

    def _collective(self, args: _Args) -> int:
        # Disjoint groups can share a name, so the members are part of the identity.
        return self.collectives[(Communication(str(args.operation), f"{args.group} {args.members}".strip()),)]


def _is_sound(event: _Event) -> bool:
    times = (float(event.ts) if isinstance(event.ts, Decimal) else event.ts, event.dur or 0)
    return all(0 <= time < _TIME_LIMIT_US for time in times) and abs(event.args.correlation) < 2**63


def _starts(times: list[Any]) -> Column:
    if isinstance(times[0], Decimal):
        _check_range(np.array(times, np.float64))
        return np.array([int(time * 1000) for time in times], np.int64)
    values = np.array(times)
    _check_range(values)
    if values.dtype.kind == "i":
        return values * 1000
    if values.max() >= _FLOAT_LIMIT_US:
        raise _FloatsTooCoarse
    return _nanoseconds(values)


def _nanoseconds(microseconds: Column) -> Column:
    _check_range(microseconds)
    whole = np.floor(microseconds)
    return whole.astype(np.int64) * 1000 + np.rint((microseconds - whole) * 1000).astype(np.int64)


def _check_range(microseconds: Column) -> None:
    if not (microseconds.min() >= 0 and microseconds.max() < _TIME_LIMIT_US):
        raise OverflowError


def _split_processes(whole: Trace, lanes: list[tuple[int | str, int | str]]) -> list[Trace]:
    """Also turns lane numbers back into the file's thread and stream ids, where those are small numbers."""
    pids = Numbering()
    process_of = np.array([pids[pid] for pid, _ in lanes], np.int32)
    ids = [
        tid if isinstance(tid, int) and 0 <= tid < 2**30 else 2**30 + n for n, (_, tid) in enumerate(lanes)
    ]
    id_of = np.array(ids, np.int32)
    used = np.zeros(len(lanes), bool)
    used[whole.operators.lane] = used[whole.ranges.lane] = True
    processes = sorted(set(process_of[used].tolist()))
    traces = [whole]
    if len(processes) > 1:
        owner = _launching_process(whole, process_of, processes[0])
        traces = [
            replace(
                whole,
                gpu=whole.gpu.take(owner == process),
                calls=whole.calls.take(process_of[whole.calls.lane] == process),
                operators=whole.operators.take(process_of[whole.operators.lane] == process),
                ranges=whole.ranges.take(process_of[whole.ranges.lane] == process),
            )
            for process in processes
        ]
    for trace, process in zip(traces, processes, strict=False):
        trace.pid = _natural(list(pids)[process]) or process
    for trace in traces:
        for table in trace.tables:
            table.lane[:] = id_of[table.lane]
    return traces


def _launching_process(whole: Trace, process_of: Column, default: int) -> Column:
    """Correlation ids repeat between processes, so a device goes to the one with most of its launches."""
    owner = np.full(len(whole.gpu), default)
    caller = process_of[whole.calls.lane]
    correlations = {process: whole.calls.correlation[caller == process] for process in set(caller.tolist())}
    taken: set[int] = set()
    for device in sorted(set(whole.gpu.device.tolist())) if correlations else ():
        rows = whole.gpu.device == device
        explained = {p: np.isin(whole.gpu.correlation[rows], ids).sum() for p, ids in correlations.items()}
        best = max(sorted(explained), key=lambda process: (explained[process], process not in taken))
        owner[rows] = best
        taken.add(best)
    return owner
