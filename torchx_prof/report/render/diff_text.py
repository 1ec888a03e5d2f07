"""A comparison of two runs as text."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import RenderableType

from torchx_prof.analysis.units import duration
from torchx_prof.report.comparison import Change, Comparison
from torchx_prof.report.render.console import BLANK, TABLE_TITLES, kernel_label, safe, table


def render_diff(comparison: Comparison, rows: int) -> Iterator[RenderableType]:
    yield safe(comparison.verdict, "bold")
    for side, report in (("Before", comparison.before), ("After", comparison.after)):
        yield safe(f"{side}, {report.name}: {report.verdict}")
    yield from (safe(note, "yellow") for note in comparison.notes)
    marked = comparison.before.job.marked
    steps = [comparison.step, comparison.mean_step] if marked else [comparison.step]
    sections = [("Per step" if marked else "Per rank", [*steps, *comparison.breakdown])]
    for name, title in TABLE_TITLES.items():
        sections.append((title, [row for row in comparison.averages[name] if row.change_ns][:rows]))
    for title, section in sections:
        if section:
            yield BLANK
            cells = ([kernel_label(row.name), *_cells(row)] for row in section)
            yield table([title, *(f"{h:>9}" for h in ("before", "after", "change", "%"))], cells)


def _cells(row: Change) -> list[str]:
    share = "new" if row.before_ns is None else "gone" if row.after_ns is None else ""
    return [
        *("-" if time is None else duration(time) for time in (row.before_ns, row.after_ns)),
        "+" * (row.change_ns > 0) + duration(row.change_ns),
        share or ("" if row.change_pct is None else f"{row.change_pct:+.1f}%"),
    ]
