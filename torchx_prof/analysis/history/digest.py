"""All that the step log tells by itself. Once that is known, the log's tables can go."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torchx_prof.analysis.history.input_stall import input_findings
from torchx_prof.analysis.history.memory import memory_findings
from torchx_prof.analysis.history.pauses import PauseGroup, pause_groups
from torchx_prof.analysis.history.slowdown import Slowdown, find_slowdown

if TYPE_CHECKING:
    from torchx_prof.analysis.findings.finding import Finding
    from torchx_prof.analysis.history.model import History

_NAMED_GROUPS = 8


@dataclass
class Digest:
    slowdown: Slowdown | None = None
    groups: list[PauseGroup] = field(default_factory=list)
    memory_growth: list[Finding] = field(default_factory=list)
    input_stall: list[Finding] = field(default_factory=list)

    def first_named(self) -> list[int]:
        """A rank for each cause, whose log the page draws as the evidence."""
        named = [
            self.slowdown.ranks if self.slowdown else [],
            *(group.ranks for group in self.groups[:_NAMED_GROUPS]),
        ]
        named += [finding.ranks for finding in (*self.memory_growth, *self.input_stall)]
        return [ranks[0] for ranks in named if ranks]


def digest_of(history: History, triggered: bool) -> Digest:
    """`triggered` is whether the job's own trigger has opened a window."""
    if not history.judged:
        return Digest()
    slowdown = find_slowdown(history, triggered)
    left_out = range(slowdown.steps.start - 1, slowdown.steps.start + 4) if slowdown else ()
    return Digest(
        slowdown, pause_groups(history, left_out), [*memory_findings(history)], [*input_findings(history)]
    )
