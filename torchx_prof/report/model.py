"""What is known about one job. It knows no renderer."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from torchx_prof.analysis.findings.diagnose import find_findings
from torchx_prof.analysis.job.clocks import Clocks
from torchx_prof.analysis.job.matching import match_collectives
from torchx_prof.analysis.job.model import JobSummary, Rank, median_cost
from torchx_prof.analysis.job.stragglers import find_stragglers, waits_per_step
from torchx_prof.analysis.job.tables import JobAverage, job_averages, rank_entries
from torchx_prof.errors import BadInput
from torchx_prof.report import wording
from torchx_prof.summary.model import StepCost, WindowSummary

BREAKDOWN = {
    "compute_ns": "compute",
    "exposed_comm_ns": "exposed communication",
    "exposed_memory_ns": "exposed copies",
    "idle_ns": "idle",
}


@dataclass
class LoadedJob:
    """What was read from a run folder or from trace files."""

    name: str
    ranks: list[Rank]
    # The files that hold each window's events. A summary holds none.
    sources: dict[WindowSummary, list[Path]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    tensor_files: list[Path] = field(default_factory=list)
    attempt: int | None = None
    running: bool = False


class ReportModel:
    def __init__(self, loaded: LoadedJob) -> None:
        self.loaded = loaded
        self.name = loaded.name
        self.job = job = JobSummary(loaded.ranks)
        self._matches = match_collectives(job)
        self.waits = waits_per_step(job, self._matches)
        self.ranks = [entry for rank in job.ranks for entry in rank_entries(job, rank)]
        self.stragglers = find_stragglers(job, self.waits)
        self.findings = find_findings(job, self.stragglers, self.waits)
        self.tensor_stats, tensor_notes = _tensor_stats(loaded.tensor_files)
        limits = wording.limits(job, self.waits, loaded.running)
        self.notes = [*loaded.notes, *limits, *wording.rank_notes(job), *tensor_notes]

    @property
    def complete(self) -> bool:
        """Whether every rank that was to be profiled has whole traces."""
        return all(rank.status in ("complete", "not_profiled") for rank in self.ranks)

    @property
    def step_ns(self) -> int | None:
        """The median over ranks of each rank's median step; None without step marks."""
        return self.job.step_ns if self.job.marked else None

    @cached_property
    def typical_step(self) -> StepCost:
        return median_cost(self.job.costs.values())

    @cached_property
    def averages(self) -> dict[str, list[JobAverage]]:
        return job_averages(self.ranks)

    @cached_property
    def clocks(self) -> Clocks:
        return Clocks(self.job, self._matches)

    @cached_property
    def steps_used(self) -> list[int]:
        return sorted({number for number, _ in self.job.ranks_of_step if number is not None})

    @cached_property
    def steps_left_out(self) -> list[int]:
        keys = self.job.distorted - self.job.ranks_of_step.keys()
        return sorted({number for number, _ in keys if number is not None})

    @property
    def verdict(self) -> str:
        if self.findings:
            return self.findings[0].text
        host_rows = [] if self.job.has_gpu else [*self.averages["operators"], *self.averages["ranges"]]
        return wording.without_findings(self.job, self.typical_step, host_rows, self.loaded.running)

    @property
    def scope(self) -> str:
        """What the figures rest on."""
        return wording.scope(self.job, self.steps_used, self.steps_left_out)

    def problems(self) -> list[str]:
        """Ranks that are not complete, with those that share a reason on one line."""
        return wording.problems(self.job)


def _tensor_stats(files: list[Path]) -> tuple[list[dict[str, Any]], list[str]]:
    if not files:
        return [], []
    from torchx_prof.rundir.tensor_stats import merge_files

    try:
        return merge_files(files), []
    except BadInput:
        pass
    readable, notes = [], []
    for file in files:
        try:
            merge_files([file])
            readable.append(file)
        except BadInput as error:
            notes.append(str(error))
    return merge_files(readable), notes
