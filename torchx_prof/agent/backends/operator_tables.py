"""A helper process that reads a Kineto trace on its input, and prints tables of its costliest operators.

It counts as `key_averages()` does. It needs only the standard library, since it runs where the training does.
"""

from __future__ import annotations

import collections
import contextlib
import gzip
import io
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TextIO

from torchx_prof.terminal import printable

_ROWS = 20
_NAME_WIDTH = 100
_CHUNK = 2**20
_EVENT_START = re.compile(r'(?=\{\s*"ph")')
_HOST = ("cpu_op", "user_annotation", "cuda_runtime", "cuda_driver")
_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_WANTED = re.compile(f'"cat": ?"(?:{"|".join((*_HOST, *_GPU, "cpu_instant_event"))})"')
_CPU_TIME, _GPU_TIME, _CPU_MEMORY, _GPU_MEMORY = "CPU time", "GPU time", "CPU memory", "GPU memory"
Costs = collections.defaultdict[str, float]


def _costs() -> Costs:
    return collections.defaultdict(float)


@dataclass
class Row:
    calls: int = 0
    own: Costs = field(default_factory=_costs)
    with_children: Costs = field(default_factory=_costs)


@dataclass
class _Call:
    name: str
    end: int
    is_range: bool
    own: Costs
    inner: Costs = field(default_factory=_costs)
    children: int = 0
    last_child: str | None = None


def read_events(trace: TextIO) -> Iterator[dict[str, Any]]:
    """Each event by itself, so that a name that breaks the JSON costs only its own."""
    decoder, rest = json.JSONDecoder(strict=False), ""
    while (chunk := trace.read(_CHUNK)) or rest:
        pieces = _EVENT_START.split(rest + chunk)
        rest = pieces.pop() if chunk else ""
        for piece in filter(_WANTED.search, pieces):
            with contextlib.suppress(ValueError):
                yield decoder.raw_decode(piece)[0]


def add_up(events: Iterable[dict[str, Any]]) -> tuple[dict[str, Row], dict[str, Row]]:
    """The operators, and the kernels and copies."""
    kernels: dict[str, Row] = collections.defaultdict(Row)
    launched: dict[object, float] = collections.defaultdict(float)
    threads: dict[object, list[tuple[int, int, str, str, Any]]] = collections.defaultdict(list)
    for event in events:
        kind, name, args = event["cat"], sys.intern(event["name"]), event.get("args", {})
        start, length = round(event["ts"] * 1000), round(event.get("dur", 0) * 1000)
        if kind in _GPU:
            launched[args.get("External id")] += length
            kernels[name].calls += 1
            kernels[name].own[_GPU_TIME] += length
            kernels[name].with_children[_GPU_TIME] += length
        elif kind in _HOST:
            threads[event["tid"]].append((start, -length, name, sys.intern(kind), args.get("External id")))
        elif name == "[memory]":
            memory = _GPU_MEMORY if args["Device Type"] else _CPU_MEMORY
            threads[event["tid"]].append((start, 0, name, memory, args["Bytes"]))
    operators: dict[str, Row] = collections.defaultdict(Row)
    for found in threads.values():
        stack: list[_Call] = []
        for start, negative_length, name, kind, detail in sorted(found, key=lambda event: event[:2]):
            end = start - negative_length
            while stack and (start >= stack[-1].end or end > stack[-1].end):
                _finish(stack, operators)
            if kind in _HOST:
                own = _costs()
                own[_CPU_TIME] = end - start
                own[_GPU_TIME] = 0 if kind.startswith("cuda") or detail is None else launched[detail]
                if stack:
                    stack[-1].own[_CPU_TIME] -= end - start
                stack.append(_Call(name, end, kind == "user_annotation", own))
            elif stack:
                stack[-1].own[kind] += detail
        while stack:
            _finish(stack, operators)
    return operators, kernels


def _finish(stack: list[_Call], operators: dict[str, Row]) -> None:
    call = stack.pop()
    whole = _costs()
    for cost in {*call.own, *call.inner}:
        whole[cost] = call.own[cost] + call.inner[cost]
    if stack:
        stack[-1].children += 1
        stack[-1].last_child = call.name
        for cost, amount in whole.items():
            stack[-1].inner[cost] += amount
    if call.is_range:
        return
    row = operators[call.name]
    # An operator that only calls one of the same name counts once.
    repeats = call.children == 1 and call.last_child == call.name
    row.calls += not repeats
    for cost, amount in whole.items():
        row.own[cost] += call.own[cost]
        row.with_children[cost] += call.own[cost] if repeats else amount


def _milliseconds(nanoseconds: float) -> str:
    return f"{nanoseconds / 10**6:.3f} ms"


def _bytes(size: float) -> str:
    return f"{size / 2**20:.2f} MiB" if abs(size) >= 2**20 else f"{size / 2**10:.2f} KiB"


def tables(operators: dict[str, Row], kernels: dict[str, Row]) -> Iterator[str]:
    units = {_CPU_TIME: _milliseconds, _GPU_TIME: _milliseconds, _CPU_MEMORY: _bytes, _GPU_MEMORY: _bytes}
    for cost, unit in units.items():
        # Kernels repeat the GPU time of the operators that launched them, so they show only without those.
        for rows in (operators, kernels):
            if used := {name: row for name, row in rows.items() if row.own[cost] > 0}:
                yield _table(used, cost, unit)
                break


def _table(rows: dict[str, Row], cost: str, unit: Callable[[float], str]) -> str:
    whole = sum(row.own[cost] for row in rows.values())
    layout = "{:>14} {:>6} {:>14} {:>14} {:>8}  {}".format
    lines = [
        f"top operators by {cost}",
        layout("self", "share", "self per call", "with children", "calls", "name"),
    ]
    for name, row in sorted(rows.items(), key=lambda item: -item[1].own[cost])[:_ROWS]:
        own, shown = row.own[cost], printable(name).replace("\n", " ")[:_NAME_WIDTH]
        figures = unit(own), f"{own / whole:.1%}", unit(own / row.calls), unit(row.with_children[cost])
        lines.append(layout(*figures, row.calls, shown))
    return "\n".join(lines)


def main() -> None:
    os.nice(10)
    raw: Any = sys.stdin.buffer
    compressed = raw.peek(2).startswith(b"\x1f\x8b")
    trace = io.TextIOWrapper(gzip.open(raw) if compressed else raw, "utf-8", "replace")  # noqa: SIM115
    json.dump(list(tables(*add_up(read_events(trace)))), sys.stdout)
