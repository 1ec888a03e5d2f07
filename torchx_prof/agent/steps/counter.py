"""Counts steps, and does nothing else until the next step at which something happens."""

from __future__ import annotations

import math
from collections.abc import Callable

from torchx_prof.host.clock import Clock
from torchx_prof.schedule import NEVER

_REPORT_INTERVAL_S = 1.0


class StepCounter:
    """`decide(step)` is called as a due step begins, and returns the next step that is due.

    `report(step)` is called at most once a second as a step begins, and may bring `due` forward.
    `ended(step)` is called for every step.
    """

    def __init__(
        self,
        decide: Callable[[int], int],
        report: Callable[[int], None],
        ended: Callable[[int], None] | None,
        clock: Clock,
    ) -> None:
        self.first = self.step = 0  # the first step, and the one now running
        self.due = NEVER
        self._ended = ended
        self._decide = decide
        self._report = report
        self._report_at = -math.inf
        self._now = clock.monotonic

    def begin(self) -> None:
        """The first step begins. Only the first call counts, and only before any step has ended."""
        if self.step == self.first == self.due:
            self.due = self._decide(self.first)

    def tick(self) -> None:
        """One step ends and the next begins."""
        if self._ended is not None:
            self._ended(self.step)
        self.step += 1
        if self._now() >= self._report_at:
            self._report_at = self._now() + _REPORT_INTERVAL_S
            self._report(self.step)
        if self.step >= self.due:
            self.due = self._decide(self.step)
