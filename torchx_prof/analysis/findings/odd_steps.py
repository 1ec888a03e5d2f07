"""Findings about steps that are unlike the others: single ones that spike, and whole windows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from torchx_prof.analysis.blame.spikes import Spike
from torchx_prof.analysis.blame.where import Located, locate_time
from torchx_prof.analysis.findings import advice
from torchx_prof.analysis.findings.finding import Evidence, Finding
from torchx_prof.analysis.job.rank_step import extra_times
from torchx_prof.analysis.units import duration, number_list, percent

if TYPE_CHECKING:
    from torchx_prof.analysis.blame.analysis import JobAnalysis
    from torchx_prof.analysis.job.model import JobSummary

# Spikes are a finding if together they add this share to the mean step.
_SPIKES_SHARE = 0.01
_MAX_SPIKE_FINDINGS = 4
# How much longer a window's steps must be than another's, with a GPU and without.
_SLOWER, _SLOWER_WITHOUT_GPU = 0.10, 0.25
_MAX_PLACED_RANKS = 8
_ADVICE = {
    "communication": "No profiled rank works longer then. Profile all ranks, and check the network.",
    "calls": "They make calls that the usual step does not, as gradient accumulation or an evaluation does.",
    "kernels": "The GPU computes longer then. Look for larger batches, an evaluation or another update.",
}
_UNPLACED = "See those steps with `torchx-prof timeline`. A window with `phases` on names the line."


def spike_findings(analysis: JobAnalysis) -> Iterator[Finding]:
    job, spikes = analysis.whole, analysis.spikes
    if sum(spike.excess_ns for spike in spikes) < _SPIKES_SHARE * job.step_ns * len(job.ranks_of_step):
        return
    alike: dict[tuple[object, ...], list[Spike]] = defaultdict(list)
    for spike in spikes:
        where = spike.located.where
        # Garbage is collected at whatever line the program has reached.
        place = "gc" if where.phase == "gc" else where.source or where.range or where.operator
        alike[place, spike.cause, bool(spike.ranks)].append(spike)
    groups = sorted(alike.values(), key=lambda group: -sum(spike.excess_ns for spike in group))
    for group in groups[:_MAX_SPIKE_FINDINGS]:
        yield _spikes(analysis, group)
    if rest := [spike for group in groups[_MAX_SPIKE_FINDINGS:] for spike in group]:
        yield _spikes(analysis, [Spike(spike.key, spike.excess_ns, spike.ranks, Located()) for spike in rest])


def _spikes(analysis: JobAnalysis, spikes: list[Spike]) -> Finding:
    job = analysis.whole
    worst = max(spikes, key=lambda spike: spike.excess_ns)
    steps = sorted({spike.key[0] or 0 for spike in spikes})
    ranks = sorted({rank for spike in spikes for rank in spike.ranks})
    lost_ns = sum(spike.excess_ns for spike in spikes) // max(len(job.ranks_of_step), 1)
    verb = "takes" if len(steps) == 1 else "take up to"
    text = f"Spikes: {number_list('step', steps)} {verb} {duration(worst.excess_ns)} longer than the usual "
    text += duration(analysis.job.step_ns)
    if worst.cause in ("communication", "calls"):
        text += ", blocked in communication"
    elif ranks and len(job.ranks) > 1:
        text += (
            ", on all ranks" if len(ranks) == len(job.ranks) else f", because of {number_list('rank', ranks)}"
        )
    text += f"{worst.located.clause(worst.excess_ns)}. That adds {duration(lost_ns)} to the mean step."
    hint = _ADVICE[worst.cause] if worst.cause else advice.for_place(worst.located.where) or _UNPLACED
    evidence: dict[str, Evidence] = {
        "step_ns": job.step_ns,
        "steps": steps,
        "longest_excess_ns": worst.excess_ns,
    }
    assumes = "those steps take the usual time; the saving is in the mean step"
    return Finding("spikes", text, hint, lost_ns, ranks, evidence, lost_ns, assumes, worst.located.where)


def differing_windows(windows: dict[int, JobSummary]) -> tuple[int, int] | None:
    """The slowest and the fastest, if their steps differ by more than those within each do."""
    comparable = {index: job for index, job in windows.items() if job.marked and len(job.ranks_of_step) > 1}
    if len(comparable) < 2:
        return None
    fast, *_, slow = sorted(comparable, key=lambda index: comparable[index].step_ns)
    share = _SLOWER if windows[slow].has_gpu else _SLOWER_WITHOUT_GPU
    if windows[slow].step_ns < (1 + share) * windows[fast].step_ns:
        return None
    slower, faster = (
        [s.duration_ns for s in job.steps_of(job.steady)] for job in (windows[slow], windows[fast])
    )
    apart = np.quantile(slower, 0.25, method="higher") > np.quantile(faster, 0.6, method="lower")
    return (slow, fast) if apart else None


def slowdown(slow: JobAnalysis, fast: JobSummary, slow_index: int, fast_index: int) -> Finding:
    job = slow.whole
    lost_ns = job.step_ns - fast.step_ns
    before, after = (each.per_rank(lambda step: step.own_ns) for each in (fast, job))
    ranks = [rank for rank, ns in after.items() if rank in before and ns - before[rank] >= lost_ns / 2]
    if len(job.steady) > 1 and not job.shows_waits:
        ranks = sorted(straggler.rank for straggler in slow.stragglers)
    chosen = (ranks or list(job.steady))[:_MAX_PLACED_RANKS]
    located = locate_time(extra_times(job.steps_of(chosen), fast.steps_of(chosen)), lost_ns)
    who = f" on {number_list('rank', ranks)}" if 0 < len(ranks) < len(job.steady) else ""
    text = (
        f"Slowdown: a step takes {duration(job.step_ns)} in window {slow_index} and {duration(fast.step_ns)} "
        f"in window {fast_index}, which is {percent(lost_ns, fast.step_ns)} longer."
    )
    if who or located.words:
        text += f" The time is lost{who}{located.clause(lost_ns) if who else ' ' + located.words}."
    evidence: dict[str, Evidence] = {
        "step_ns": job.step_ns,
        "fastest_step_ns": fast.step_ns,
        "window": slow_index,
        "fastest_window": fast_index,
    }
    hint = f"Compare the reports of `--window {fast_index}` and `--window {slow_index}`."
    assumes = f"the steps take as long as in window {fast_index}"
    return Finding("slowdown", text, hint, lost_ns, ranks, evidence, lost_ns, assumes, located.where)
