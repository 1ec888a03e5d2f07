"""A comparison of two runs as text."""

from __future__ import annotations

from collections.abc import Iterator
from difflib import SequenceMatcher

from rich.console import RenderableType

from torchx_prof.analysis.units import duration
from torchx_prof.report.comparison import Change, Comparison
from torchx_prof.report.render.console import BLANK, TABLE_TITLES, kernel_label, safe, table

_LONGEST_PAIR = 100


def render_diff(comparison: Comparison, rows: int = 5) -> Iterator[RenderableType]:
    yield safe(comparison.verdict, "bold")
    for side, report in (("Before", comparison.before), ("After", comparison.after)):
        yield safe(f"{side}, {report.name}: {report.verdict}")
    yield from map(safe, _difference_lines(comparison))
    yield from (safe(note, "yellow") for note in comparison.notes)
    marked = comparison.before.job.marked
    steps = [comparison.step, comparison.mean_step] if marked else [comparison.step]
    sections = [("Per step" if marked else "Per rank", [*steps, *comparison.breakdown])]
    sections.append(("Phase, mean of all ranks", [row for row in comparison.phases if row.change_ns][:rows]))
    for name, title in TABLE_TITLES.items():
        sections.append((title, [row for row in comparison.averages[name] if row.change_ns][:rows]))
    for title, section in sections:
        if section:
            yield BLANK
            cells = ([kernel_label(row.name), *_cells(row)] for row in section)
            yield table([title, *(f"{h:>9}" for h in ("before", "after", "change", "%"))], cells)


def _difference_lines(comparison: Comparison) -> Iterator[str]:
    if comparison.differences:
        yield "The runs differ in:"
    elif comparison.facts_known:
        yield "No difference is on record in the command, the commit, the versions or the options."
    for row in comparison.differences:
        before, after = row.before or "none", row.after or "none"
        if len(before) + len(after) > _LONGEST_PAIR:
            before, after = _without_shared_words(before, after)
        yield f"  {row.name}: {before} -> {after}"


def _without_shared_words(before: str, after: str) -> tuple[str, str]:
    """Leaves what differs in two long commands, with a word on each side."""
    old, new = before.split(" "), after.split(" ")
    changes = SequenceMatcher(None, old, new).get_grouped_opcodes(1)
    spans = [(range(c[0][1], c[-1][2]), range(c[0][3], c[-1][4])) for c in changes]
    return _excerpts(old, [span for span, _ in spans]), _excerpts(new, [span for _, span in spans])


def _excerpts(words: list[str], spans: list[range]) -> str:
    text = " ... ".join(" ".join(words[span.start : span.stop]) for span in spans)
    return "... " * (spans[0].start > 0) + text + " ..." * (spans[-1].stop < len(words))


def _cells(row: Change) -> list[str]:
    share = "new" if row.before_ns is None else "gone" if row.after_ns is None else ""
    return [
        *("-" if time is None else duration(time) for time in (row.before_ns, row.after_ns)),
        "+" * (row.change_ns > 0) + duration(row.change_ns),
        share or (f"{100 * row.change_ns / row.before_ns:+.1f}%" if row.before_ns else ""),
    ]
