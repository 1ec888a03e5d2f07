"""The whole run from the step log: its step times, and the memory of a few ranks."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from torchx_prof.analysis.history.packing import READING_COLUMNS
from torchx_prof.analysis.units import duration, number_list, plural
from torchx_prof.rundir.step_log import COUNT, FIRST, LONG, PROFILED, SET_UP, TIME, TIMED_PHASES

if TYPE_CHECKING:
    from torchx_prof.analysis.history.model import History, RankHistory
    from torchx_prof.report.model import ReportModel
    from torchx_prof.traces.model import Column

_MAX_POINTS = 600
_MAX_WINDOWS = 64
_MEMORY_RANKS = 3
_DATA = TIME + 1 + TIMED_PHASES.index("data")
_MEMORY = {"gpu_allocated": "allocated on the GPU", "rss": "resident on the host"}


def history_data(report: ReportModel, culprits: Iterable[int] = ()) -> dict[str, Any] | None:
    """Steps take equally long on all ranks, and a culprit's log also shows what it spends on data."""
    history = report.loaded.history
    if history is None or report.history is None:
        return None
    logged = (history.ranks[rank] for rank in culprits if rank in history.ranks)
    # A large job keeps the rows of only a few ranks.
    whole = (rank for rank in logged if len(rank.log.rows) and rank.steps >= 0.9 * history.pacer.steps)
    shown, width = next(whole, history.pacer), -(-len(history.steps) // _MAX_POINTS)
    usual, notes = shown.usual, []
    if (spanned := max(width, int(usual[:, COUNT].max(initial=1)))) > 1:
        notes.append(f"A point of the line is the mean of up to {spanned:,} steps. Long steps stand apart.")
    long_steps = _long_steps(shown)
    kept = sorted(sorted(long_steps, key=lambda point: -point[1])[:_MAX_POINTS])
    if len(kept) < (count := int(shown.of_kind(LONG)[:, COUNT].sum())):
        notes.append(
            f"Of {count:,} long steps it shows {len(kept):,}, with the longest that the log has kept."
        )
    if len(setting_up := shown.of_kind(SET_UP)):
        notes.append(f"Step {setting_up[0, FIRST]:.0f} sets the job up, and is left out.")
    profiled = _spans(shown.of_kind(PROFILED), width)
    if not (len(usual) or kept or profiled):
        return None
    windows = _windows(report)
    if len(windows) > _MAX_WINDOWS:
        notes.append(f"It marks the first {_MAX_WINDOWS} of {len(windows):,} windows.")
    return {
        "rank": shown.rank,
        "first": history.steps.start,
        "last": history.steps.stop - 1,
        "usual": _line(_means(usual, width, TIME), profiled),
        "data": _line(_means(usual, width, _DATA), profiled) if usual[:, _DATA].any() else [],
        "long": kept,
        "profiled": profiled,
        "windows": windows[:_MAX_WINDOWS],
        "slowdowns": [
            [finding.evidence["from_step"], finding.evidence["until_step"]]
            for finding in report.findings
            if "from_step" in finding.evidence
        ],
        "notes": notes,
    }


def _means(rows: Column, width: int, column: int) -> list[list[int]]:
    """Points of a step and nanoseconds, one for each `width` steps."""
    _, first, bucket = np.unique(rows[:, FIRST] // width, return_index=True, return_inverse=True)
    means = 1000 * np.bincount(bucket, rows[:, column]) / np.bincount(bucket, rows[:, COUNT])
    return np.stack([rows[first, FIRST], means], axis=1).astype(np.int64).tolist()


def _line(points: list[list[int]], profiled: list[list[int]]) -> list[list[int]]:
    """A point after profiled steps gets a 1, so that no line is drawn through them."""
    after = set(
        np.searchsorted([step for step, _ in points], [span[0] for span in profiled], "right").tolist()
    )
    return [[*point, 1] if number in after else point for number, point in enumerate(points)]


def _spans(rows: Column, width: int) -> list[list[int]]:
    """Like `_means`, and each point also has the step after its last."""
    counts = np.bincount(np.unique(rows[:, FIRST] // width, return_inverse=True)[1], rows[:, COUNT]).tolist()
    return [
        [step, ns, step + int(n)] for (step, ns), n in zip(_means(rows, width, TIME), counts, strict=True)
    ]


def _long_steps(rank: RankHistory) -> list[list[int]]:
    """A thinned row gives only the mean of its steps, so it counts only where none of them is known."""
    known = {step.step: step.time * 1000 for step in rank.log.long_steps}
    rows = rank.of_kind(LONG)
    owners = set((np.searchsorted(rows[:, FIRST], list(known), "right") - 1).tolist())
    rest = _means(rows[[number not in owners for number in range(len(rows))]], 1, TIME) if len(rows) else []
    return [*map(list, known.items()), *rest]


def _windows(report: ReportModel) -> list[list[int]]:
    spans: dict[int, list[int]] = {}
    for window in report.job.windows:
        numbers = [span.step for span in (window.steps[:1] + window.steps[-1:]) if span.step is not None]
        if numbers:
            known = spans.get(window.index, numbers)
            spans[window.index] = [min(known[0], numbers[0]), max(known[-1], numbers[-1])]
    return [[index, *span] for index, span in sorted(spans.items())]


def pause_rows(report: ReportModel) -> list[list[str]]:
    return [
        [
            ", ".join(filter(None, [pause.phase, pause.source])) or "no cause seen",
            number_list("rank", pause.ranks) if pause.ranks else "-",
            f"{pause.count:,}",
            plural(pause.every_steps, "step") if pause.every_steps else "-",
            f"+{duration(pause.longest_ns)} in step {pause.longest_step}",
            duration(pause.total_ns),
        ]
        for pause in (report.history.pauses if report.history else ())
    ]


def memory_data(report: ReportModel) -> list[dict[str, Any]]:
    """A chart for each kind of memory: of ranks whose memory grows, and of another to compare with."""
    history = report.loaded.history
    if history is None:
        return []
    growing = [finding.ranks[0] for finding in report.findings if finding.kind == "memory_growth"]
    ranks = _with_readings(history, growing)
    charts = []
    for name, label in _MEMORY.items():
        columns = [READING_COLUMNS.index("step"), READING_COLUMNS.index(name)]
        lines = {rank.rank: rank.log.reading_table[:, columns].astype(np.int64) for rank in ranks}
        if lines := {rank: points for rank, points in lines.items() if points[:, 1].any()}:
            thinned = {rank: points[:: -(-len(points) // _MAX_POINTS)] for rank, points in lines.items()}
            charts.append({"label": label, "lines": [[r, points.tolist()] for r, points in thinned.items()]})
    return charts


def _with_readings(history: History, first: list[int]) -> list[RankHistory]:
    read = {number: rank for number, rank in history.ranks.items() if len(rank.log.reading_table) > 1}
    chosen = [read[number] for number in dict.fromkeys(first) if number in read][: _MEMORY_RANKS - 1]
    others = [rank for rank in read.values() if rank not in chosen]
    return chosen + others[: 1 if chosen else 2]
