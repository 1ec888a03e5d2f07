"""Two reports side by side."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torchx_prof.analysis.job.changes import Change, change, changes
from torchx_prof.analysis.units import duration
from torchx_prof.errors import BadInput
from torchx_prof.report.model import BREAKDOWN, FORMAT, Report
from torchx_prof.summary.model import TABLES

if TYPE_CHECKING:
    from rich.console import RenderableType


class Comparison:
    """Figures are per step, so the runs may differ in length. Without step marks they are per rank."""

    def __init__(self, before: Report, after: Report) -> None:
        for report in (before, after):
            if not report.job.steady:
                raise BadInput(f"{report.name} has no events to compare. {' '.join(report.problems()[:1])}")
        if before.job.marked != after.job.marked:
            unmarked = after if before.job.marked else before
            raise BadInput(
                f"{unmarked.name} has no step marks, and the other run has. Record both with them."
            )
        self.before, self.after = before, after
        self.step = change("step" if before.job.marked else "span", before.job.step_ns, after.job.step_ns)
        self.breakdown = [
            change(
                name.removesuffix("_ns"),
                getattr(before.typical_step, name),
                getattr(after.typical_step, name),
            )
            for name in (BREAKDOWN if before.job.has_gpu and after.job.has_gpu else ())
        ]
        self.averages = {table: changes(_times(before, table), _times(after, table)) for table in TABLES}

    def exceeds(self, limit_pct: float) -> bool:
        return 100 * self.step.change_ns > limit_pct * self.before.job.step_ns

    @property
    def verdict(self) -> str:
        before, after = self.before.job.step_ns, self.after.job.step_ns
        subject = "A step" if self.before.job.marked else "The trace"
        if before == after:
            return f"{subject} takes {duration(after)} in both runs."
        how = f"{100 * abs(after - before) / before:.1f}% {'longer' if after > before else 'shorter'}"
        return f"{subject} is {how}: {duration(before)} before, {duration(after)} after."

    @property
    def notes(self) -> list[str]:
        reports = (self.before, self.after)
        notes = [f"{report.name}: {line}" for report in reports for line in report.problems()[:3]]
        sources = [{w.source for rank in report.job.ranks for w in rank.windows} for report in reports]
        if sources[0] != sources[1]:
            notes.append("The runs used different profilers, which differ in overhead and in kernel names.")
        (low, high), (other_low, other_high) = map(_step_range, reports)
        if (
            self.step.change_ns
            and low <= self.after.job.step_ns <= high
            and other_low <= self.before.job.step_ns <= other_high
        ):
            notes.append("The change is within the spread of the steps in each run.")
        return notes

    def document(self, limit_pct: float | None) -> dict[str, Any]:
        sides = {
            side: {"name": r.name, "complete": r.complete, "step_ns": r.step_ns, "verdict": r.verdict}
            for side, r in (("before", self.before), ("after", self.after))
        }
        return {
            "format": FORMAT,
            "verdict": self.verdict,
            "fail_above_pct": limit_pct,
            "failed": limit_pct is not None and self.exceeds(limit_pct),
            "notes": self.notes,
            **sides,
            "step": self.step,
            "breakdown": self.breakdown,
            "averages": self.averages,
        }

    def render(self, rows: int) -> Iterator[RenderableType]:
        from torchx_prof.report.render.console import BLANK, TABLE_TITLES, kernel_label, safe, table

        yield safe(self.verdict, "bold")
        for side, report in (("Before", self.before), ("After", self.after)):
            yield safe(f"{side}, {report.name}: {report.verdict}")
        yield from (safe(note, "yellow") for note in self.notes)
        sections = [("Per step" if self.before.job.marked else "Per rank", [self.step, *self.breakdown])]
        for name, title in TABLE_TITLES.items():
            sections.append((title, [row for row in self.averages[name] if row.change_ns][:rows]))
        for title, section in sections:
            if section:
                yield BLANK
                cells = ([kernel_label(row.name), *_cells(row)] for row in section)
                yield table([title, *(f"{h:>9}" for h in ("before", "after", "change", "%"))], cells)


def _times(report: Report, table: str) -> dict[str, int]:
    rows = report.averages[table]
    return {
        row.name: row.total_ns // row.ranks if row.per_step_ns is None else row.per_step_ns for row in rows
    }


def _step_range(report: Report) -> tuple[int, int]:
    durations = [step.duration_ns for steps in report.job.steady.values() for step in steps.values()]
    return min(durations), max(durations)


def _cells(row: Change) -> list[str]:
    share = "new" if row.before_ns is None else "gone" if row.after_ns is None else ""
    return [
        *("-" if time is None else duration(time) for time in (row.before_ns, row.after_ns)),
        "+" * (row.change_ns > 0) + duration(row.change_ns),
        share or ("" if row.change_pct is None else f"{row.change_pct:+.1f}%"),
    ]
