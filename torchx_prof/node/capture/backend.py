"""What the supervisor asks of a profiler. The agent has the other half, in `agent/backends`."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from torchx_prof.node.capture.state import CaptureState
from torchx_prof.node.capture.window import ScratchFile, TrackedWindow


class Output(NamedTuple):
    """What the profiler made of a window, beyond the files that the agent has announced."""

    files: list[ScratchFile]
    no_trace: str  # the reason to give if there is no trace
    fault: str | None  # the reason to give if steps are lacking
    steps_are_marked: bool
    traces_cuda: bool
    # The nsys that can export the trace, and its own folder if a raw stream is worth another import.
    nsys: str | None = None
    nsys_folder: str | None = None


class NodeBackend(Protocol):
    @property
    def refusal(self) -> str | None:
        """Why it cannot record a window that was not planned at launch."""

    @property
    def holds_reports(self) -> bool:
        """Whether it writes its windows only as the program ends."""

    @property
    def one_trace_per_process(self) -> bool:
        """Whether each of a launcher's processes brings its own trace of a window."""

    @property
    def waitable(self) -> list[int]: ...

    @property
    def running(self) -> bool:
        """Whether a process of the profiler may still write."""

    @property
    def recording(self) -> bool:
        """Whether a window is open in the profiler."""

    @property
    def forced(self) -> bool:
        """Whether it has begun to save a window without the agent's help."""

    @property
    def saved_by_force(self) -> bool:
        """Whether that has gone so far that the program may die."""

    def poll(self) -> None:
        """Look after the profiler: notice its faults, and act where the agent cannot."""

    def program_ended(self, failure: str | None) -> None: ...

    def output(self, window: TrackedWindow) -> Output | None:
        """For a window that has closed. None while the profiler is still writing it."""

    def give_up(self, reason: str) -> None:
        """Nothing more can be saved, so nobody is to wait for the profiler."""

    def kill(self) -> None: ...


class TorchNodeBackend:
    """torch.profiler, which runs in the training process alone. Also for a rank that only counts steps."""

    refusal = None
    one_trace_per_process = True
    holds_reports = running = forced = saved_by_force = False

    def __init__(self, state: CaptureState, steps_are_marked: bool) -> None:
        self._state = state
        self._steps_are_marked = steps_are_marked
        self.waitable: list[int] = []

    @property
    def recording(self) -> bool:
        return any(window.recorders for window in self._state.schedule)

    def poll(self) -> None:
        """There is no process to look after."""

    def program_ended(self, failure: str | None) -> None:
        """The profiler has ended with it."""

    def output(self, window: TrackedWindow) -> Output:
        no_trace = window.cut or "the agent wrote no trace"
        return Output([], no_trace, self._state.fault, self._steps_are_marked, traces_cuda=True)

    def give_up(self, reason: str) -> None:
        self._state.stop_profiling(reason)

    def kill(self) -> None:
        """There is no process to kill."""
