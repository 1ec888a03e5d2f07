"""Writes Chrome's trace format as a stream, with times exact to the nanosecond."""

from __future__ import annotations

import heapq
import json
from collections.abc import Iterable
from typing import IO, TYPE_CHECKING, TypeVar

import numpy as np

from torchx_prof.traces.model import NONE, TIMELINE_FIRST_THREAD, Events, Numbering

if TYPE_CHECKING:
    from torchx_prof.traces.model import Column

_BATCH = 20_000
_Table = TypeVar("_Table", bound=Events)


class ChromeTrace:
    """Times are nanoseconds from 0. Each rank is a process, and each track one of its threads."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self._tracks = Numbering()
        self._separator = ""
        self.events = 0
        file.write('{"displayTimeUnit":"ns","traceEvents":[\n')

    def close(self) -> None:
        self._file.write("\n]}\n")

    def process(self, rank: int, label: str) -> None:
        self._describe(rank, 0, "process", label, rank)

    def slices(
        self, rank: int, track: str, category: str, events: Events, names: list[str], flow: str = ""
    ) -> None:
        """`flow` is `out` or `in`, to draw an arrow between the events that share a correlation."""
        quoted = {name: json.dumps(names[name]) for name in set(events.name.tolist())}
        head = f'{{"ph":"X","cat":"{category}","pid":{_pid(rank)},"tid":{self._track(rank, track)},"name":'
        for first in range(0, len(events), _BATCH):
            columns = (events.name, events.start, events.duration, events.correlation)
            self._write(
                f'{head}{quoted[name]},"ts":{_micro(start)},"dur":{_micro(duration)}'
                + (f',"bind_id":"{tie:#x}","flow_{flow}":true}}' if flow and tie != NONE else "}")
                for name, start, duration, tie in zip(
                    *(c[first : first + _BATCH].tolist() for c in columns), strict=True
                )
            )
        self.events += len(events)

    def counter(self, rank: int, name: str, points: Iterable[tuple[int, float]]) -> None:
        head = f'{{"ph":"C","pid":{_pid(rank)},"name":{json.dumps(name)}'
        self._write(f'{head},"ts":{_micro(time)},"args":{{"value":{value}}}}}' for time, value in points)

    def _track(self, rank: int, label: str) -> int:
        is_new = (rank, label) not in self._tracks
        # Perfetto takes a thread with a process's id for that process's main thread.
        thread = self._tracks[rank, label] + TIMELINE_FIRST_THREAD
        if is_new:
            self._describe(rank, thread, "thread", label, thread)
        return thread

    def _describe(self, rank: int, thread: int, kind: str, label: str, order: int) -> None:
        header = {"ph": "M", "pid": _pid(rank), "tid": thread}
        facts = {f"{kind}_name": {"name": label}, f"{kind}_sort_index": {"sort_index": order}}
        self._write(json.dumps({**header, "name": name, "args": args}) for name, args in facts.items())

    def _write(self, events: Iterable[str]) -> None:
        if text := ",\n".join(events):
            self._file.write(self._separator + text)
            self._separator = ",\n"


def _pid(rank: int) -> int:
    """Process 0 is the kernel's idle task to Perfetto."""
    return rank + 1


def _micro(ns: int) -> str:
    return f"{ns // 1000}.{ns % 1000:03}"


def rows_without_overlap(events: _Table) -> list[_Table]:
    """Viewers drop slices that partly overlap on one track, as kernels of one graph or free ranges do."""
    events = events.take(np.lexsort((-events.end, events.start)))
    if (events.start[1:] >= events.end[:-1]).all():
        return [events] if len(events) else []
    row: Column = np.empty(len(events), np.int64)
    busy: list[tuple[int, int]] = []
    free: list[int] = []
    for index, (start, end) in enumerate(zip(events.start.tolist(), events.end.tolist(), strict=True)):
        while busy and busy[0][0] <= start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        row[index] = number = heapq.heappop(free) if free else len(busy)
        heapq.heappush(busy, (end, number))
    return [events.take(row == number) for number in range(row.max() + 1)]


def nested_rows(events: _Table) -> list[_Table]:
    """One row where the events nest, as one thread's calls do."""
    events = events.take(np.lexsort((-events.end, events.start)))
    open_until: list[int] = []
    for start, end in zip(events.start.tolist(), events.end.tolist(), strict=True):
        while open_until and open_until[-1] <= start:
            open_until.pop()
        if open_until and end > open_until[-1]:
            return rows_without_overlap(events)
        open_until.append(end)
    return [events] if len(events) else []
