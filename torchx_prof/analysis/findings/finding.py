"""A reason why the job is slow, and the words that all reasons share."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from msgspec import Struct

from torchx_prof.analysis.blame.where import Located, Where, locate_time
from torchx_prof.analysis.job.rank_step import place_times
from torchx_prof.analysis.steps import median
from torchx_prof.analysis.units import duration, number_list, percent

if TYPE_CHECKING:
    from torchx_prof.analysis.blame.analysis import JobAnalysis
    from torchx_prof.analysis.job.model import JobSummary

Evidence = float | str | list[int] | None
_MAX_PLACED_RANKS = 8


class Finding(Struct):
    kind: str
    text: str
    advice: str
    lost_ns_per_step: int  # in the whole trace, if it has no step marks
    ranks: list[int]
    evidence: dict[str, Evidence]
    saves_ns_per_step: int | None = None  # with this finding alone mended
    assumes: str | None = None  # what mended means
    where: Where = Where()

    @property
    def worth_ns(self) -> int:
        """The saving, or where that is unknown the time lost."""
        return self.lost_ns_per_step if self.saves_ns_per_step is None else self.saves_ns_per_step


class LostTime:
    """Some ranks lose `lost_ns` in each step. `cause` is the name under which summaries place such time."""

    def __init__(self, job: JobSummary, ranks: list[int], lost_ns: int, cause: str | None = None) -> None:
        self._job = job
        self.ranks = sorted(ranks)
        self.lost_ns = lost_ns
        self._step_ns = median(job.rank_step_ns[rank] for rank in ranks)
        self.window = job.first_steady_window(ranks[0])
        self.per_step = " a step" if job.marked else " in all"
        self.amount = f"{duration(lost_ns)}{self.per_step} ({percent(lost_ns, self._step_ns)})"
        self.on_ranks = "" if len(ranks) == len(job.ranks) else f" on {number_list('rank', ranks)}"
        self.located = Located()
        if cause is not None:
            steps = job.steps_of(self.ranks[:: len(ranks) // _MAX_PLACED_RANKS + 1])
            self.located = locate_time(place_times(steps, cause), lost_ns)

    @property
    def place(self) -> str:
        return self.located.clause(self.lost_ns)

    def typical(self, cost: str) -> int:
        return median(getattr(self._job.costs[rank], cost) for rank in self.ranks)

    def finding(
        self, kind: str, text: str, advice: str, saves: int | None, assumes: str, **evidence: Evidence
    ) -> Finding:
        evidence = {"step_ns": self._step_ns, **evidence}
        mended = None if saves is None else assumes
        return Finding(
            kind, text, advice, self.lost_ns, self.ranks, evidence, saves, mended, self.located.where
        )


def costly(
    job: JobSummary, lost_ns: Mapping[int, int], share: float, cause: str | None
) -> Iterator[LostTime]:
    """Yields once, if any rank loses that share of its step."""
    ranks = [rank for rank, time in lost_ns.items() if time > 0 and time >= share * job.rank_step_ns[rank]]
    if ranks:
        yield LostTime(job, ranks, median(lost_ns[rank] for rank in ranks), cause)


def saving_without(
    analysis: JobAnalysis, lost: LostTime, lost_ns: Mapping[int, int], first: bool = False
) -> int | None:
    """If every rank gained its `lost_ns`."""
    if not analysis.peers.linked and len(lost.ranks) < len(analysis.job.steady):
        # The other ranks' waits for these pass for work of their own, which no replay would shorten.
        return None
    return analysis.replay.saving(analysis.replay.shortened(lost_ns, "start" if first else "stalls"))


def within_the_hosts_pace(job: JobSummary, saving: int | None) -> int | None:
    """Where the host runs ahead, a faster GPU gains only until it has caught up."""
    marks = median(job.per_rank(lambda step: step.span.duration_ns).values())
    if saving is None or marks >= 0.95 * job.step_ns:
        return saving
    calls = job.first_steady_window(next(iter(job.steady))).averages.get("cuda_calls", [])
    # A call that takes longer than its fastest may have been held up by the GPU.
    held_up = sum((row.per_step_ns or 0) * (row.mean_ns - row.min_ns) // max(row.mean_ns, 1) for row in calls)
    return min(saving, job.step_ns - marks + held_up)
