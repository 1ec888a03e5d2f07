"""Infers groups where a trace names none: the members of a collective leave it together."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torchx_prof.analysis.replay.calls import CallTable
    from torchx_prof.analysis.replay.clocks import Clocks
    from torchx_prof.traces.model import Column

# What is left of the clocks' differences once they are corrected.
CLOCK_ERROR_NS = 100_000
# Ends can seem this far apart: a share of the step, of the shortest call, or of the longest wait.
_STEP_SHARE, _TRANSFER_SHARE, _WAIT_SHARE = 0.01, 0.5, 0.25
_MAX_SPLITS = 16


def rough_tolerance(calls: CallTable, rows: Column, position: Column, step_ns: int) -> Column:
    """For each position, how far apart the ends of one collective can seem."""
    shortest, longest = extremes(position, calls.duration[rows], calls.duration[rows])
    tolerance = np.maximum(_TRANSFER_SHARE * shortest, _WAIT_SHARE * (longest - shortest))
    return np.maximum(tolerance, _STEP_SHARE * step_ns)


def by_ends(calls: CallTable, rows: Column, position: Column, tolerance: Column, clocks: Clocks) -> Column:
    """Numbers the sets of calls that have one position and ends close to each other."""
    end = calls.end[rows] + clocks.lane_shift()[calls.lane[rows]]
    order = np.lexsort((end, position))
    apart = (np.diff(position[order]) > 0) | (np.diff(end[order]) > tolerance[position[order][1:]])
    return _numbered(order, apart)


def overlapping(calls: CallTable, rows: Column, cluster: Column, clocks: Clocks) -> Column:
    """No member leaves before the last has come. Sets in which one does are split at their widest gap."""
    start = calls.start[rows] + clocks.lane_shift()[calls.lane[rows]]
    end = start + calls.duration[rows]
    order = np.lexsort((end, cluster))
    for _ in range(_MAX_SPLITS):
        first_end, last_start = extremes(cluster, end, start)
        if not (impossible := last_start > first_end + CLOCK_ERROR_NS).any():
            break
        following = cluster[order][1:]
        apart = np.diff(cluster[order]) > 0
        gap = np.where(apart, -1, np.diff(end[order]))
        widest = np.zeros(len(impossible), np.int64)
        np.maximum.at(widest, following, gap)
        cluster = _numbered(order, apart | (impossible[following] & (2 * gap > widest[following])))
    return cluster


def last_arrivals(
    calls: CallTable, rows: Column, position: Column, shift: Column
) -> tuple[Column, Column, Column]:
    """The calls during which another of their position began; the last such one; and the time left then."""
    start = calls.start[rows] + shift[calls.lane[rows]]
    end = start + calls.duration[rows]
    # Ranking the times lets one search serve all positions.
    ranked = np.unique(np.concatenate([start, end]), return_inverse=True)[1].reshape(2, len(rows))
    begun, ended = ranked + position * 2 * len(rows)
    order = np.argsort(begun)
    last = order[np.searchsorted(begun[order], ended, "right") - 1]
    waits = start[last] > start
    return rows[waits], rows[last[waits]], (end - start[last])[waits]


def extremes(number: Column, lows: Column, highs: Column) -> tuple[Column, Column]:
    """For each number, the least of its lows and the greatest of its highs."""
    least, most = np.full(number.max() + 1, 2**62), np.full(number.max() + 1, -(2**62))
    np.minimum.at(least, number, lows)
    np.maximum.at(most, number, highs)
    return least, most


def _numbered(order: Column, apart: Column) -> Column:
    number = np.empty(len(order), np.int64)
    number[order] = np.concatenate([[0], np.cumsum(apart)])
    return number
