"""Replays the steps. Each lane is a chain of points with the rank's own work between them.

At a point the rank issues a call, waits for one to end, or gets as far as another rank's call needs.
Nothing here uses a clock that ranks share.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from torchx_prof.analysis.replay.longest_paths import LongestPaths

if TYPE_CHECKING:
    from torchx_prof.analysis.replay.calls import CallTable
    from torchx_prof.analysis.replay.links import Links
    from torchx_prof.traces.model import Column

# A step is replayed after itself until the ranks' head starts have settled.
_ROUNDS = 3
# The order of points at one time.
_BEGIN, _WAIT, _RELEASE, _ISSUE, _END = range(5)


class Graph:
    def __init__(self, calls: CallTable, links: Links) -> None:
        self._calls, self._links = calls, links
        count, lanes = len(calls), np.arange(len(calls.lanes))
        queued = calls.column("queued_ns")
        released = np.flatnonzero(links.releaser >= 0)
        issued = calls.inside(calls.start - queued, calls.lane)
        parts = [
            (_BEGIN, lanes, calls.lane_begin),
            (_WAIT, calls.lane, self._needed(issued)),
            (_RELEASE, links.releaser[released], links.released_at[released]),
            (_ISSUE, calls.lane, issued),
            (_END, lanes, calls.lane_end),
        ]
        kind = np.repeat([kind for kind, _, _ in parts], [len(lane) for _, lane, _ in parts])
        lane, time = (np.concatenate([part[n] for part in parts]) for n in (1, 2))
        # A call that ends the moment it is issued must still be issued first.
        waits = np.flatnonzero(kind == _WAIT)
        kind[waits[time[waits] <= issued]] = _END
        order = np.lexsort((kind, time))
        point = np.empty(len(order), np.int64)
        point[order] = np.arange(len(order))
        self._begin, wait, release, self.issue, self._end = np.split(
            point, np.cumsum([len(lane) for _, lane, _ in parts])[:-1]
        )
        self.lane = lane[order]
        # How long each point's rank had worked in that step before it. Mending a fault changes these.
        self.work = calls.own_time(time[order], self.lane)

        # The nodes are the points, then each call's start, then each meeting.
        start = len(order) + np.arange(count)
        meeting = len(order) + count + links.meeting
        awaited = np.where(links.waits, meeting, -1)
        awaited[released] = release
        self._chained = np.flatnonzero(np.diff(self.lane) == 0)
        met = np.flatnonzero(links.meeting >= 0)
        free = [(self.issue, start), (start[met], meeting[met])]
        # A call's end comes before its wait's, and before the start of a call that queued behind it.
        behind, ahead = self._queues(queued)
        call, follower = np.concatenate([np.arange(count), ahead]), np.concatenate([wait, start[behind]])
        joint = awaited[call] >= 0
        self._transfer_of = np.concatenate([call, call[joint]])
        after_transfer = [(start[call], follower), (awaited[call[joint]], follower[joint])]
        edges = [(self._chained, self._chained + 1), *after_transfer, *free]
        self._free_edges = sum(len(source) for source, _ in free)
        self._nodes = len(order) + count + links.meetings
        self._paths = LongestPaths(self._nodes, *(np.concatenate(side) for side in zip(*edges, strict=True)))
        stuck = calls.lane_step[~self._paths.reached[self._end]]
        # False for a step whose calls, as matched, wait for each other in a circle.
        self.valid = ~np.isin(np.arange(len(calls.keys)), stuck)

    def _needed(self, issued: Column) -> Column:
        """The trace does not show when a hidden call's result was needed: by the next call, say."""
        calls = self._calls
        end = calls.inside(calls.end, calls.lane)
        ordered = np.append(np.sort(issued), 2**62)
        following = np.minimum(ordered[np.searchsorted(ordered, end)], calls.lane_end[calls.lane])
        return np.where(calls.blocked > 0, end, following)

    def _queues(self, queued: Column) -> tuple[Column, Column]:
        calls = self._calls
        behind, order = np.flatnonzero(queued), np.argsort(calls.end)
        ahead = order[(np.searchsorted(calls.end[order], calls.start[behind], "right") - 1).clip(min=0)]
        real = (calls.lane[ahead] == calls.lane[behind]) & (calls.start[ahead] < calls.start[behind])
        return behind[real], ahead[real]

    def points(self, lane: int) -> slice:
        return slice(self._begin[lane], self._end[lane] + 1)

    def lengths(self, work: Column, transfer: Column) -> Column:
        """How long each step would take with this work before each point and this transfer in each call."""
        between = np.maximum(work[self._chained + 1] - work[self._chained], 0)
        weights = np.concatenate([between, transfer[self._transfer_of], np.zeros(self._free_edges, np.int64)])
        times = np.zeros(self._nodes, np.int64)
        for _ in range(_ROUNDS):
            times[self._begin] = times[self._end]
            self._paths.run(times, weights)
            of_lanes = times[self._end] - times[self._begin]
            lengths = np.zeros(len(self._calls.keys), np.int64)
            np.maximum.at(lengths, self._calls.lane_step, of_lanes)
            if (of_lanes == lengths[self._calls.lane_step]).all():
                break
        return lengths
