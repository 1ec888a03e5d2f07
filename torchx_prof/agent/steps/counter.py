"""Counts steps, and does nothing else until the next step at which something happens."""

from __future__ import annotations

import math
from collections.abc import Callable

from torchx_prof.host.clock import Clock

_REPORT_INTERVAL_S = 1.0


class StepCounter:
    """`decide(step)` is called as a due step begins, and returns the next step that is due.

    `report(steps)` is called at most once a second, and may bring `due` forward.
    """

    def __init__(
        self, due: int, decide: Callable[[int], int], report: Callable[[int], None], clock: Clock
    ) -> None:
        self.step = 0  # the step now running, which is also the number that have finished
        self.due = due
        self._decide = decide
        self._report = report
        self._report_at = -math.inf
        self._now = clock.monotonic

    def begin(self) -> None:
        """Step 0 begins. Only the first call counts, and only before any step has ended."""
        if self.step == 0 == self.due:
            self.due = self._decide(0)

    def tick(self) -> None:
        """One step ends and the next begins."""
        self.step += 1
        if self._now() >= self._report_at:
            self._report_at = self._now() + _REPORT_INTERVAL_S
            self._report(self.step)
        if self.step >= self.due:
            self.due = self._decide(self.step)
