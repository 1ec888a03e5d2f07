"""Names the ranks that the others wait for.

Ranks leave a collective together, so the one that came last spends the least time in it. That compares
lengths only, and needs no common clock. A straggler waits less per step than the ranks linked to it; a rank
that is late only because it waited elsewhere does not.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from msgspec import Struct

from torchx_prof.analysis.intervals import sum_by
from torchx_prof.analysis.job.matching import Match, linked_groups
from torchx_prof.analysis.steps import median

if TYPE_CHECKING:
    from torchx_prof.analysis.job.model import JobSummary, RankStep, StepKey
    from torchx_prof.traces.model import Column

MIN_STEPS = 2
_MIN_DELAY_NS = 500_000
_MIN_SHARE_OF_STEP = 0.05
# Work on the host varies more from step to step than kernels do.
_MIN_SHARE_WITHOUT_GPU = 0.15
_MIN_SHARE_OF_STEPS_LATE = 0.8
# A range or a cause must explain this much of the delay to be named.
_MIN_EXPLAINED = 0.4
_MAX_PEERS = 32

Waits = dict["StepKey", list[dict[int, int]]]


class Straggler(Struct):
    rank: int
    delay_ns_per_step: int
    host: str | None
    steps_late: int
    steps_compared: int
    basis: str  # `collectives`, or `input` where the traces show none
    cause: str | None = None  # `input`, `host` or `gpu`
    range: str | None = None
    before_range: str | None = None  # where the time passed outside every range
    place_ns_per_step: int | None = None  # how much longer than on the other ranks


def waits_per_step(job: JobSummary, matches: list[Match]) -> Waits:
    """For each steady step and each set of linked ranks, how long each rank waited for others."""
    by_step: dict[StepKey, list[Match]] = defaultdict(list)
    for match in matches:
        if match.step in job.ranks_of_step and match.step[0] is not None:
            by_step[match.step].append(match)
    waits: Waits = {}
    for key, same_step in by_step.items():
        waited = _time_waited(same_step)
        groups = linked_groups([match.ranks for match in same_step])
        present = job.ranks_of_step[key]
        waits[key] = [{rank: int(waited[rank]) for rank in group if rank in present} for group in groups]
    return waits


def waits_by_rank(waits: Waits) -> dict[StepKey, dict[int, int]]:
    return {
        key: {rank: ns for group in groups for rank, ns in group.items()} for key, groups in waits.items()
    }


def _time_waited(matches: list[Match]) -> dict[int, int]:
    """Waits on several streams at once count once."""
    rank = np.concatenate([np.repeat(match.ranks, match.start.shape[1]) for match in matches])
    start = np.concatenate([match.start.ravel() for match in matches])
    wait = np.concatenate([_waits(match.duration).ravel() for match in matches])
    order = np.lexsort((start, rank))
    ranks, first, row = np.unique(rank[order], return_index=True, return_inverse=True)
    # Lay the ranks end to end, so that one running maximum serves them all.
    start = start[order] - start[order][first][row]
    start += row * (start.max() + wait.max() + 1)
    reached = np.maximum.accumulate(start + wait[order])
    new = reached - np.maximum(start, np.concatenate([[0], reached[:-1]]))
    return dict(zip(ranks.tolist(), sum_by(row, new, len(ranks)).tolist(), strict=True))


def _waits(duration: Column) -> Column:
    transfer = duration.min(axis=0)
    waits = duration - transfer
    # Ranks leave a ring a part of the transfer apart. Beside a far longer wait, such a difference is noise.
    longest = waits.max(axis=0)
    return waits * ((2 * longest > transfer) | (4 * longest > longest.max()))


def median_of_others(values: Column) -> Column:
    ordered, count = np.sort(values), len(values)
    middles = [
        np.where(values <= ordered[m], ordered[m + 1], ordered[m])
        for m in ((count - 2) // 2, (count - 1) // 2)
    ]
    return (middles[0] + middles[1]) // 2


def find_stragglers(job: JobSummary, waits: Waits) -> list[Straggler]:
    basis = "collectives"
    if not waits:
        # Without collectives a rank that waits looks like one that is slow, except while it loads data.
        basis = "input"
        waits = {
            key: [{r: -s.cost.input_ns for r, s in steps.items()}] for key, steps in job.ranks_of_step.items()
        }
    delays: dict[int, list[int]] = defaultdict(list)
    peers: dict[int, dict[int, int]] = {}
    for group in (group for groups in waits.values() for group in groups if len(group) > 1):
        waited = np.array(list(group.values()))
        for rank, delay in zip(group, (median_of_others(waited) - waited).tolist(), strict=True):
            delays[rank].append(delay)
            peers[rank] = group
    hosts = {rank.rank: rank.host for rank in job.ranks}
    share = _MIN_SHARE_OF_STEP if job.has_gpu else _MIN_SHARE_WITHOUT_GPU
    found = []
    for rank, per_step in delays.items():
        delay, least = median(per_step), max(_MIN_DELAY_NS, share * job.rank_step_ns[rank])
        late = sum(value >= max(least, delay) / 2 for value in per_step)
        if delay >= least and late >= max(MIN_STEPS, _MIN_SHARE_OF_STEPS_LATE * len(per_step)):
            found.append(Straggler(rank, delay, hosts[rank], late, len(per_step), basis))
    named = {straggler.rank for straggler in found}
    for straggler in found:
        others = [rank for rank in peers[straggler.rank] if rank not in named]
        _explain(straggler, job, others[:: len(others) // _MAX_PEERS + 1])
    return sorted(found, key=lambda straggler: (-straggler.delay_ns_per_step, straggler.rank))


def _explain(straggler: Straggler, job: JobSummary, peers: list[int]) -> None:
    def typical(rank: int, figure: Callable[[RankStep], int]) -> int:
        return median(map(figure, job.steady[rank].values()))

    def excess(figure: Callable[[RankStep], int]) -> int:
        return typical(straggler.rank, figure) - median(typical(peer, figure) for peer in peers)

    enough = _MIN_EXPLAINED * straggler.delay_ns_per_step
    if (longer := excess(lambda step: step.cost.compute_ns)) >= enough:
        straggler.cause, straggler.place_ns_per_step = "gpu", longer
        return
    if (longer := excess(lambda step: step.cost.input_ns)) >= enough:
        straggler.cause, straggler.place_ns_per_step = "input", longer
    windows = {step.window for step in job.steady[straggler.rank].values()}
    candidates = []
    for kind in ("range", "before_range"):
        for name in {name for window in windows for name in getattr(window, f"{kind}_ns")}:
            figure = _time_in(f"{kind}_ns", name)
            if (own := typical(straggler.rank, figure)) >= enough and (longer := excess(figure)) >= enough:
                candidates.append((own, kind, name, longer))
    if candidates:
        most = max(longer for *_, longer in candidates)
        # The ranges around the slow one are longer by as much, so take the shortest of them.
        _, kind, name, longer = min(candidate for candidate in candidates if candidate[3] >= 0.8 * most)
        setattr(straggler, kind, name)
        straggler.cause, straggler.place_ns_per_step = straggler.cause or "host", longer


def _time_in(table: str, name: str) -> Callable[[RankStep], int]:
    def figure(step: RankStep) -> int:
        times = getattr(step.window, table).get(name)
        return times[step.position] if times else 0

    return figure
