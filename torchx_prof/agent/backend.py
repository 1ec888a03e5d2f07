"""What the recorder asks of a profiler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

End = Callable[[], object]


class Unavailable(Exception):
    """This window cannot be recorded, though a later one may be. The message says why."""


class Backend(Protocol):
    warm_up_steps: int
    # Whether only the thread that opened a window can close it.
    tied_to_thread: bool

    def warm_up(self) -> None:
        """A window opens at the next step."""

    def open(self, window: int) -> None: ...

    def begin_step(self, step: int) -> None: ...

    def end_step(self) -> None: ...

    def nested_range(self, name: str) -> End:
        """Begin a range that ends on this thread, after those begun inside it."""

    def free_range(self, name: str) -> End:
        """Begin a range that may end anywhere."""

    def close(self, window: int, cut: bool) -> None:
        """End the capture and announce its files."""

    def summarize(self, steps: range) -> None:
        """The window has closed, and there is time for slow work."""

    def secure(self) -> None:
        """The window has closed, and the process may die without running exit handlers."""

    def abandon(self) -> None:
        """Stop whatever still runs, a warm-up for one."""
