"""Runs the saving of one window after another, each stage against a deadline."""

from __future__ import annotations

import collections
import contextlib
import subprocess
from typing import NamedTuple

from torchx_prof.host.children import ChildProcesses
from torchx_prof.host.clock import Clock
from torchx_prof.host.runtime import python_command
from torchx_prof.json_lines import LineReader, encode
from torchx_prof.node import signals
from torchx_prof.node.capture import verdict
from torchx_prof.node.record import RankRecord
from torchx_prof.rundir.status import FileKind, WindowStatus


class SaveOrder(NamedTuple):
    """What the supervisor asks of the worker that saves a window."""

    run_dir: str
    run_key: str
    attempt: int
    rank: int
    host: str
    scratch: str
    window: int
    # Kind, path, and a tag that tells a launcher's processes apart.
    files: list[tuple[FileKind, str, str]]
    steps: list[int] | None  # None where no agent counted them
    processes: int  # how many finished a step in the window
    cut: str | None
    fault: str | None  # what went wrong with the profiler; the reason if steps are lacking
    no_trace: str  # the reason to give if `files` holds no trace
    nsys: str | None
    nsys_folder: str | None  # None where a raw stream is not worth another import
    expects_cuda: bool
    expects_counters: bool
    steps_are_marked: bool
    missed: str | None = None  # why the window opened after its first step


class SaveQueue:
    def __init__(self, children: ChildProcesses, record: RankRecord, timeout_s: int, clock: Clock) -> None:
        self._clock = clock
        self.results: dict[int, WindowStatus] = {}
        self.keep_scratch = False
        self._children = children
        self._record = record
        self._timeout_s = timeout_s
        self._orders: collections.deque[SaveOrder] = collections.deque()
        self._output: LineReader | None = None

    @property
    def busy(self) -> bool:
        return bool(self._orders)

    @property
    def waitable(self) -> list[int]:
        return self._output.waitable if self._output else []

    def add(self, order: SaveOrder) -> None:
        self._orders.append(order)

    def holds(self, window: int) -> bool:
        return any(order.window == window for order in self._orders)

    def poll(self) -> bool:
        """Whether there is news."""
        news = self._output is not None and self._listen(self._output)
        if self._orders and self._output is None:
            self._start(self._orders[0])
        return news

    def _start(self, order: SaveOrder) -> None:
        pipe = subprocess.PIPE
        self._process = self._children.start(python_command("workers.save"), stdin=pipe, stdout=pipe)
        assert self._process.stdin is not None and self._process.stdout is not None
        with contextlib.suppress(OSError), self._process.stdin as orders:
            orders.write(encode(**order._asdict()))
        self._output = LineReader(self._process.stdout.fileno())
        self._deadline = self._clock.monotonic() + self._timeout_s
        self._earlier = self.results.get(order.window)
        self._latest = WindowStatus(order.window, "pending")

    def _listen(self, output: LineReader) -> bool:
        index, messages = self._orders[0].window, output.messages()
        for message in messages:
            self._deadline = self._clock.monotonic() + self._timeout_s
            self.keep_scratch |= message.get("keep_scratch", False)
            if "note" in message:
                self._record.note(message["note"])
            else:
                self._update(WindowStatus.from_json(message["window"]))
        late = self._clock.monotonic() > self._deadline
        if not (late or (output.ended and self._process.poll() is not None)):
            return bool(messages)
        self._children.kill_group(self._process)
        if late:
            self._cut_short(f"saving window {index} took over {self._timeout_s} s; raise `save_timeout`")
        elif self._process.returncode or self._latest.status == "pending":
            self._cut_short(
                f"the process that saves window {index} {signals.ending(self._process.returncode)}"
            )
        self._orders.popleft()
        self._output = None
        return True

    def _update(self, window: WindowStatus) -> None:
        self._latest = window
        self.results[window.index] = verdict.merge(self._earlier, window) if self._earlier else window

    def _cut_short(self, problem: str) -> None:
        if self._latest.status != "pending":
            self._record.warn(f"{problem}; reducing the trace is left to `torchx-prof report`")
        elif self._latest.files:
            self._update(self._latest.interrupted(problem))
        else:
            self.keep_scratch = True
            self._update(
                self._latest.interrupted(f"{problem}; its files are kept in {self._orders[0].scratch}")
            )
