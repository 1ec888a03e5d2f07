"""The windows of one rank. The supervisor and each agent keep a schedule, and agree on the ids."""

from __future__ import annotations

import bisect
import enum
import sys
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from torchx_prof.notation import STEP_SPAN, parse_windows, spell_span

# A step that no program reaches.
NEVER = sys.maxsize


class WindowState(enum.Enum):
    PLANNED = "planned"
    OPENING = "opening"  # the profiler is starting, a step ahead
    OPEN = "open"
    CLOSING = "closing"  # its last step is over or it was cut, and the profiler's files are not whole yet
    SAVING = "saving"  # its files are on their way to the run folder
    SAVED = "saved"
    LOST = "lost"  # it has no usable trace


# Under a launcher several processes record one window, so a late one can open it again.
_NEXT = {
    WindowState.PLANNED: {WindowState.OPENING, WindowState.OPEN, WindowState.CLOSING, WindowState.LOST},
    WindowState.OPENING: {WindowState.OPEN, WindowState.CLOSING, WindowState.LOST},
    WindowState.OPEN: {WindowState.CLOSING},
    WindowState.CLOSING: {WindowState.SAVING},
    WindowState.SAVING: {WindowState.SAVED, WindowState.LOST, WindowState.OPEN, WindowState.CLOSING},
    WindowState.SAVED: {WindowState.OPEN, WindowState.CLOSING},
    WindowState.LOST: {WindowState.OPEN, WindowState.CLOSING},
}


class Window:
    def __init__(self, id: int, steps: range) -> None:
        """`id` never changes. It is the N of `window-N` in the run folder."""
        self.id = id
        self.steps = steps
        self._state = WindowState.PLANNED

    @property
    def state(self) -> WindowState:
        return self._state

    def move_to(self, state: WindowState) -> None:
        if state is not self._state and state not in _NEXT[self._state]:
            raise RuntimeError(f"window {self.id} cannot go from {self._state.value} to {state.value}")
        self._state = state

    def __str__(self) -> str:
        return spell_span(self.steps, STEP_SPAN)


_Window = TypeVar("_Window", bound=Window)


class Schedule(Generic[_Window]):
    """Iterates in the order of the steps, which a window that is added later need not share with the ids."""

    def __init__(self, kind: Callable[[int, range], _Window], steps: str | None) -> None:
        """`steps` is the option. `all` and `api` are one window with no last step, and None is no window."""
        self._kind = kind
        self._by_id: dict[int, _Window] = {}
        self._in_order: list[_Window] = []
        for planned in [] if steps in (None, "none") else parse_windows(str(steps)) or [range(NEVER)]:
            self.add(planned)

    def add(self, steps: range, id: int | None = None) -> _Window:
        """Only the supervisor chooses an id. Raises ValueError for steps that are not free."""
        id = max(self._by_id, default=-1) + 1 if id is None else id
        position = bisect.bisect(self._in_order, steps.start, key=lambda window: window.steps.start)
        for other in self._in_order[max(position - 1, 0) : position + 1]:
            if other.steps.start < steps.stop and steps.start < other.steps.stop:
                raise ValueError(f"steps {spell_span(steps, STEP_SPAN)} overlap window {other.id}")
        if not steps or id in self._by_id:
            raise ValueError(f"window {id} exists already" if steps else "a window needs a step")
        window = self._by_id[id] = self._kind(id, steps)
        self._in_order.insert(position, window)
        return window

    def first(self, *states: WindowState) -> _Window | None:
        return next((window for window in self._in_order if window.state in states), None)

    def in_state(self, *states: WindowState) -> list[_Window]:
        return [window for window in self._in_order if window.state in states]

    def __getitem__(self, id: int) -> _Window:
        return self._by_id[id]

    def __iter__(self) -> Iterator[_Window]:
        return iter(self._in_order)

    def __len__(self) -> int:
        return len(self._in_order)
