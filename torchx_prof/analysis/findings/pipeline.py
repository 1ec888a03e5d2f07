"""Findings about a pipeline: stages that work longer than the others, and the time that all of them wait."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from torchx_prof.analysis.blame.analysis import per_rank
from torchx_prof.analysis.blame.stragglers import steadily_over
from torchx_prof.analysis.blame.where import locate_time
from torchx_prof.analysis.findings.finding import Finding, LostTime
from torchx_prof.analysis.job.rank_step import RankStep, extra_times
from torchx_prof.analysis.units import duration, number_list

if TYPE_CHECKING:
    from torchx_prof.analysis.blame.analysis import JobAnalysis

# A heavy stage works this much longer than the light ones, with a GPU and without.
_HEAVIER, _HEAVIER_WITHOUT_GPU = 0.05, 0.10
# And this much longer than the mean stage, which a stage that is heavy by chance does not.
_OVER_THE_MEAN = 0.02
_MIN_SAVED = 0.005
_BUBBLE_SHARE = 0.05


def pipeline_findings(analysis: JobAnalysis) -> Iterator[Finding]:
    if len(analysis.peers.stages) > 1 and analysis.waits:
        yield from _imbalance(analysis)
        yield from _bubble(analysis)


def _layers_ns(step: RankStep) -> int:
    """Without the stalls, which have findings of their own. Moving layers would not mend them."""
    return step.own_ns - step.cost.input_ns - step.cost.host_gap_ns - step.cost.sync_gap_ns


def _imbalance(analysis: JobAnalysis) -> Iterator[Finding]:
    job, stages, replay = analysis.job, analysis.peers.stages, analysis.replay
    late = {straggler.rank for straggler in analysis.stragglers}
    members = [[rank for rank in ranks if rank not in late] for ranks in stages.values()]
    tables = [np.sort(job.table(ranks, _layers_ns), axis=0) for ranks in members]
    work = np.array([table[(len(table) - 1) // 2] for table in tables])
    work = work[:, ~np.isnan(work).any(axis=0)]
    if not job.marked or not work.size:
        return
    usual = np.median(work, axis=1)
    mean, light = usual.mean(), usual <= usual.mean()
    least = (_HEAVIER if job.has_gpu else _HEAVIER_WITHOUT_GPU) * usual[light].mean()
    heavy = steadily_over(work - work[light].mean(axis=0), least) & (usual >= (1 + _OVER_THE_MEAN) * mean)
    if not heavy.any():
        return
    gains = {rank: int(ns - mean) for ns, ranks in zip(usual, stages.values(), strict=True) for rank in ranks}
    relieved = {rank: max(gain, 0) for rank, gain in gains.items()}
    if (replay.saving(replay.shortened(relieved)) or 0) < _MIN_SAVED * job.step_ns:
        return
    saves = replay.saving(replay.shortened(gains))
    numbers = [number for number, is_heavy in zip(stages, heavy, strict=True) if is_heavy]
    ranks = [rank for number in numbers for rank in stages[number]]
    most, others = int(usual.max()), int(np.median(usual[~heavy]))
    lost = LostTime(job, ranks, int(most - mean))
    heaviest, lighter = members[usual.argmax()][:1], [members[n][0] for n in np.flatnonzero(light)]
    lost.located = locate_time(extra_times(job.steps_of(heaviest), job.steps_of(lighter)), most - others)
    # Where some ranks have no trace, stages may be missing from the count.
    counted = len(job.steady) == job.world_size
    who = number_list("rank", ranks)
    who = f"{number_list('stage', numbers)} ({who})" if counted else f"the stage of {who}"
    verb = "works" if len(numbers) == 1 or not counted else "work up to"
    words = f" The extra time lies {lost.located.words}." if lost.located.words else ""
    last = " The last stage also has the output layer and the loss." if counted and heavy[-1] else ""
    yield lost.finding(
        "pipeline_imbalance",
        f"Pipeline imbalance: {who} {verb} {duration(most)} a step against {duration(others)} "
        f"for the others.{words}",
        f"Move layers to the lighter stages.{last}",
        saves,
        "the work is spread evenly over the stages",
        stages=numbers if counted else None,
        work_ns=most,
        other_work_ns=others,
    )


def _bubble(analysis: JobAnalysis) -> Iterator[Finding]:
    """What even the busiest rank waits. The others' further waiting is the imbalance."""
    job, stages = analysis.job, analysis.peers.stages
    waited = {rank: ns for rank, ns in per_rank(analysis.waits).items() if rank in analysis.matching.stages}
    busiest = min(waited, key=waited.__getitem__, default=None)
    if busiest is None or waited[busiest] < _BUBBLE_SHARE * job.step_ns:
        return
    lost = LostTime(job, [busiest], waited[busiest], "blocked")
    finding = lost.finding(
        "pipeline_bubble",
        f"Pipeline bubble: every stage waits at least {lost.amount} while the pipeline fills and drains.",
        "Use more micro-batches in a step, fewer stages, or an interleaved or zero-bubble schedule.",
        waited[busiest],
        "the busiest stage never waits",
        stage_count=len(stages),
    )
    # It is the schedule's, and no rank's.
    finding.ranks = []
    yield finding
