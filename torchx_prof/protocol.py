"""The messages between a rank's supervisor and its agents. A launcher's processes each have an agent.

Events go from an agent to the supervisor, as JSON lines on a FIFO in scratch.
Orders go from the supervisor to all agents, as numbered files in scratch, so a late agent finds them too.
Both ways work on a full disk, and take messages of any length.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torchx_prof import json_lines
from torchx_prof.rundir import typed
from torchx_prof.rundir.crash import Crash
from torchx_prof.rundir.status import FileKind
from torchx_prof.rundir.step_log import Batch

# Names in the scratch folder. The supervisor creates both.
EVENTS = "events"
ORDERS = "orders"

# A pipe keeps a write of up to this size whole, so lines from several processes never mix.
_PIPE_BUF = 4096
# Quoting a piece of a line can double its length.
_FRAGMENT_LENGTH = 1900


@dataclass
class Event:
    pid: int = field(default_factory=os.getpid, kw_only=True)


@dataclass
class Imported(Event):
    """A process that could take on the agent has imported torch."""

    versions: dict[str, str] = field(default_factory=dict)  # of Python, torch, CUDA and NCCL


class Loaded(Event):
    """A process has taken on the agent."""


@dataclass
class Progress(Event):
    """Sent about once a second outside a window."""

    steps: int  # the number of the step that begins


@dataclass
class Numbered(Event):
    """`first_step=auto`: the number that the process's first step turned out to have."""

    first_step: int


@dataclass
class Logged(Event):
    """More of the step log. Sent about once a second, and as a step overruns."""

    batch: Batch
    idle_us: int  # since the last of its steps ended


@dataclass
class Guard(Event):
    """The signals that would end the process, were it not for the agent's handler."""

    signals: list[int]


@dataclass
class Note(Event):
    """A warning for the rank's status."""

    text: str


@dataclass
class Fault(Event):
    """Profiling is off in this process."""

    text: str


class Stuck(Event):
    """nsys has not taken the events, and the agent waits no longer."""


class Finished(Event):
    """`after=exit`: the last window is closed, and the agent waits for `Release`."""


@dataclass
class CollectiveTimeout(Event):
    """The shortest of the process's groups. A rank that waits this long is ended by torch."""

    seconds: int


@dataclass
class Crashed(Event):
    """The process is ending with an exception or a code other than 0."""

    crash: Crash


@dataclass
class Exit(Event):
    steps: int
    exception: str | None  # the type of the uncaught one


@dataclass
class WindowEvent(Event):
    window: int


class Opening(WindowEvent):
    """The window opens at the next step."""


@dataclass
class Late(WindowEvent):
    """nsys has not started in time. Steps get marks once it has."""

    text: str


@dataclass
class Missed(WindowEvent):
    """The window's first steps were over before it could open."""

    text: str


@dataclass
class Opened(WindowEvent):
    rank: int | None  # None unless a launcher gave the process one


@dataclass
class Step(WindowEvent):
    """A step has finished inside the window."""

    step: int


class Closing(WindowEvent):
    """The agent begins to end the capture."""


@dataclass
class File(WindowEvent):
    """A whole file in scratch."""

    kind: FileKind
    path: str


@dataclass
class Closed(WindowEvent):
    """Follows the window's `File` events; nsys may still be stopping. Without `Opened`, it never opened."""

    steps: list[int]  # the first that finished, and the one after the last
    cut: str | None  # why the window ended early
    cuda: bool  # whether torch has used a GPU
    by_exit: bool = False  # the cut is the program's own exit, whose code the agent cannot know


@dataclass
class Order:
    """On a full disk only an order's kind arrives, so one that must get through has defaults."""


@dataclass
class Stop(Order):
    """Close the open window at the next step, and open no other."""

    reason: str = "the job is ending"


class Abandon(Order):
    """nsys is gone, or no longer watched: do not wait for it."""


class Release(Order):
    """`after=exit`: every rank's traces are whole."""


@dataclass
class AddWindow(Order):
    window: int
    start: int
    stop: int


@dataclass
class _Fragment(Event):
    """A piece of an event that is too long for one write."""

    token: str  # the same in all pieces of one event
    index: int
    count: int
    text: str


_Message = TypeVar("_Message", Event, Order)


def _name(kind: type) -> str:
    return kind.__name__.strip("_").lower()


def _kinds(base: type[_Message]) -> dict[str, type[_Message]]:
    return {_name(kind): kind for kind in globals().values() if type(kind) is type and issubclass(kind, base)}


_EVENTS, _ORDERS = _kinds(Event), _kinds(Order)


def _build(kind: type[_Message] | None, fields: object) -> _Message | None:
    """None for what is not a message of ours."""
    return None if kind is None else typed.or_none(kind, fields)


def encode_event(event: Event) -> list[bytes]:
    """Lines that each fit one write."""
    line = json_lines.encode(event=_name(type(event)), **vars(event))
    if len(line) <= _PIPE_BUF:
        return [line]
    token, starts = os.urandom(6).hex(), range(0, len(line), _FRAGMENT_LENGTH)
    pieces = (line[start : start + _FRAGMENT_LENGTH].decode() for start in starts)
    fragments = (_Fragment(token, index, len(starts), piece) for index, piece in enumerate(pieces))
    return [line for fragment in fragments for line in encode_event(fragment)]


class EventDecoder:
    def __init__(self) -> None:
        self._pieces: dict[str, dict[int, str]] = {}

    def decode(self, message: dict[str, Any]) -> Event | None:
        """None for a line that is no event, or not the last piece of one."""
        event = _build(_EVENTS.get(str(message.get("event"))), message)
        if not isinstance(event, _Fragment):
            return event
        pieces = self._pieces.setdefault(event.token, {})
        pieces[event.index] = event.text
        if len(pieces) < event.count:
            return None
        del self._pieces[event.token]
        return self.decode(json_lines.decode("".join(map(pieces.__getitem__, sorted(pieces))).encode()) or {})


def write_order(scratch: str | os.PathLike[str], number: int, order: Order) -> None:
    """Orders are numbered from 0, with no gap. Raises OSError where not even an empty file can be made."""
    draft = os.path.join(scratch, ORDERS, "draft")
    with open(draft, "wb", buffering=0) as file, contextlib.suppress(OSError):
        file.write(json_lines.encode(**vars(order)))
    os.replace(draft, os.path.join(scratch, ORDERS, f"{number}.{_name(type(order))}"))


def read_orders(scratch: str, first: int) -> Iterator[Order | None]:
    """Those from number `first` on, with None for one that cannot be made out. Raises OSError."""
    folder = os.path.join(scratch, ORDERS)
    kinds = dict(name.split(".", 1) for name in os.listdir(folder) if "." in name)
    while (kind := kinds.get(str(first))) is not None:
        with open(os.path.join(folder, f"{first}.{kind}"), "rb") as file:
            fields = json_lines.decode(file.read())
        yield _build(_ORDERS.get(kind), fields or {})
        first += 1
