"""All that the report's template is given."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torchx_prof.analysis.hang.stack_text import stack_lines
from torchx_prof.analysis.units import plural
from torchx_prof.report.render.page.evidence import links_of
from torchx_prof.report.render.page.focus import Focus
from torchx_prof.report.render.page.history import history_data, memory_data, pause_rows
from torchx_prof.report.render.page.metrics import metrics_data
from torchx_prof.report.render.page.ranks import parts_of, rank_data
from torchx_prof.report.render.page.tables import averages_data, group_data, tensor_data
from torchx_prof.report.render.page.timeline import Timeline
from torchx_prof.report.render.resources import (
    collective_section,
    compute_lines,
    memory_lines,
    roofline_sections,
)
from torchx_prof.report.render.sentences import ending_groups, history_line, step_line, window_lines

if TYPE_CHECKING:
    from torchx_prof.report.model import ReportModel

_MAX_LINES = 256
_MAX_WINDOWS = 16
_MAX_STACKS = 64
_MAX_RESOURCE_ROWS = 20
# In the order in which they stand on the page.
TITLES = {
    "stacks": "Stacks",
    "ranks": "Ranks",
    "timeline": "Timeline",
    "history": "Whole run",
    "phases": "Phases",
    "collectives": "Collectives",
    "compute": "Compute",
    "memory": "Memory",
    "metrics": "GPU metrics",
    "averages": "Averages",
    "tensors": "Tensors",
    "run": "Run",
}


class ReportPage:
    def __init__(self, report: ReportModel, trace_bytes: int, export_s: float | None) -> None:
        self._report, self._focus = report, Focus(report)
        self._timeline = Timeline(report, self._focus, trace_bytes, export_s)

    def content(self, cut: int) -> dict[str, Any]:
        """`cut` divides every limit."""
        report, focus = self._report, self._focus
        data: dict[str, Any] = {
            "job": job_data(report),
            "focus": focus.ranks_for(None),
            "ranks": rank_data(report, focus, cut),
            "timeline": self._timeline.data(cut),
            "history": history_data(report, focus.culprits),
            "memory": memory_data(report),
            "metrics": metrics_data(report, focus, cut),
            "groups": group_data(report, cut),
            "averages": averages_data(report, cut),
            "tensors": tensor_data(report, cut),
        }
        most = _MAX_LINES // cut
        lists: dict[str, list[Any]] = {
            "findings": report.findings,
            "problems": [*_broken_tensors(report), *report.problems()],
            "notes": report.notes,
        }
        left_out = [
            f"This page has {most:,} of {len(lines):,} {name}; `torchx-prof report --full` has all."
            for name, lines in lists.items()
            if len(lines) > most
        ]
        text: dict[str, Any] = {
            "stacks": _stacks(report, _MAX_STACKS // cut),
            "collectives": collective_section(report, _MAX_RESOURCE_ROWS),
            "compute": compute_lines(report),
            "rooflines": roofline_sections(report, _MAX_RESOURCE_ROWS, full=True),
            "memory": memory_lines(report),
            "history_line": history_line(report),
            "pauses": pause_rows(report),
            "step_line": step_line(report),
            "windows": window_lines(report)[:_MAX_WINDOWS],
        }
        present = {
            **data,
            "stacks": text["stacks"]["groups"],
            "ranks": data["ranks"]["figures"] or any("status" in row for row in data["ranks"]["rows"]),
            "phases": data["job"]["phases"] or data["job"]["parts"],
            "collectives": text["collectives"].rows,
            "compute": text["compute"] or text["rooflines"],
            "memory": text["memory"] or data["memory"],
            "run": report.facts,
        }
        views = {name: title for name, title in TITLES.items() if present[name]}
        findings = [(finding, links_of(finding, focus, views)) for finding in report.findings[:most]]
        return {
            "report": report,
            "views": views,
            "findings": findings,
            "problems": lists["problems"][:most],
            "notes": report.notes[:most],
            "left_out": left_out,
            **text,
            "data": data,
        }


def job_data(report: ReportModel) -> dict[str, Any]:
    phases = {name: ns for name, ns in (report.phases or {}).items() if ns}
    has_parts = report.job.has_gpu and report.job.steady
    return {"phases": phases or None, "parts": parts_of(report.typical_step) if has_parts else None}


def _broken_tensors(report: ReportModel) -> list[str]:
    if not (broken := [row for row in report.tensor_stats if row.get("non_finite")]):
        return []
    first, holds = broken[0], "holds" if len(broken) == 1 else "hold"
    return [
        f"{plural(len(broken), 'tensor')} {holds} NaN or infinity. "
        f"The first is the {first['tensor']} of `{first['layer']}` in step {first['step']}."
    ]


def _stacks(report: ReportModel, most: int) -> dict[str, Any]:
    groups = ending_groups(report)
    culprits = set(report.hang.ranks if report.hang else groups[0].ranks if groups else ())
    shown = []
    for group in groups[:most]:
        (heading, *brief), (_, *whole) = (stack_lines([group], full) for full in (False, True))
        is_cause = not culprits.isdisjoint(group.ranks)
        shown.append(
            {"heading": heading.removesuffix(":"), "brief": brief, "whole": whole, "is_cause": is_cause}
        )
    ending = report.hang or report.failure
    return {"groups": shown, "source": ending and ending.source, "more": len(groups) - len(shown)}
