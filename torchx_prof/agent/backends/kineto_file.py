"""Turns Kineto's export into the finished trace: checked, with ranges that nest, marked and compressed.

A trace can be larger than the memory that a rank has to spare, so it is patched as text and never parsed.
"""

from __future__ import annotations

import bisect
import collections
import gzip
import itertools
import mmap
import os
import re
import tempfile
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, NamedTuple

from torchx_prof.agent.backends.kineto_marks import KinetoMarks
from torchx_prof.notation import KINETO_STEP

_EVENT = (
    rb'"cat": "%s",\s*"name": "(?P<name>%s)",\s*"pid": (?P<pid>\d+),\s*"tid": (?P<tid>\d+),'
    rb'\s*"ts": (?P<ts>[\d.]+),\s*"dur": (?P<dur>[\d.]+)'
)
_RANGE = re.compile(_EVENT % (b"user_annotation", rb"[^\n]*?"))
_NODE = re.compile(_EVENT % (b"cpu_op", rb"autograd::engine::evaluate_function[^\n]*?"))
# The trace's name follows its events. An older torch writes a few more fields after that, one a line.
_ENDING = re.compile(rb'"traceName":[^\n]*(\n *"\w+":[^\n]*)*\s*}\s*$')
_NEEDS_ESCAPE = re.compile(r'[^ -~]|["\\]')
_ESCAPE = "~torchx_prof~"
# No thread has an id this high.
_SPARE_TRACK = b"%d" % 2**22
_OVERHANG_US = 1000
_BLOCK = 2**22


class _Event(NamedTuple):
    start: Decimal
    end: Decimal
    match: re.Match[bytes]


_Edit = tuple[tuple[int, int], bytes]


def writable(name: str) -> str:
    """Kineto loses names with characters that JSON would escape. `export` turns these into escapes."""
    return _NEEDS_ESCAPE.sub(_escaped, name)


def _escaped(match: re.Match[str]) -> str:
    units = match[0].encode("utf-16-be", "replace").hex(" ", 2).split()
    return "".join(f"{_ESCAPE}{unit}" for unit in units)


def export(profiler: Any, path: str, unfinished_step: int | None, marks: KinetoMarks) -> None:
    folder = os.path.dirname(path)
    with tempfile.TemporaryDirectory(dir=folder) as drafts:
        raw = os.path.join(drafts, "trace.json")
        profiler.export_chrome_trace(raw)
        # Kineto only logs its errors in writing.
        if not _is_whole(raw):
            raise OSError(f"torch.profiler could not write its trace; is there space in {folder}?")
        draft = os.path.join(drafts, os.path.basename(path))
        with open(raw, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            _copy(text, sorted([*_edits(text, unfinished_step), *_added(text, marks)]), draft)
        os.replace(draft, path)


def _is_whole(path: str) -> bool:
    if not os.path.exists(path):
        return False
    with open(path, "rb") as file:
        file.seek(max(os.path.getsize(path) - 8192, 0))
        return _ENDING.search(file.read()) is not None


def _copy(text: mmap.mmap, edits: list[_Edit], path: str) -> None:
    # Training waits for this, and the higher levels take several times as long.
    with gzip.open(path, "wb", compresslevel=2) if path.endswith(".gz") else open(path, "wb") as out:
        done = 0
        for (start, end), replacement in [*edits, ((len(text), len(text)), b"")]:
            for offset in range(done, start, _BLOCK):
                out.write(text[offset : min(offset + _BLOCK, start)])
            out.write(replacement)
            done = end


def _edits(text: mmap.mmap, unfinished_step: int | None) -> Iterator[_Edit]:
    yield from ((match.span(), rb"\u") for match in re.finditer(_ESCAPE.encode(), text))
    ranges = _find(_RANGE, text)
    steps = [event for event in ranges if event.match["name"].startswith(KINETO_STEP.encode())]
    for step in steps:
        if step.match["name"].decode() == f"{KINETO_STEP}{unfinished_step}":
            yield step.match.span("name"), b"unfinished step %d" % (unfinished_step or 0)
    # Perfetto cannot draw two ranges on one track unless one holds the other.
    backward = {event for event in ranges if event.match["name"].startswith(b"backward ")}
    yield from _uncrossed([event for event in ranges if event not in backward], steps)
    if backward:
        yield from _widened(backward, _find(_NODE, text))


def _added(text: mmap.mmap, marks: KinetoMarks) -> Iterator[_Edit]:
    """Kineto always writes events of its own, so ours go in front of one."""
    if events := re.search(rb'"traceEvents":\s*\[(?=\s*{)', text):
        base = re.search(rb'"baseTimeNanoseconds":\s*(\d+)', text)
        yield (events.end(), events.end()), b"".join(marks.events(int(base[1]) if base else 0))


def _find(pattern: re.Pattern[bytes], text: mmap.mmap) -> list[_Event]:
    events = []
    for match in pattern.finditer(text):
        start = Decimal(match["ts"].decode())
        events.append(_Event(start, start + Decimal(match["dur"].decode()), match))
    return sorted(events, key=lambda event: event.start)


def _uncrossed(ranges: list[_Event], steps: list[_Event]) -> Iterator[_Edit]:
    """A step ends in the optimizer's call, so a range around that call reaches into the next step."""
    following = dict(itertools.pairwise(steps))
    for event in ranges:
        step = _holder(steps, event.start)
        if step is None or step.match["tid"] != event.match["tid"] or event.end <= step.end:
            continue
        after = following.get(step)
        if after is None or event.end < min(after.start + _OVERHANG_US, after.end):
            yield event.match.span("dur"), f"{step.end - event.start:f}".encode()
        else:
            yield event.match.span("tid"), _SPARE_TRACK


def _widened(backward: set[_Event], nodes: list[_Event]) -> Iterator[_Edit]:
    """A layer's backward range begins and ends in hooks, which run inside autograd's own events."""
    by_thread = collections.defaultdict(list)
    for node in nodes:
        by_thread[node.match["tid"]].append(node)
    for event in backward:
        first, last = (_holder(by_thread[event.match["tid"]], time) for time in (event.start, event.end))
        start, end = (first or event).start, (last or event).end
        yield event.match.span("ts"), f"{start:f}".encode()
        yield event.match.span("dur"), f"{end - start:f}".encode()


def _holder(events: list[_Event], time: Decimal) -> _Event | None:
    index = bisect.bisect_right(events, time, key=lambda event: event.start) - 1
    return events[index] if index >= 0 and time <= events[index].end else None
