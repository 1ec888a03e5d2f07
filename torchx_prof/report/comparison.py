"""Two reports side by side."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec import Struct

from torchx_prof.analysis.units import duration
from torchx_prof.errors import BadInput
from torchx_prof.report.model import BREAKDOWN, ReportModel
from torchx_prof.rundir.facts import RunFacts
from torchx_prof.summary.model import TABLES

# The verdict also gives the mean's change where that is this many points from the median's.
_MEAN_DIFFERS_PCT = 5


class Change(Struct, gc=False):
    name: str
    before_ns: int | None  # None where a run lacks the name
    after_ns: int | None
    change_ns: int
    change_pct: float | None


class Difference(Struct, gc=False):
    """A fact on which the runs differ: the command, the commit, a version or a profile option."""

    name: str
    before: str | None  # None where a run has no such fact
    after: str | None


def differences(before: RunFacts | None, after: RunFacts | None) -> list[Difference]:
    if before is None or after is None:
        return []
    old, new = before.labelled(), after.labelled()
    # An older folder lacks some facts only because they were not recorded then.
    both_recorded = before.command is not None and after.command is not None
    names = [name for name in old | new if both_recorded or (name in old and name in new)]
    old_options, new_options = before.labelled_options(), after.labelled_options()
    names += [name for name in old_options if name in new_options]
    old, new = old | old_options, new | new_options
    return [
        Difference(name, old.get(name), new.get(name)) for name in names if old.get(name) != new.get(name)
    ]


def change(name: str, before: int | None, after: int | None) -> Change:
    difference = (after or 0) - (before or 0)
    return Change(name, before, after, difference, round(100 * difference / before, 2) if before else None)


def changes(before: Mapping[str, int], after: Mapping[str, int]) -> list[Change]:
    """The largest first, whichever way it goes."""
    rows = (change(name, before.get(name), after.get(name)) for name in before.keys() | after.keys())
    return sorted(rows, key=lambda row: (-abs(row.change_ns), row.name))


class Comparison:
    """Figures are per step, so the runs may differ in length. Without step marks they are per rank."""

    def __init__(self, before: ReportModel, after: ReportModel) -> None:
        for report in (before, after):
            if not report.job.steady:
                raise BadInput(f"{report.name} has no events to compare. {' '.join(report.problems()[:1])}")
        if before.job.marked != after.job.marked:
            unmarked = after if before.job.marked else before
            raise BadInput(
                f"{unmarked.name} has no step marks, and the other run has. Record both with them."
            )
        self.before, self.after = before, after
        self.differences = differences(before.loaded.facts, after.loaded.facts)
        self.step = change("step" if before.job.marked else "span", before.job.step_ns, after.job.step_ns)
        self.mean_step = change("mean step", before.job.mean_step_ns, after.job.mean_step_ns)
        self.breakdown = [
            change(
                name.removesuffix("_ns"),
                getattr(before.typical_step, name),
                getattr(after.typical_step, name),
            )
            for name in (BREAKDOWN if before.job.has_gpu and after.job.has_gpu else ())
        ]
        phases = changes(before.phases, after.phases) if before.phases and after.phases else []
        self.phases = [row for row in phases if row.before_ns or row.after_ns]
        self.averages = {table: changes(_times(before, table), _times(after, table)) for table in TABLES}

    @property
    def facts_known(self) -> bool:
        """Whether an empty `differences` means that the runs were made alike."""
        return all("command" in report.facts for report in (self.before, self.after))

    def exceeding(self, limit_pct: float) -> Change | None:
        """The median hides pauses, and the mean can hide a slower usual step, so both must pass."""
        rows = (self.step, self.mean_step)
        return next((row for row in rows if 100 * row.change_ns > limit_pct * (row.before_ns or 0)), None)

    def exceeds(self, limit_pct: float) -> bool:
        return self.exceeding(limit_pct) is not None

    @property
    def verdict(self) -> str:
        text = _in_words("A step" if self.before.job.marked else "The trace", self.step)
        if abs((self.mean_step.change_pct or 0) - (self.step.change_pct or 0)) >= _MEAN_DIFFERS_PCT:
            text += f" {_in_words('The mean step', self.mean_step)}"
        return text

    @property
    def notes(self) -> list[str]:
        reports = (self.before, self.after)
        notes = [f"{report.name}: {line}" for report in reports for line in report.problems()[:3]]
        sources = [{w.source for rank in report.job.ranks for w in rank.windows} for report in reports]
        if sources[0] != sources[1]:
            notes.append("The runs used different profilers, which differ in overhead and in kernel names.")
        old, new = (report.loaded.facts and report.loaded.facts.git for report in reports)
        if old and old == new and old.dirty and self.before.loaded.paths != self.after.loaded.paths:
            notes.append(f"Both runs had uncommitted changes to {old.short}, so their code may differ.")
        (low, high), (other_low, other_high) = map(_step_range, reports)
        if (
            self.step.change_ns
            and low <= self.after.job.step_ns <= high
            and other_low <= self.before.job.step_ns <= other_high
        ):
            notes.append("The change is within the spread of the steps in each run.")
        return notes


def _in_words(subject: str, row: Change) -> str:
    before, after = row.before_ns or 0, row.after_ns or 0
    if before == after:
        return f"{subject} takes {duration(after)} in both runs."
    how = f"{100 * abs(after - before) / before:.1f}% {'longer' if after > before else 'shorter'}"
    return f"{subject} is {how}: {duration(before)} before, {duration(after)} after."


def _times(report: ReportModel, table: str) -> dict[str, int]:
    rows = report.averages[table]
    return {
        row.name: row.total_ns // row.ranks if row.per_step_ns is None else row.per_step_ns for row in rows
    }


def _step_range(report: ReportModel) -> tuple[int, int]:
    durations = [step.duration_ns for steps in report.job.steady.values() for step in steps.values()]
    return min(durations), max(durations)
