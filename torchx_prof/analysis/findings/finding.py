"""A reason why the job is slow, and the words that all reasons share."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec import Struct

from torchx_prof.analysis.steps import median
from torchx_prof.analysis.units import duration, number_list, percent

if TYPE_CHECKING:
    from torchx_prof.analysis.job.model import JobSummary


class Finding(Struct):
    kind: str
    text: str
    advice: str
    lost_ns_per_step: int  # in the whole trace, if it has no step marks
    ranks: list[int]
    evidence: dict[str, float | str | None]


class LostTime:
    """Some ranks lose `lost_ns` in each step."""

    def __init__(self, job: JobSummary, ranks: list[int], lost_ns: int) -> None:
        self._job = job
        self._ranks = sorted(ranks)
        self._lost_ns = lost_ns
        self._step_ns = median(job.rank_step_ns[rank] for rank in ranks)
        self.window = job.first_steady_window(ranks[0])
        self.per_step = " a step" if job.marked else " in all"
        self.amount = f"{duration(lost_ns)}{self.per_step} ({percent(lost_ns, self._step_ns)})"
        self.where = "" if len(ranks) == len(job.ranks) else f" on {number_list('rank', ranks)}"

    def typical(self, cost: str) -> int:
        return median(getattr(self._job.costs[rank], cost) for rank in self._ranks)

    def finding(self, kind: str, text: str, advice: str, **evidence: float | str | None) -> Finding:
        return Finding(kind, text, advice, self._lost_ns, self._ranks, {"step_ns": self._step_ns, **evidence})
