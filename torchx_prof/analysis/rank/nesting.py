"""Which host event lies inside which, by the rules of PyTorch's `key_averages()`."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

import numpy as np

from torchx_prof.analysis import intervals
from torchx_prof.traces.model import PROCESS_LANE

if TYPE_CHECKING:
    from torchx_prof.traces.model import Column, Events

_MAX_SLABS = 32


def self_times(tables: list[Events], merge_repeats: bool) -> tuple[Column, Column]:
    """For the rows of all tables in turn: the time outside any child, and whether the row counts.

    With `merge_repeats`, an only child with its parent's name is the same call, dispatched again.
    """
    parent = _parents_by_slab(tables)
    own = np.concatenate([table.duration for table in tables])
    children = np.zeros(len(parent) + 1, np.int32)
    np.add.at(children, parent, np.int32(1))
    first = 0
    for table in tables:
        for block in intervals.blocks(len(table)):
            above = parent[first : first + len(table)][block]
            np.subtract.at(own, above[above >= 0], (table.end[block] - table.start[block])[above >= 0])
        first += len(table)
    name = np.concatenate([table.name for table in tables])
    repeats = (parent >= 0) & (children[parent] == 1) & (name[parent] == name) & merge_repeats
    inner = np.flatnonzero(repeats)
    # Each round halves what is left of a chain of repeats.
    while len(chained := inner[repeats[parent[inner]]]):
        parent[chained] = parent[parent[chained]]
    np.add.at(own, parent[inner], own[inner])
    return own, ~repeats


def _parents_by_slab(tables: list[Events]) -> Column:
    """Sorting takes several times the memory of what it sorts, so time is cut into slabs."""
    offsets = np.cumsum([0, *map(len, tables)])
    parent = np.full(offsets[-1], -1, np.int32)
    slabs = min(len(parent) // intervals.BLOCK_ROWS + 1, _MAX_SLABS)
    sample = np.sort(np.concatenate([table.start[:: len(parent) // 4096 + 1] for table in tables]))
    cuts = [-(2**63), *sample[np.arange(1, slabs) * len(sample) // slabs].tolist(), 2**63 - 1]
    for opens, closes in itertools.pairwise(cuts):
        # Ranges of the whole process overlap freely, so they hold nothing and lie in nothing.
        rows = [
            np.flatnonzero((t.start < closes) & (t.end >= opens) & (t.lane != PROCESS_LANE)) for t in tables
        ]
        start, end, lane = (
            np.concatenate([getattr(table, column)[own] for table, own in zip(tables, rows, strict=True)])
            for column in ("start", "end", "lane")
        )
        index = np.concatenate([own + offset for own, offset in zip(rows, offsets, strict=False)])
        found = parents(start, end, lane)
        placed = (found >= 0) & (start >= opens)
        parent[index[placed]] = index[found[placed]]
    return parent


def parents(start: Column, end: Column, lane: Column) -> Column:
    """The index of the innermost event on the same lane that holds each event, or -1."""
    order = np.lexsort((-end, start, lane)).astype(np.int32)
    start, end, lane = start[order], end[order], lane[order]
    candidate = np.arange(-1, len(order) - 1, dtype=np.int32)
    candidate[1:][lane[1:] != lane[:-1]] = -1
    searching = np.flatnonzero(candidate >= 0).astype(np.int32)
    # Pointer jumping: an event that cannot hold our rejected candidate cannot hold us either.
    while len(searching):
        candidate_end = end[candidate[searching]]
        searching = searching[(candidate_end < end[searching]) | (candidate_end <= start[searching])]
        candidate[searching] = candidate[candidate[searching]]
        searching = searching[candidate[searching] >= 0]
    parent = np.empty(len(order), np.int32)
    parent[order] = np.where(candidate >= 0, order[candidate], -1)
    return parent
