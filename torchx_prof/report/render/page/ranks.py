"""The page's ranks, each with its figures in every step."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torchx_prof.analysis.job.memory import rank_memory
from torchx_prof.analysis.job.tables import mean_phases
from torchx_prof.report.model import BREAKDOWN
from torchx_prof.report.render.page.choice import choose
from torchx_prof.report.render.page.focus import Focus, step_id, step_order

if TYPE_CHECKING:
    from torchx_prof.analysis.job.model import Rank
    from torchx_prof.analysis.job.rank_step import RankStep, StepKey
    from torchx_prof.report.model import ReportModel

MAX_RANKS = 1024
_MAX_STEPS = 200
_MAX_CELLS = 10_240
_FEWEST_STEPS = 8
_MAX_REASON = 300

_Figure = Callable[[int, "StepKey", "RankStep"], "int | None"]


def rank_data(report: ReportModel, focus: Focus, cut: int) -> dict[str, Any]:
    job = report.job
    numbered = {rank.rank: rank for rank in job.ranks if rank.rank is not None}
    shown = _shown_ranks(report, focus, numbered, MAX_RANKS // cut)
    traced = [rank for rank in shown if rank in job.steps]
    keys = sorted({key for rank in traced for key in job.steps[rank]}, key=step_order)
    keys = [key for key in keys if (key[0] is not None) == job.marked]
    room = max(_FEWEST_STEPS, min(_MAX_STEPS, _MAX_CELLS // max(len(traced), 1)) // cut)
    longest = sorted(focus.step_ns, key=focus.step_ns.__getitem__, reverse=True)
    odd = (cell.key for cell in focus.outliers)
    kept = choose(keys, room, (focus.steps, room), (odd, room // 4), (longest, room // 4))
    notes = []
    if len(shown) < len(numbered):
        notes.append(
            f"This view shows {len(shown):,} of {len(numbered):,} ranks: those that findings name, "
            "incomplete and unusual ones, and an even choice of the rest. "
            "The findings and the averages cover all ranks."
        )
    if len(kept) < len(keys):
        notes.append(
            f"This view shows {len(kept):,} of {len(keys):,} steps: the longest, those with an outlier, and "
            "an even choice of the rest."
        )
    stages = {rank: stage for stage, ranks in report.analysis.peers.stages.items() for rank in ranks}
    cells = {rank: [(key, job.steps[rank].get(key)) for key in kept] for rank in traced}
    figures = {
        name: {
            rank: [_microseconds(figure(rank, key, step) if step else None) for key, step in row]
            for rank, row in cells.items()
        }
        for name, figure in _figures(report).items()
    }
    return {
        "count": len(numbered),
        "traced": len(job.steps),
        "rows": [_row(report, focus, numbered[rank], stages.get(rank)) for rank in shown],
        "steps": [
            {"id": step_id(key), "number": key[0], "leftOut": key not in focus.step_ns} for key in kept
        ],
        "figures": {name: rows for name, rows in figures.items() if any(map(any, rows.values()))},
        "notes": notes,
    }


def _shown_ranks(report: ReportModel, focus: Focus, numbered: dict[int, Rank], limit: int) -> list[int]:
    if len(numbered) <= limit:
        return list(numbered)
    # Where only some ranks were profiled, the others would crowd them out.
    profiled = [n for n, rank in numbered.items() if rank.status != "not_profiled" or n in focus.culprits]
    return choose(
        profiled or list(numbered),
        limit,
        (focus.named_ranks(), limit // 2),
        ((rank for rank in profiled if numbered[rank].status != "complete"), limit // 8),
        ((cell.rank for cell in focus.outliers), limit // 8),
        (_by_oddness(report), limit // 8),
    )


def _by_oddness(report: ReportModel) -> list[int]:
    job, usual = report.job, report.typical_step

    def distance(rank: int) -> int:
        parts = (abs(getattr(job.costs[rank], name) - getattr(usual, name)) for name in BREAKDOWN)
        return abs(job.rank_step_ns[rank] - job.step_ns) + sum(parts)

    return sorted(job.costs, key=distance, reverse=True)


def _figures(report: ReportModel) -> dict[str, _Figure]:
    """Own work comes first: steps take equally long on all ranks, so their length shows no culprit."""
    job, waits = report.job, report.analysis.all_waits

    def cost(name: str) -> _Figure:
        return lambda rank, key, step: getattr(step.cost, name)

    def phase(name: str) -> _Figure:
        return lambda rank, key, step: times[step.position] if (times := step.window.phases.get(name)) else 0

    figures: dict[str, _Figure] = {}
    if job.shows_waits and len(job.steps) > 1:
        figures["own work"] = lambda rank, key, step: step.own_ns
    figures["step time"] = lambda rank, key, step: step.duration_ns
    figures["waiting for other ranks"] = lambda rank, key, step: waits.get(key, {}).get(rank)
    figures |= {label: cost(name) for name, label in BREAKDOWN.items() if job.has_gpu}
    figures["waiting for input"] = cost("input_ns")
    phases = [name for name, ns in (report.phases or {}).items() if ns and name != "other"]
    return figures | {f"phase {name}": phase(name) for name in phases}


def _microseconds(ns: int | None) -> int | None:
    return None if ns is None else round(ns / 1000)


def _row(report: ReportModel, focus: Focus, rank: Rank, stage: int | None) -> dict[str, Any]:
    job, number, memory = report.job, rank.rank or 0, rank_memory(rank)
    phases = mean_phases(job.steps_of([number])) or {}
    row = {
        "rank": number,
        "host": rank.host,
        "stage": stage,
        "blame": focus.culprits.get(number),
        "status": None if rank.status == "complete" else rank.status.replace("_", " "),
        "reason": rank.reason and rank.reason[:_MAX_REASON],
        "phases": {name: ns for name, ns in phases.items() if ns} or None,
        "parts": parts_of(job.costs[number]) if job.has_gpu and number in job.costs else None,
        "allocated": memory and memory.peak_allocated_bytes,
        "resident": memory and memory.peak_rss_bytes,
    }
    return {key: value for key, value in row.items() if value is not None}


def parts_of(cost: object) -> list[int]:
    return [getattr(cost, name) for name in BREAKDOWN]
