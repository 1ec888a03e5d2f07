"""Divides a file's events among its processes."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from torchx_prof.traces.kineto.events import natural
from torchx_prof.traces.model import Numbering, Trace

if TYPE_CHECKING:
    from torchx_prof.traces.model import Column


def split_processes(
    whole: Trace, lanes: list[tuple[int | str, int | str]], unclosed: Counter[int | str]
) -> list[Trace]:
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
                sources=whole.sources.take(process_of[whole.sources.lane] == process),
                host_collectives=whole.host_collectives.take(
                    process_of[whole.host_collectives.lane] == process
                ),
            )
            for process in processes
        ]
    for trace, process in zip(traces, processes, strict=False):
        trace.pid = natural(list(pids)[process]) or process
        trace.unclosed_ranges = unclosed[list(pids)[process]]
    for trace in traces:
        for table in (*trace.tables, trace.sources, trace.host_collectives):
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
