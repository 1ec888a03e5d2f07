"""Names the ranks that the others wait for.

A straggler steadily works longer than its peers, and the replay shows that the step would be shorter if it
did not. A rank that is late only because it waited elsewhere does no more work, and so is never named.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from msgspec import Struct, structs

from torchx_prof.analysis.blame.where import Located, locate_time
from torchx_prof.analysis.job.rank_step import RankStep, extra_times
from torchx_prof.analysis.steps import median

if TYPE_CHECKING:
    from torchx_prof.analysis.blame.peers import Peers
    from torchx_prof.analysis.job.model import JobSummary
    from torchx_prof.analysis.replay.what_if import Replay
    from torchx_prof.traces.model import Column

MIN_STEPS = 2
MIN_SHARE_OF_STEPS_LATE = 0.8
_MIN_DELAY_NS = 500_000
_MIN_SHARE_OF_STEP = 0.05
# Work on the host varies more from step to step than kernels do.
_MIN_SHARE_WITHOUT_GPU = 0.15
# A range or a cause must explain this much of the delay to be named.
_MIN_EXPLAINED = 0.4
# The replay must save this much of the least delay that counts.
_MIN_SAVED = 0.4
# Standard errors of a delay, beyond what the latest of that many healthy ranks would have.
_STANDARD_ERRORS = 3.0
_MAX_PEERS = 8
_MAX_REPLAYS = 8
_PASSES = 3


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
    source: str | None = None


@dataclass
class LateRanks:
    """Stragglers with one cause in one place, the latest first."""

    members: list[Straggler]
    located: Located
    saves_ns: int | None = None


@dataclass
class _Suspect:
    straggler: Straggler
    peers: list[int]  # those of its peers that are not late themselves
    least_ns: float
    located: Located


def find_stragglers(job: JobSummary, peers: Peers, replay: Replay) -> list[LateRanks]:
    suspects = [suspect for ranks in peers.sets for suspect in _suspects(job, ranks, peers.basis)]
    if peers.basis == "input":
        return [_late_ranks(alike, None) for alike in _by_cause(suspects)]
    if not replay.works:
        return []

    def mended(chosen: list[_Suspect]) -> Column:
        by_peers: dict[int, tuple[list[int], list[int]]] = {}
        for suspect in chosen:
            by_peers.setdefault(id(suspect.peers), ([], suspect.peers))[0].append(suspect.straggler.rank)
        return replay.like_peers(list(by_peers.values()))

    # A later rank can hide another, so each is tried with all the others mended.
    trials = [[suspect] for suspect in suspects] if len(suspects) <= _MAX_REPLAYS else _by_cause(suspects)
    if len(trials) > _MAX_REPLAYS:
        trials = [suspects]
    guilty, all_mended = [], mended(suspects)
    for trial in trials:
        tried = {suspect.straggler.rank for suspect in trial}
        others = mended([suspect for suspect in suspects if suspect.straggler.rank not in tried])
        if (held_up := replay.saving(all_mended, before=others) or 0) >= _MIN_SAVED * trial[0].least_ns:
            guilty += trial
            for suspect in trial:
                suspect.straggler.delay_ns_per_step = min(suspect.straggler.delay_ns_per_step, held_up)
    found = _by_cause(guilty)
    return [
        _late_ranks(alike, replay.saving(mended(alike)) if number < _MAX_REPLAYS else None)
        for number, alike in enumerate(found)
    ]


def _by_cause(suspects: list[_Suspect]) -> list[list[_Suspect]]:
    alike: dict[tuple[str | None, ...], list[_Suspect]] = defaultdict(list)
    for suspect in sorted(suspects, key=lambda s: (-s.straggler.delay_ns_per_step, s.straggler.rank)):
        one = suspect.straggler
        # A slow GPU is slow everywhere, and the place that stands out most differs by chance.
        place = () if one.cause == "gpu" else (one.range, one.before_range, one.source)
        alike[(one.cause, *place)].append(suspect)
    return list(alike.values())


def _late_ranks(alike: list[_Suspect], saves_ns: int | None) -> LateRanks:
    return LateRanks([suspect.straggler for suspect in alike], alike[0].located, saves_ns)


def _suspects(job: JobSummary, ranks: list[int], basis: str) -> Iterator[_Suspect]:
    # Without collectives a rank that waits looks like one that is slow, except while it loads data.
    work = job.table(
        ranks, (lambda step: step.cost.input_ns) if basis == "input" else lambda step: step.own_ns
    )
    if min(work.shape) < MIN_STEPS:
        return
    share = _MIN_SHARE_OF_STEP if job.has_gpu else _MIN_SHARE_WITHOUT_GPU
    least = np.maximum(_MIN_DELAY_NS, share * np.array([job.rank_step_ns[rank] for rank in ranks]))
    late = np.zeros(len(ranks), bool)
    # The latest ranks raise the others' yardstick, so they are taken out of it, and the rest compared again.
    for _ in range(_PASSES):
        excess = _excess(work, late)
        found = late | steadily_over(excess, least)
        if (found == late).all() or found.all():
            break
        late = found
    excess = _excess(work, late)
    hosts = {rank.rank: rank.host for rank in job.ranks} if late.any() else {}
    punctual = [rank for rank, is_late in zip(ranks, late, strict=True) if not is_late]
    for row in np.flatnonzero(late).tolist():
        delays = excess[row][~np.isnan(excess[row])]
        delay = median(delays.tolist())
        steps_late = int((delays >= max(least[row], delay) / 2).sum())
        straggler = Straggler(ranks[row], delay, hosts[ranks[row]], steps_late, len(delays), basis)
        located = _explain(straggler, job, punctual[:: len(punctual) // _MAX_PEERS + 1])
        yield _Suspect(straggler, punctual, least[row], located)


def _excess(work: Column, late: Column) -> Column:
    """Each rank's work beyond the median of the others that are not late. NaN where either is unknown."""
    excess = np.full(work.shape, np.nan)
    for step, column in enumerate(work.T):
        usual = ~late & ~np.isnan(column)
        if usual.any():
            excess[late, step] = column[late] - np.median(column[usual])
        if usual.sum() > 1:
            excess[usual, step] = column[usual] - median_of_others(column[usual])
        elif usual.any():
            excess[usual, step] = 0
    return excess


def steadily_over(excess: Column, least: Column | float) -> Column:
    """For each row, whether it is at least that much in most steps, and by more than chance would give."""
    count = (~np.isnan(excess)).sum(axis=1)
    ordered, rows = np.sort(excess, axis=1), np.arange(len(excess))
    usual = (ordered[rows, (count - 1) // 2] + ordered[rows, count // 2]) / 2
    late = (excess >= (np.maximum(least, usual) / 2)[:, None]).sum(axis=1)
    # The changes from step to step measure the jitter, whatever each row's own level is.
    changes = np.abs(np.diff(excess, axis=1))
    jitter = np.median(changes[~np.isnan(changes)]) / 0.954 if not np.isnan(changes).all() else 0.0
    chance = (
        (_STANDARD_ERRORS + math.sqrt(2 * math.log(len(excess)))) * jitter / np.sqrt(np.maximum(count, 1))
    )
    return (usual >= np.maximum(least, chance)) & (
        late >= np.maximum(MIN_STEPS, MIN_SHARE_OF_STEPS_LATE * count)
    )


def median_of_others(values: Column) -> Column:
    ordered, count = np.sort(values), len(values)
    middles = [
        np.where(values <= ordered[m], ordered[m + 1], ordered[m])
        for m in ((count - 2) // 2, (count - 1) // 2)
    ]
    return (middles[0] + middles[1]) // 2


def _explain(straggler: Straggler, job: JobSummary, peers: list[int]) -> Located:
    def typical(rank: int, figure: Callable[[RankStep], int]) -> int:
        return median(map(figure, job.steady[rank].values()))

    def excess(figure: Callable[[RankStep], int]) -> int:
        return typical(straggler.rank, figure) - median(typical(peer, figure) for peer in peers)

    delay, own_steps = straggler.delay_ns_per_step, job.steps_of([straggler.rank])
    enough = _MIN_EXPLAINED * delay
    located = locate_time(extra_times(own_steps, job.steps_of(peers)), delay)
    if located.ns < enough:
        located = Located()
    straggler.source = located.where.source
    if (longer := excess(lambda step: step.cost.compute_ns)) >= enough:
        straggler.cause, straggler.place_ns_per_step = "gpu", longer
        return located
    if (longer := excess(lambda step: step.cost.input_ns)) >= enough:
        straggler.cause, straggler.place_ns_per_step = "input", longer
    candidates = []
    for kind in ("range", "before_range"):
        for name in {name for step in own_steps for name in getattr(step.window, f"{kind}_ns")}:
            figure = _time_in(f"{kind}_ns", name)
            if (own := typical(straggler.rank, figure)) >= enough and (longer := excess(figure)) >= enough:
                candidates.append((own, kind, name, longer))
    if located.where.range is not None:
        # The ranges' totals hold waits too, so they only make the samples' figure exact.
        exact = (ns for _, kind, name, ns in candidates if (kind, name) == ("range", located.where.range))
        candidates = [
            (0, "range", located.where.range, next(exact, straggler.place_ns_per_step or located.ns))
        ]
    if candidates:
        most = max(longer for *_, longer in candidates)
        # The ranges around the slow one are longer by as much, so take the shortest of them.
        _, kind, name, longer = min(candidate for candidate in candidates if candidate[3] >= 0.8 * most)
        setattr(straggler, kind, name)
        straggler.cause, straggler.place_ns_per_step = straggler.cause or "host", longer
    elif located.words:
        straggler.cause, straggler.place_ns_per_step = straggler.cause or "host", located.ns
    return Located(structs.replace(located.where, range=straggler.range), located.ns)


def _time_in(table: str, name: str) -> Callable[[RankStep], int]:
    def figure(step: RankStep) -> int:
        times = getattr(step.window, table).get(name)
        return times[step.position] if times else 0

    return figure
