"""All that the template of two runs is given."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torchx_prof.report.render.page.content import job_data
from torchx_prof.report.render.page.history import history_data
from torchx_prof.report.render.page.tables import MAX_ROWS

if TYPE_CHECKING:
    from torchx_prof.report.comparison import Comparison
    from torchx_prof.report.model import ReportModel

_MAX_STEPS = 400


def diff_content(comparison: Comparison, cut: int) -> dict[str, Any]:
    before, after = comparison.before, comparison.after
    marked = before.job.marked
    steps = [comparison.step, comparison.mean_step] if marked else [comparison.step]
    tables = {
        name: {"rows": rows[: MAX_ROWS // cut], "count": len(rows), "kept": "the largest changes"}
        for name, rows in comparison.averages.items()
        if rows
    }
    sides = {"Before": before, "After": after}
    titles = {
        "runs": "Findings",
        "differences": comparison.differences and "What differs",
        "step": "Time",
        "averages": tables and "Changes",
    }
    return {
        "comparison": comparison,
        "views": {name: title for name, title in titles.items() if title},
        "sides": list(sides.items()),
        "unit": "step" if marked else "rank",
        "data": {
            "sides": [{"side": side, **job_data(report), **_steps(report)} for side, report in sides.items()],
            "step": [*steps, *comparison.breakdown],
            "phases": comparison.phases,
            "averages": tables,
        },
    }


def _steps(report: ReportModel) -> dict[str, Any]:
    """The whole run where it was logged, and the windows' steps."""
    points = [
        [key[0], max(step.duration_ns for step in ranks.values())]
        for key, ranks in report.job.ranks_of_step.items()
        if key[0] is not None
    ]
    longest = sorted(points, key=lambda point: -point[1])[: _MAX_STEPS // 4]
    kept = {tuple(point) for point in (*longest, *points[:: len(points) // _MAX_STEPS + 1])}
    history = history_data(report)
    return {"traced": sorted(kept), "logged": history["usual"] if history else []}
