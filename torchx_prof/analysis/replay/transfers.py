"""Matches sends with receives: by their peers, or by their times where the trace names none."""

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

# A call that takes more than twice its transfer, and this much, has waited for its peer.
_SLACK_NS = 50_000
# As shares of the step: how far apart the two ends of a transfer can seem, and the shortest wait that is
# put down to a neighbour whose send the trace does not show.
_END_TOLERANCE, _LEAST_WAIT = 0.003, 0.01


def peers_of(calls: CallTable) -> list[int | None]:
    """For each series, the global rank that it sends to or receives from."""
    members: dict[str, set[int]] = defaultdict(set)
    highest: dict[str, int] = defaultdict(int)
    owners = calls.lane_rank[calls.series_lane].tolist()
    for series, rank in zip(calls.series, owners, strict=True):
        members[series.group].add(rank)
        highest[series.group] = max(highest[series.group], series.peer_in_group or 0)
    # A group counts its members in the order of their ranks, so all of them must be here.
    ordered = {
        group: sorted(ranks) for group, ranks in members.items() if group and highest[group] < len(ranks)
    }
    peers = [
        ordered[s.group][s.peer_in_group] if s.peer_in_group is not None and s.group in ordered else s.peer
        for s in calls.series
    ]
    return [None if peer == rank else peer for peer, rank in zip(peers, owners, strict=True)]


def pair_transfers(calls: CallTable, links: Links, peers: list[int | None]) -> None:
    """Between two ranks of a group, the nth send of a step is the nth receive."""
    ends: dict[tuple[int, str, int, int], dict[str, int]] = defaultdict(dict)
    for number, (series, peer) in enumerate(zip(calls.series, peers, strict=True)):
        if peer is not None and series.operation in ("send", "recv"):
            lane = calls.series_lane[number]
            way = (calls.lanes[lane].rank, peer)[:: 1 if series.operation == "send" else -1]
            ends[calls.lane_step[lane], series.group, way[0], way[1]][series.operation] = number
    pairs = [(calls.rows(both["send"]), calls.rows(both["recv"])) for both in ends.values() if len(both) == 2]
    if not (pairs := [(send, receive) for send, receive in pairs if len(send) == len(receive)]):
        return
    send, receive = (np.concatenate(side) for side in zip(*pairs, strict=True))
    links.meet(np.concatenate([send, receive]), np.tile(np.arange(len(send)), 2))

    # The shorter side may also have lasted longer than the transfer: if it ran beside other work, its end
    # was noticed late, and in a batch it waited for the others. The fastest equal message bounds it.
    _, same_end, count = np.unique(calls.end, return_inverse=True, return_counts=True)
    exact = (2 * calls.blocked >= calls.duration) & (count[same_end] == 1)
    step_and_size = np.stack([calls.lane_step[calls.lane[send]], calls.column("bytes")[send]], axis=1)
    kind = np.unique(step_and_size, axis=0, return_inverse=True)[1].ravel()
    fastest = np.full(kind.max() + 1, 2**62)
    np.minimum.at(fastest, kind, links.transfer[send])
    both_exact = exact[send] & exact[receive]
    transfer = np.where(both_exact, links.transfer[send], np.minimum(links.transfer[send], 2 * fastest[kind]))
    links.transfer[send] = links.transfer[receive] = transfer

    # A short send may have gone into a buffer, long before its receive.
    links.waits[send] = calls.blocked[send] > 2 * transfer + _SLACK_NS
    apart = ~both_exact | ~(links.waits[send] | (calls.duration[receive] > 2 * transfer + _SLACK_NS))
    links.together[send[apart]] = links.together[receive[apart]] = -1


def unpaired_transfers(calls: CallTable) -> Column:
    """The rows of the sends and receives that state no peer."""
    unpaired = np.array([s.peer is None and s.peer_in_group is None for s in calls.series], bool)
    return np.flatnonzero(calls.of_operations(*POINT_TO_POINT) & np.repeat(unpaired, calls.series_size))


def infer_transfers(
    calls: CallTable, links: Links, rows: Column, stages: dict[int, int], shift: Column
) -> Column:
    """In a pipeline such calls talk to a neighbouring stage. Returns which of them surely do."""
    certain = np.zeros(len(calls), bool)
    rows = rows[np.lexsort((calls.start[rows], calls.lane[rows]))]
    lanes, first = np.unique(calls.lane[rows], return_index=True)
    rows_of = dict(zip(lanes.tolist(), np.split(rows, first[1:]), strict=True))
    lane_of = {(lane.key, lane.rank): number for number, lane in enumerate(calls.lanes)}
    neighbours, is_send = _neighbours(stages), calls.of_operations("send")
    for number, own in rows_of.items():
        lane = calls.lanes[number]
        beside = [lane_of.get((lane.key, rank), -1) for rank in neighbours.get(lane.rank, ())]
        if beside := [other for other in beside if other in rows_of]:
            theirs = np.concatenate([rows_of[other] for other in beside])
            distance = _release_by_calls(calls, links, own, theirs, is_send, shift)
            certain[own] = distance <= CLOCK_ERROR_NS // 2
            _release_by_work(
                calls, links, own[(links.releaser[own] < 0) & ~is_send[own]], beside, own[0], shift
            )
    return certain


def _neighbours(stages: dict[int, int]) -> dict[int, list[int]]:
    """Earlier stage first. The ranks of each stage are taken to be in the order of their pipelines."""
    members: dict[int, list[int]] = defaultdict(list)
    for rank in sorted(stages):
        members[stages[rank]].append(rank)
    return {
        rank: [members[n][place] for n in (stage - 1, stage + 1) if place < len(members.get(n, ()))]
        for stage, ranks in members.items()
        for place, rank in enumerate(ranks)
    }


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
    rows = rows[calls.blocked[rows] >= _LEAST_WAIT * calls.lanes[beside[0]].step.duration_ns]
    before_end = calls.end[rows] + shift[calls.lane[rows]] - 1
    # Later choices win: the busier neighbour, and for a stage's first input the earlier stage.
    choices = [(lane, np.ones(len(rows), bool)) for lane in sorted(beside, key=calls.lane_own.__getitem__)]
    for lane, eligible in [*choices, (beside[0], rows == first_call)]:
        time = before_end - shift[lane]
        works = eligible & (locate(calls.waits.start, calls.waits.end, time) < 0)
        works &= (calls.lane_begin[lane] <= time) & (time < calls.lane_end[lane])
        links.release(rows[works], np.full(works.sum(), lane), time[works], np.zeros(works.sum(), np.int64))
