"""What is known about one job. It knows no renderer."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import Struct, structs

from torchx_prof.analysis.bandwidth.table import CollectiveEntry, collective_table
from torchx_prof.analysis.blame.analysis import JobAnalysis
from torchx_prof.analysis.blame.stragglers import Straggler
from torchx_prof.analysis.compute.utilisation import Compute, compute_of
from torchx_prof.analysis.findings.diagnose import find_findings, ranked
from torchx_prof.analysis.findings.finding import Finding
from torchx_prof.analysis.findings.odd_steps import differing_windows, slowdown
from torchx_prof.analysis.job.averages import JobAverage, job_averages
from torchx_prof.analysis.job.memory import FullestRank, fullest_rank
from torchx_prof.analysis.job.model import JobSummary, Rank, median_cost
from torchx_prof.analysis.job.rank_step import StepKey
from torchx_prof.analysis.job.tables import RankEntry, mean_phases, rank_entries
from torchx_prof.analysis.replay.clocks import Clocks
from torchx_prof.errors import BadInput
from torchx_prof.report import wording
from torchx_prof.rundir.headline import Headline
from torchx_prof.summary.model import StepCost, WindowSummary

# Most reports on trace files have no step log and no hang, and should not wait for that code to load.
if TYPE_CHECKING:
    from torchx_prof.analysis.findings.endings import FirstFailure, Pause
    from torchx_prof.analysis.history.analysis import HistoryEntry
    from torchx_prof.analysis.history.digest import Digest
    from torchx_prof.analysis.history.model import History
    from torchx_prof.rundir.facts import RunFacts
    from torchx_prof.rundir.hangs import Hang

BREAKDOWN = {
    "compute_ns": "compute",
    "exposed_comm_ns": "exposed communication",
    "exposed_memory_ns": "exposed copies",
    "idle_ns": "idle",
}
_MANY_RANKS = 1024


class StepLog(NamedTuple):
    history: History | None = None  # None where no step was logged
    notes: Sequence[str] = ()  # on what could not be read
    digests: Mapping[bool, Digest] | None = None  # where the history has dropped its tables


@dataclass
class LoadedJob:
    """What was read from a run folder or from trace files."""

    name: str
    ranks: list[Rank]
    # The files that hold each window's events. A summary holds none.
    sources: dict[WindowSummary, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    tensor_files: list[Path] = field(default_factory=list)
    attempt: int | None = None
    running: bool = False
    step_log: Callable[[], StepLog] = StepLog  # waits, if another process is still reading it
    whole_run: bool = True  # and not one window that was chosen
    hang: Hang | None = None
    failure: FirstFailure | None = None
    failed_first: bool = False  # so the hang, if any, follows from the failure
    pauses: list[Pause] = field(default_factory=list)  # those that were taken for hangs while they lasted
    dump_count: int = 0  # of Flight Recorders
    attempt_notes: list[str] = field(default_factory=list)  # on the choice of it
    model_flops: float | None = None
    peak_tflops: float | None = None
    facts: RunFacts | None = None  # None for loose files
    # For going back to the traces: the paths as they were given, and how they were read.
    paths: list[str] = field(default_factory=list)
    nsys: str | None = None
    comm_kernels: re.Pattern[str] | None = None
    step_range: re.Pattern[str] | None = None
    window: int | None = None

    @property
    def history(self) -> History | None:
        return self.step_log().history


class WindowEntry(Struct):
    index: int
    steps: list[int]
    origin: str
    step_ns: int | None
    mean_step_ns: int | None
    verdict: str


class ReportModel:
    def __init__(self, loaded: LoadedJob) -> None:
        self.loaded = loaded
        self.name = loaded.name
        self.job = job = JobSummary(loaded.ranks)
        if loaded.step_log is not StepLog and len(job.ranks) > _MANY_RANKS:
            # Work that takes little memory fills the wait for the log, whose reader takes much.
            _ = self.averages, self.typical_step, self.phases, self.step_ns, self.mean_step_ns, self.compute
        log = loaded.step_log()
        self.analysis = JobAnalysis(job)
        indices = sorted({window.index for window in job.windows})
        self._windows = {index: job.only_window(index) if indices[1:] else job for index in indices}
        self._parts: dict[int, ReportModel] = {}
        self.tensor_stats, tensor_notes = _tensor_stats(loaded.tensor_files)
        limits = wording.limits(self.analysis, loaded.running)
        if differing := differing_windows(self._windows):
            # Figures over both would describe a job that never ran.
            slow, fast = differing
            part = self._part(slow)
            self.stragglers: list[Straggler] = part.stragglers
            found = [structs.replace(f, text=f"Window {slow}: {f.text}") for f in part.findings]
            self.findings: list[Finding] = ranked(
                [slowdown(part.analysis, self._windows[fast], slow, fast), *found]
            )
        else:
            self.stragglers = self.analysis.stragglers
            self.findings = find_findings(self.analysis)
        self.notes = [*loaded.attempt_notes, *log.notes, *loaded.notes]
        self.notes += [*limits, *wording.rank_notes(job), *tensor_notes]
        self.history: HistoryEntry | None = None
        if log.history is not None:
            from torchx_prof.analysis.history.analysis import HistoryAnalysis, SavedWindow

            saved = [
                SavedWindow(i, _steps_of(job), job.windows[0].origin) for i, job in self._windows.items()
            ]
            logged = HistoryAnalysis(log.history, saved, log.digests)
            self.history = logged.entry
            self.findings = logged.with_findings(self.findings, loaded.whole_run)
            self.notes += logged.notes
        self.hang, self.failure, self.pauses = loaded.hang, loaded.failure, loaded.pauses
        self._slowness = self.findings
        if self.hang or self.failure:
            self.findings = [*self._endings(), *self.findings]
        self.notes[:0] = wording.of_pauses(self.pauses)

    def _endings(self) -> list[Finding]:
        from torchx_prof.analysis.findings.endings import failure_finding, hang_finding

        endings = [hang_finding(self.hang)] if self.hang else []
        if self.failure is not None:
            endings.insert(0 if self.loaded.failed_first else 1, failure_finding(self.failure))
        return endings

    def _part(self, index: int) -> ReportModel:
        """The report on one window."""
        if len(self._windows) == 1:
            return self
        if index not in self._parts:
            self._parts[index] = ReportModel(LoadedJob(self.name, self._windows[index].ranks))
        return self._parts[index]

    @cached_property
    def ranks(self) -> list[RankEntry]:
        return [entry for rank in self.job.ranks for entry in rank_entries(self.job, rank)]

    @cached_property
    def waits(self) -> dict[StepKey, list[dict[int, int]]]:
        """For each replayed step and each set of linked ranks, how long each rank waited for the others."""
        return {
            key: [
                {rank: waited[rank] for rank in ranks if rank in waited}
                for ranks in self.analysis.peers.linked
            ]
            for key, waited in self.analysis.all_waits.items()
        }

    @cached_property
    def windows(self) -> list[WindowEntry]:
        entries = []
        for index, job in self._windows.items():
            steps, part = _steps_of(job), self._part(index)
            # That of a large job holds much memory.
            self._parts.pop(index, None)
            entries.append(
                WindowEntry(
                    index,
                    steps,
                    job.windows[0].origin,
                    part.step_ns,
                    part.mean_step_ns,
                    part._verdict_on_speed,
                )
            )
        return entries

    @property
    def facts(self) -> dict[str, str]:
        """The run's command, commit and versions, as label and text. Empty for loose files."""
        return self.loaded.facts.labelled() if self.loaded.facts else {}

    @property
    def complete(self) -> bool:
        """Whether every rank that was to be profiled has whole traces."""
        return all(rank.status in ("complete", "not_profiled") for rank in self.job.ranks)

    @property
    def step_ns(self) -> int | None:
        """The median over ranks of each rank's median step; None without step marks."""
        return self.job.step_ns if self.job.marked else None

    @property
    def mean_step_ns(self) -> int | None:
        """Likewise of each rank's mean step, which pauses lengthen."""
        return self.job.mean_step_ns if self.job.marked else None

    @property
    def replayed_step_ns(self) -> int | None:
        """The step that the replay gives with nothing changed. Savings are as exact as it is."""
        return self.analysis.replay.step_ns if self.job.marked else None

    @cached_property
    def phases(self) -> dict[str, int] | None:
        """The mean over all ranks and steps."""
        return mean_phases(self.job.steps_of(self.job.steady))

    @cached_property
    def typical_step(self) -> StepCost:
        return median_cost(self.job.costs.values())

    @cached_property
    def averages(self) -> dict[str, list[JobAverage]]:
        return job_averages(self.job)

    @cached_property
    def compute(self) -> Compute | None:
        return compute_of(self.job, self.loaded.model_flops, self.loaded.peak_tflops)

    @cached_property
    def memory(self) -> FullestRank | None:
        """That of the rank that is closest to its limit."""
        return fullest_rank(self.job.ranks)

    @cached_property
    def collectives(self) -> list[CollectiveEntry]:
        return collective_table(self.analysis)

    @property
    def clocks(self) -> Clocks:
        return self.analysis.matching.clocks

    @cached_property
    def steps_used(self) -> list[int]:
        return sorted({number for number, _ in self.job.ranks_of_step if number is not None})

    @cached_property
    def steps_left_out(self) -> list[int]:
        keys = self.job.distorted - self.job.ranks_of_step.keys()
        return sorted({number for number, _ in keys if number is not None})

    @property
    def verdict(self) -> str:
        return self.findings[0].text if self.findings else self._verdict_on_speed

    @property
    def headline(self) -> Headline:
        """What `runs` shows. A run with no window has its step time from the step log."""
        logged = self.history.median_step_ns if self.history else None
        return Headline(self.step_ns or logged, self.verdict, self.loaded.running)

    @property
    def _verdict_on_speed(self) -> str:
        if self._slowness:
            return self._slowness[0].text
        if not self.job.steady and self.loaded.dump_count:
            return "The dumps show no hang: no rank has a collective unfinished."
        if not self.job.steady and self.history and self.history.median_step_ns and self.loaded.whole_run:
            assert self.loaded.history is not None
            return wording.of_step_log(self.history, self.loaded.history.judged, self.loaded.running)
        host_rows = [] if self.job.has_gpu else [*self.averages["operators"], *self.averages["ranges"]]
        return wording.without_findings(self.analysis, self.typical_step, host_rows, self.loaded.running)

    @property
    def scope(self) -> str:
        """What the figures rest on."""
        return wording.scope(self.job, self.steps_used, self.steps_left_out, self.loaded.dump_count)

    def problems(self) -> list[str]:
        """Ranks that are not complete, with those that share a reason on one line."""
        return wording.problems(self.job)


def _steps_of(job: JobSummary) -> list[int]:
    return sorted({span.step for window in job.windows for span in window.steps if span.step is not None})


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
