"""The sentences of a report that are not findings: its scope, its limits, and what is wrong with ranks."""

from __future__ import annotations

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from torchx_prof.analysis.job.model import JobSummary
from torchx_prof.analysis.job.stragglers import MIN_STEPS, Waits
from torchx_prof.analysis.job.tables import JobAverage
from torchx_prof.analysis.units import duration, number_list, percent, plural, shortened
from torchx_prof.summary.model import StepCost

_MUCH_IDLE = 0.3


def without_findings(job: JobSummary, step: StepCost, host_rows: list[JobAverage], running: bool) -> str:
    """The verdict on a job in which nothing was found. `host_rows` are its operators and ranges."""
    if not job.steady:
        return "No rank has any events yet." if running else "No rank has any events."
    length = f"{'A step takes' if job.marked else 'The trace covers'} {duration(job.step_ns)}"
    if job.has_gpu:
        if step.idle_ns >= _MUCH_IDLE * job.step_ns:
            share = percent(step.idle_ns, job.step_ns)
            return f"{length}, and the GPU idles for {share} of it with no single cause. Is it shared?"
        share = percent(step.compute_ns, job.step_ns)
        return f"No bottleneck stands out. {length}, and the GPU computes for {share} of it."
    top = max(host_rows, key=lambda row: row.self_ns or 0, default=None)
    if top is None:
        return f"{length}, with no GPU work recorded."
    cost = f"{duration(top.per_step_ns)} a step" if top.per_step_ns else f"{duration(top.total_ns)} in all"
    return f"{length}, with no GPU work recorded. The costliest part is `{shortened(top.name)}`, at {cost}."


def scope(job: JobSummary, steps_used: list[int], steps_left_out: list[int]) -> str:
    ranks = [rank for rank in job.ranks if rank.rank is not None]
    hosts = {rank.host for rank in ranks if rank.host}
    words = [plural(len(ranks), "rank") + (f" on {plural(len(hosts), 'host')}" if hosts else "")]
    words += sorted({"nsys" if w.source == "nsys" else "torch.profiler" for r in ranks for w in r.windows})
    if steps_used:
        words.append(number_list("step", steps_used))
    if steps_left_out:
        words[-1] += f" ({number_list('step', steps_left_out)} left out: unusual, at a window's edge)"
    return ", ".join(words)


def problems(job: JobSummary) -> list[str]:
    alike: dict[tuple[str, str], list[Any]] = defaultdict(list)
    for rank in job.ranks:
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


def limits(job: JobSummary, waits: Waits, running: bool) -> list[str]:
    notes = []
    if running:
        notes.append("Not every rank has ended. This covers the windows saved so far.")
    if job.steady and not job.marked:
        notes.append(
            "The traces have no step marks, so figures cover each whole trace and nobody is called late."
        )
    elif len(job.steady) > 1 and len(job.ranks_of_step) < MIN_STEPS:
        notes.append(f"Finding a straggler takes {MIN_STEPS} undistorted steps. Record a longer window.")
    elif len(job.steady) > 1 and not waits:
        notes.append("No collectives match across ranks, so only time spent on input can show a straggler.")
    return notes


def rank_notes(job: JobSummary) -> list[str]:
    said: dict[str, list[int]] = defaultdict(list)
    damaged: Counter[str] = Counter()
    for rank in job.ranks:
        notes = list(rank.notes)
        if rank.metrics_reason:
            sources = " and ".join(sorted({metrics.source for metrics in rank.metrics} - {"nsys"}))
            origin = f"GPU metrics come from {sources}, not nsys" if sources else "no GPU metrics from nsys"
            notes.append(f"{origin}: {rank.metrics_reason}")
        for note in notes:
            said[note].append(rank.rank or 0)
        damaged["dropped"] += sum(window.dropped_events for window in rank.windows)
        damaged["repaired"] += sum(window.repaired_events for window in rank.windows)
    lines = [f"{number_list('Rank', ranks)}: {note}" for note, ranks in said.items()]
    if damaged.total():
        lines.append(f"Damaged events: {damaged['dropped']:,} dropped, {damaged['repaired']:,} repaired.")
    return lines
