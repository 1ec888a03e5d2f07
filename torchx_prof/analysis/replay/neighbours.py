"""Links a pipeline's sends and receives by their times, where the trace does not say who talks to whom."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

import numpy as np

from torchx_prof.analysis.intervals import locate
from torchx_prof.analysis.replay.calls import POINT_TO_POINT
from torchx_prof.analysis.replay.groups import CLOCK_ERROR_NS

if TYPE_CHECKING:
    from torchx_prof.analysis.replay.calls import CallTable
    from torchx_prof.analysis.replay.links import Links
    from torchx_prof.traces.model import Column

# How far apart the two ends of a transfer can seem, as a share of the step.
_END_TOLERANCE = 0.003


class NeighbourTransfers:
    """The sends and receives of a pipeline that could not be paired. Each talks to a neighbouring stage."""

    def __init__(
        self, calls: CallTable, links: Links, stages: dict[int, int], peers: list[int | None]
    ) -> None:
        self._calls, self._links, self._stages = calls, links, stages
        # Nothing can be inferred about a peer that has no trace.
        in_reach = np.repeat(np.array([p is None or p in stages for p in peers], bool), calls.series_size)
        rows = np.flatnonzero(calls.of_operations(*POINT_TO_POINT) & in_reach & ~links.known & bool(stages))
        rows = rows[np.lexsort((calls.start[rows], calls.lane[rows]))]
        lanes, first = np.unique(calls.lane[rows], return_index=True)
        self._rows = dict(zip(lanes.tolist(), np.split(rows, first[1:]), strict=False))
        self._lanes = {(calls.lanes[n].key, calls.lanes[n].rank): n for n in self._rows}
        self._members: dict[int, list[int]] = defaultdict(list)
        self._place = {}
        for rank in sorted(stages):
            self._place[rank] = len(self._members[stages[rank]])
            self._members[stages[rank]].append(rank)

    def __bool__(self) -> bool:
        return bool(self._rows)

    def _neighbours(self, number: int, *offsets: int) -> list[int]:
        """The lanes that many stages away. A stage's ranks are taken to be in their pipelines' order."""
        lane = self._calls.lanes[number]
        if lane.rank not in self._stages:
            return []
        stage, place = self._stages[lane.rank], self._place[lane.rank]
        members = (self._members.get(stage + offset, []) for offset in offsets)
        found = (self._lanes.get((lane.key, ranks[place])) for ranks in members if place < len(ranks))
        return list(dict.fromkeys(other for other in found if other is not None))

    def first_inputs(self, brief_ns: float) -> tuple[Column, Column]:
        """Pairs of calls that end together: a stage's first, and the first that the one before makes after
        some work. They link the stages' clocks where no collective does."""
        computed, pairs = self._calls.column("computed_ns"), []
        for number, own in self._rows.items():
            for other in self._neighbours(number, -1):
                theirs = self._rows[other]
                if self._neighbours(other, -1):
                    theirs = theirs[computed[theirs] > computed[theirs[0]]]
                if len(theirs) and self._calls.duration[theirs[0]] < brief_ns:
                    pairs.append((own[0], theirs[0]))
        received, sent = np.array(pairs, np.int64).reshape(-1, 2).T
        return received, sent

    def release(self, shift: Column) -> Column:
        """Links each call to what it waited for. Returns for each call whether its partner is certain."""
        calls, links = self._calls, self._links
        certain, is_send = np.zeros(len(calls), bool), calls.of_operations("send")
        # An interleaved schedule also joins the last stage to the first.
        around = len(self._members) - 1
        for number, own in self._rows.items():
            if beside := self._neighbours(number, -1, 1):
                partners = self._neighbours(number, -1, 1, around, -around)
                theirs = np.concatenate([self._rows[other] for other in partners])
                certain[own] = (
                    _release_by_calls(calls, links, own, theirs, is_send, shift) <= CLOCK_ERROR_NS // 2
                )
                alone = own[(links.releaser[own] < 0) & ~is_send[own]]
                _release_by_work(calls, links, alone, beside, own[0], shift)
        return certain


def _release_by_calls(
    calls: CallTable, links: Links, own: Column, theirs: Column, is_send: Column, shift: Column
) -> Column:
    """A call's partner ends with it, or is a send that began just before. Returns how far off each is."""
    tolerance = _END_TOLERANCE * calls.lanes[calls.lane[theirs[0]]].step.duration_ns
    end = calls.end[own] + shift[calls.lane[own]]
    their_start = calls.start[theirs] + shift[calls.lane[theirs]]
    their_end = their_start + calls.duration[theirs]
    # A send's own end may be noticed long after.
    marks = np.concatenate([their_end, their_start[is_send[theirs]]])
    owner = np.concatenate([np.arange(len(theirs)), np.flatnonzero(is_send[theirs])])
    order = np.argsort(marks)
    after = np.searchsorted(marks[order], end)
    options = order[np.stack([after - 1, after]).clip(0, len(order) - 1)]
    nearest = options[np.abs(marks[options] - end).argmin(axis=0), np.arange(len(own))]
    partner = owner[nearest]
    distance = np.abs(marks[nearest] - end)
    found = distance <= tolerance
    # Never later than the call's own end, so that errors of the clocks cannot make a circle of waits.
    released = np.minimum(their_start[partner], end - 1)[found]
    lanes = calls.lane[theirs[partner[found]]]
    transfer = np.minimum(end[found] - released, calls.duration[own[found]])
    links.release(own[found], lanes, released - shift[lanes], transfer)
    return distance


def _release_by_work(
    calls: CallTable, links: Links, rows: Column, beside: list[int], first_call: int, shift: Column
) -> None:
    """With no call to show for it, a wait lasts until a neighbour that was at work has got far enough."""
    step_ns = calls.lanes[beside[0]].step.duration_ns
    rows = rows[calls.blocked[rows] >= _END_TOLERANCE * step_ns]
    before_end = calls.end[rows] + shift[calls.lane[rows]] - 1
    # Later choices win: the busier neighbour, and for a stage's first input the earlier stage.
    choices = [(lane, np.ones(len(rows), bool)) for lane in sorted(beside, key=calls.lane_own.__getitem__)]
    for lane, eligible in [*choices, (beside[0], rows == first_call)]:
        time = before_end - shift[lane]
        # It may have sent, and begun a wait of its own, while the transfer ran.
        wait = locate(calls.waits.start, calls.waits.end, time)
        worked = np.where(wait < 0, time, calls.waits.start[wait]) if len(rows) else time
        works = eligible & (time - worked <= _END_TOLERANCE * step_ns)
        works &= (calls.lane_begin[lane] < worked) & (time < calls.lane_end[lane])
        links.release(rows[works], np.full(works.sum(), lane), worked[works], (time - worked)[works])
