"""The lines that the text and the page both show beside the findings."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torchx_prof.analysis.hang.stack_text import stack_lines
from torchx_prof.analysis.units import duration, number_list, percent, plural
from torchx_prof.rundir.hangs import StackGroup

if TYPE_CHECKING:
    from torchx_prof.analysis.findings.finding import Finding
    from torchx_prof.report.model import ReportModel

_LEAST_PHASE_SHARE = 0.005


def saving_words(finding: Finding) -> str:
    """Only where the saving is not the time that the finding's text names."""
    saves = finding.saves_ns_per_step
    if saves is None or abs(saves - finding.lost_ns_per_step) <= 0.1 * finding.lost_ns_per_step:
        return ""
    if saves < 0.01 * finding.lost_ns_per_step:
        return " Fixing this alone saves nothing."
    return f" Fixing this alone saves {duration(saves)}."


def ending_lines(report: ReportModel, full: bool) -> list[str]:
    return list(stack_lines(ending_groups(report), full))


def ending_groups(report: ReportModel) -> list[StackGroup]:
    """The stacks of a hang, or that of the first failure."""
    if report.hang is not None:
        return report.hang.groups
    if (failure := report.failure) is None or not failure.stack:
        return []
    group = StackGroup([failure.rank], failure.stack, hosts=list(filter(None, [failure.host])))
    group.remark = failure.exception or "exit"
    return [group]


def step_line(report: ReportModel) -> str | None:
    if report.step_ns is None or report.mean_step_ns is None:
        return None
    text = f"Step: median {duration(report.step_ns)}, mean {duration(report.mean_step_ns)}"
    phases = report.phases or {}
    whole = sum(phases.values())
    shares = [
        f"{name} {percent(ns, whole)}" for name, ns in phases.items() if ns >= _LEAST_PHASE_SHARE * whole
    ]
    return f"{text}; {', '.join(shares)}" if shares else text


def history_line(report: ReportModel) -> str | None:
    history = report.history
    if history is None or history.median_step_ns is None or history.mean_step_ns is None:
        return None
    since = f" from step {history.first_step}" if history.first_step else ""
    text = f"Whole run: {plural(history.steps, 'step')}{since}, median {duration(history.median_step_ns)}, "
    text += f"mean {duration(history.mean_step_ns)}"
    costs = {
        name: ns * history.total_ns / max(history.mean_step_ns, 1) for name, ns in history.phases.items()
    }
    for pause in history.pauses:
        # All ranks lose what one spends on these.
        if pause.phase in ("checkpoint", "evaluation"):
            costs[pause.phase] = max(pause.total_ns, costs.get(pause.phase, 0))
    least = max(_LEAST_PHASE_SHARE * history.total_ns, 1)
    shares = [f"{name} {percent(ns, history.total_ns)}" for name, ns in costs.items() if ns >= least]
    return f"{text}; {', '.join(shares)}" if shares else text


def window_lines(report: ReportModel) -> list[str]:
    """Only where the windows differ, and so the other figures are a mix."""
    if not any(finding.kind == "slowdown" for finding in report.findings) or len(report.windows) < 2:
        return []
    return [
        f"Window {w.index}, {number_list('step', w.steps)}: {duration(w.step_ns or 0)}. {w.verdict}"
        for w in report.windows
    ]
