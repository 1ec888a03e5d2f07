"""The report on one job."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from torchx_prof.analysis.findings.diagnose import find_findings
from torchx_prof.analysis.job.clocks import Clocks
from torchx_prof.analysis.job.matching import match_collectives
from torchx_prof.analysis.job.model import JobSummary, median_cost
from torchx_prof.analysis.job.stragglers import MIN_STEPS, find_stragglers, waits_per_step
from torchx_prof.analysis.job.tables import JobAverage, job_averages, rank_entries
from torchx_prof.analysis.units import duration, number_list, percent, plural, shortened
from torchx_prof.errors import BadInput
from torchx_prof.report.load.reading import Loaded
from torchx_prof.summary.model import StepCost

FORMAT = 1
_MUCH_IDLE = 0.3
BREAKDOWN = {
    "compute_ns": "compute",
    "exposed_comm_ns": "exposed communication",
    "exposed_memory_ns": "exposed copies",
    "idle_ns": "idle",
}


class Report:
    """`ranks`, `stragglers` and `findings` have the fields of `report --json` as attributes."""

    def __init__(self, loaded: Loaded) -> None:
        self.loaded = loaded
        self.name = loaded.name
        self.job = job = JobSummary(loaded.ranks)
        self._matches = match_collectives(job)
        self.waits = waits_per_step(job, self._matches)
        self.ranks = [entry for rank in job.ranks for entry in rank_entries(job, rank)]
        self.stragglers = find_stragglers(job, self.waits)
        self.findings = find_findings(job, self.stragglers, self.waits)
        self.tensor_stats, tensor_notes = _tensor_stats(loaded.tensor_files)
        self.notes = [*loaded.notes, *self._limits(), *self._rank_notes(), *tensor_notes]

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
        job = self.job
        if self.findings:
            return self.findings[0].text
        if not job.steady:
            return "No rank has any events yet." if self.loaded.running else "No rank has any events."
        length = f"{'A step takes' if job.marked else 'The trace covers'} {duration(job.step_ns)}"
        if job.has_gpu:
            step = self.typical_step
            if step.idle_ns >= _MUCH_IDLE * job.step_ns:
                share = percent(step.idle_ns, job.step_ns)
                return f"{length}, and the GPU idles for {share} of it with no single cause. Is it shared?"
            share = percent(step.compute_ns, job.step_ns)
            return f"No bottleneck stands out. {length}, and the GPU computes for {share} of it."
        rows = [*self.averages["operators"], *self.averages["ranges"]]
        top = max(rows, key=lambda row: row.self_ns or 0, default=None)
        if top is None:
            return f"{length}, with no GPU work recorded."
        cost = (
            f"{duration(top.per_step_ns)} a step" if top.per_step_ns else f"{duration(top.total_ns)} in all"
        )
        return (
            f"{length}, with no GPU work recorded. The costliest part is `{shortened(top.name)}`, at {cost}."
        )

    @property
    def scope(self) -> str:
        """What the figures rest on."""
        ranks = [rank for rank in self.job.ranks if rank.rank is not None]
        hosts = {rank.host for rank in ranks if rank.host}
        words = [plural(len(ranks), "rank") + (f" on {plural(len(hosts), 'host')}" if hosts else "")]
        words += sorted(
            {"nsys" if w.source == "nsys" else "torch.profiler" for r in ranks for w in r.windows}
        )
        if self.steps_used:
            words.append(number_list("step", self.steps_used))
        if self.steps_left_out:
            words[-1] += (
                f" ({number_list('step', self.steps_left_out)} left out: unusual, at a window's edge)"
            )
        return ", ".join(words)

    def problems(self) -> list[str]:
        """Ranks that are not complete, with those that share a reason on one line."""
        alike: dict[tuple[str, str], list[Any]] = defaultdict(list)
        for rank in self.job.ranks:
            if rank.status != "complete":
                reason = rank.reason or ""
                for file in rank.files if rank.rank is not None else ():
                    reason = reason.replace(Path(file).name, "\0")
                alike[rank.status, reason].append(rank)
        lines = []
        for (status, reason), ranks in alike.items():
            who = "File" if ranks[0].rank is None else number_list("Rank", (rank.rank for rank in ranks))
            shared = reason.replace("\0", "each file") if len(ranks) > 1 else ranks[0].reason
            lines.append(f"{who} {status.replace('_', ' ')}: {shared}")
        return lines

    def _limits(self) -> list[str]:
        job, notes = self.job, []
        if self.loaded.running:
            notes.append("Not every rank has ended. This covers the windows saved so far.")
        if job.steady and not job.marked:
            notes.append(
                "The traces have no step marks, so figures cover each whole trace and nobody is called late."
            )
        elif len(job.steady) > 1 and len(job.ranks_of_step) < MIN_STEPS:
            notes.append(f"Finding a straggler takes {MIN_STEPS} undistorted steps. Record a longer window.")
        elif len(job.steady) > 1 and not self.waits:
            notes.append(
                "No collectives match across ranks, so only time spent on input can show a straggler."
            )
        return notes

    def _rank_notes(self) -> list[str]:
        said: dict[str, list[int]] = defaultdict(list)
        damaged: Counter[str] = Counter()
        for rank in self.job.ranks:
            notes = list(rank.notes)
            if rank.metrics_reason:
                sources = " and ".join(sorted({metrics.source for metrics in rank.metrics} - {"nsys"}))
                origin = (
                    f"GPU metrics come from {sources}, not nsys" if sources else "no GPU metrics from nsys"
                )
                notes.append(f"{origin}: {rank.metrics_reason}")
            for note in notes:
                said[note].append(rank.rank or 0)
            damaged["dropped"] += sum(window.dropped_events for window in rank.windows)
            damaged["repaired"] += sum(window.repaired_events for window in rank.windows)
        lines = [f"{number_list('Rank', ranks)}: {note}" for note, ranks in said.items()]
        if damaged.total():
            lines.append(f"Damaged events: {damaged['dropped']:,} dropped, {damaged['repaired']:,} repaired.")
        return lines

    def _document(self) -> dict[str, Any]:
        step = self.typical_step
        return {
            "format": FORMAT,
            "name": self.name,
            "attempt": self.loaded.attempt,
            "complete": self.complete,
            "running": self.loaded.running,
            "verdict": self.verdict,
            "stragglers": self.stragglers,
            "findings": self.findings,
            "notes": self.notes,
            "job": {
                "step_ns": self.step_ns,
                **{name: getattr(step, name) if self.job.marked else None for name in BREAKDOWN},
                "steps_used": self.steps_used,
                "steps_left_out": self.steps_left_out,
                "averages": self.averages,
            },
            "ranks": self.ranks,
            "tensor_stats": self.tensor_stats,
        }

    def to_json(self) -> dict[str, Any]:
        """What `report --json` prints, as plain dictionaries and lists."""
        return msgspec.to_builtins(self._document())

    def json_bytes(self) -> bytes:
        return encode_json(self._document())

    def write_html(self, path: str | os.PathLike[str]) -> None:
        from torchx_prof.report.render.html import write_html

        write_html(self, Path(path))

    def __str__(self) -> str:
        from torchx_prof.report.render.text import as_plain_text

        return as_plain_text(self)

    def __repr__(self) -> str:
        return f"<Report {self.name!r}: {self.verdict!r}>"


def encode_json(document: object) -> bytes:
    """ASCII only, so that no name in it can drive a terminal."""
    try:
        data = msgspec.json.encode(document)
        if data.isascii() and b"\x7f" not in data:
            return data
    except UnicodeEncodeError:
        pass  # a file name that is not UTF-8
    import json

    return json.dumps(msgspec.to_builtins(document), separators=(",", ":")).encode()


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
