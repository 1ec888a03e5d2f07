"""What the recorder asks of a profiler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from torchx_prof.schedule import Window

End = Callable[[], object]


class Unavailable(Exception):
    """This window cannot be recorded, though a later one may be. The message says why."""


class Backend(Protocol):
    warm_up_steps: int
    # Whether only the thread that opened a window can close it.
    tied_to_thread: bool

    @property
    def closing(self) -> bool:
        """Whether the window that closed last would be lost if the process died now."""

    def warm_up(self, window: Window, in_first_step: bool) -> None:
        """The window opens at the next step."""

    def open(self, window: int) -> None: ...

    def begin_step(self, step: int) -> None: ...

    def end_step(self) -> None: ...

    def nested_range(self, name: str) -> End:
        """Begin a range that ends on this thread, after those begun inside it."""

    def free_range(self, name: str) -> End:
        """Begin a range that may end anywhere."""

    def mark(self, name: str, earlier_ns: int) -> End:
        """Begin one of the agent's own marks, as of `earlier_ns` ago. Any thread may begin and end it."""

    def close(self, window: int, cut: bool) -> None:
        """End the capture, or begin to, and announce its files."""

    def summarize(self, steps: range) -> None:
        """The window has closed, and there is time for slow work."""

    def secure(self, limit_s: float) -> None:
        """The window has closed, and the process may die without running exit handlers."""

    def before_exit(self) -> None:
        """Let the work on other threads finish."""

    def abandon(self) -> None:
        """Stop whatever still runs, a warm-up for one."""
