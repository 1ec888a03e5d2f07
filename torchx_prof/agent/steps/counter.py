"""Counts steps, and does nothing else until the next step at which something happens."""

from __future__ import annotations

import sys
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

NEVER = sys.maxsize
_REPORT_INTERVAL_S = 1.0


class Window(NamedTuple):
    number: int
    start: int
    stop: int


def parse_windows(steps: str) -> list[Window]:
    if steps in ("all", "api"):
        return [Window(0, 0, NEVER)]
    bounds = (part.split(":") for part in steps.split(","))
    return [Window(number, int(start), int(stop)) for number, (start, stop) in enumerate(bounds)]


class StepCounter:
    """`decide(step)` is called as a due step begins, and returns the next step that is due."""

    def __init__(self, due: int, decide: Callable[[int], int], report: Callable[[int], None]) -> None:
        self.step = 0  # the step now running, which is also the number that have finished
        self.due = due
        self._decide = decide
        self._report = report
        self._report_at = 0.0

    def begin(self) -> None:
        """Step 0 begins. Only the first call counts, and only before any step has ended."""
        if self.step == 0 == self.due:
            self.due = self._decide(0)

    def tick(self) -> None:
        """One step ends and the next begins."""
        self.step += 1
        if monotonic() >= self._report_at:
            self._report_at = monotonic() + _REPORT_INTERVAL_S
            self._report(self.step)
        if self.step >= self.due:
            self.due = self._decide(self.step)
