"""A window as the supervisor follows it, through all the processes that record it."""

from __future__ import annotations

from typing import NamedTuple

from torchx_prof import protocol
from torchx_prof.node.record import shortened
from torchx_prof.rundir.status import FileKind, Origin, WindowStatus
from torchx_prof.schedule import Schedule, Window, WindowState


class ScratchFile(NamedTuple):
    kind: FileKind
    path: str
    pid: int = 0  # of the training process that wrote it, if one did


class TrackedWindow(Window):
    """Its state says what is to be done next. The other fields are what its saving and its verdict need."""

    def __init__(self, id: int, steps: range) -> None:
        super().__init__(id, steps)
        self.origin: Origin = "planned"
        # How many windows opened before it, which is how nsys numbers its reports. None until it opens.
        self.position: int | None = None
        self.recorders: set[int] = set()  # the processes that have opened it and not closed it
        self.finished_steps: set[int] = set()
        self.steppers: set[int] = set()  # the processes that finished a step in it
        self.used_cuda = False
        self.cut: str | None = None  # why it ended early, or did not open
        self.cut_by_exit = False
        self.late: str | None = None  # why its first steps may be lacking
        self.missed: str | None = None  # why it opened after its first step
        self.closing_since: float | None = None  # when an agent began to close it
        self.files: list[ScratchFile] = []  # those that wait to be saved
        self.save_orders = 0
        self.result: WindowStatus | None = None

    @property
    def is_recording(self) -> bool:
        """Also while an agent is closing it."""
        return bool(self.recorders) and self.cut is None

    def cut_short(self, reason: str) -> None:
        """For a window that its agents will not close."""
        if self.recorders:
            self.cut = self.cut or reason
            self._close()

    def hear(self, event: protocol.WindowEvent, now: float) -> None:
        match event:
            case protocol.Opening() if self.state is WindowState.PLANNED:
                self.move_to(WindowState.OPENING)
            case protocol.Late():
                self.late = event.text
            case protocol.Missed():
                self.missed = event.text
            case protocol.Opened():
                self.recorders.add(event.pid)
                # If another process has closed or cut it, this one only adds to what is saved.
                ending = self.state is WindowState.CLOSING or self.cut is not None
                self.move_to(WindowState.CLOSING if ending else WindowState.OPEN)
            case protocol.Step():
                self.finished_steps.add(event.step)
                self.steppers.add(event.pid)
            case protocol.Closing():
                self.closing_since = self.closing_since or now
                self._close()
            case protocol.File():
                self.files.append(ScratchFile(event.kind, event.path, event.pid))
                self._close()
            case protocol.Closed():
                self.recorders.discard(event.pid)
                self.used_cuda |= event.cuda
                self.finished_steps.update(range(*event.steps))
                if event.cut and not self.cut:
                    self.cut, self.cut_by_exit = shortened(event.cut), event.by_exit
                if self.position is None:
                    self.move_to(WindowState.LOST)
                self._close()

    def _close(self) -> None:
        if self.position is not None:
            self.move_to(WindowState.CLOSING)


class TrackedSchedule(Schedule[TrackedWindow]):
    def __init__(self, steps: str) -> None:
        super().__init__(TrackedWindow, steps)

    @property
    def opened(self) -> int:
        return sum(window.position is not None for window in self)

    @property
    def awaits_files(self) -> bool:
        """Whether a window is over, and the profiler has yet to finish writing it."""
        return any(not window.is_recording for window in self.in_state(WindowState.CLOSING))

    def hear(self, event: protocol.WindowEvent, now: float) -> None:
        window = self[event.window]
        if isinstance(event, protocol.Opened):
            self._number(window)
        window.hear(event, now)

    def close_without_agent(self, window: TrackedWindow, cut: str | None) -> None:
        """The profiler has recorded it, though perhaps no agent has ever said so."""
        self._number(window)
        window.cut, window.cut_by_exit = cut, False
        window.move_to(WindowState.CLOSING)

    def _number(self, window: TrackedWindow) -> None:
        if window.position is None:
            window.position = self.opened
