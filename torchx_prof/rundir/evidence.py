"""What one look at a rank shows: its stacks, its last collectives, its helper processes and its GPU.

A stack lists its calls with the outermost first, like `train.py:42 in save`. It holds no variables.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

# `gil`: it runs no Python, since native code holds the GIL. `unseen`: it lives, but shows no stack.
# `silent`: its supervisor does not answer. `no_dump`: others' Flight Recorder dumps lack its own.
RankState = Literal["running", "gil", "stopped", "ended", "unseen", "silent", "no_dump"]
# These may end on one member before the others have entered them.
_ROOTED = ("broadcast", "_broadcast_oop", "reduce", "_reduce_oop", "gather", "scatter", "coalesced", "")


@dataclass
class ProcessGroup:
    name: str  # the same on all members
    description: str = ""
    members: list[int] = field(default_factory=list)  # see `packed`; empty if unknown
    entered: int = 0  # the number of the last collective that this rank has entered
    # `entered` comes from torch's counter, which sends and receives overwrite.
    from_counter: bool = False
    has_p2p: bool = False


@dataclass
class Call:
    group: int  # its place in `FlightRecord.groups`
    number: int  # among the group's collectives, or its sends and receives
    operation: str  # as torch names it
    # `over`: it has ended, and torch does not say whether it failed.
    state: Literal["queued", "started", "done", "over"] = "queued"
    size: str = ""  # empty where members may differ in it
    peer: int | None = None
    out_of_turn: bool = False  # the rank has made this call before, but never after the one before it
    source: str | None = None

    @property
    def is_p2p(self) -> bool:
        return self.operation in ("send", "recv")

    @property
    def needs_all(self) -> bool:
        """Whether it ends on no member until all have begun it."""
        return not self.is_p2p and self.operation not in _ROOTED


@dataclass
class FlightRecord:
    """The end of PyTorch's Flight Recorder: the unfinished calls and the last finished ones, in order."""

    groups: list[ProcessGroup] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    # In Unix time, and 0 where there is none.
    last_call_ns: int = 0
    waiting_since_ns: int = 0


@dataclass
class Thread:
    name: str
    stack: list[str]


@dataclass
class Helper:
    """A process that the rank has started."""

    pid: int
    state: RankState
    stack: list[str] = field(default_factory=list)
    source: str | None = None
    loads: bool = False  # it is a DataLoader's worker, and is not waiting for work
    busy: bool = False


@dataclass
class GpuState:
    device: int
    own: bool = False  # the rank is known to use it
    answers: bool = True
    util_pct: int | None = None
    memory_used_bytes: int | None = None
    power_w: int | None = None
    sm_clock_mhz: int | None = None
    throttle_reasons: int | None = None
    ecc_errors: int | None = None  # uncorrected, since the driver was loaded


@dataclass
class RankEvidence:
    rank: int
    state: RankState
    host: str | None = None
    pid: int | None = None
    time_ns: int = 0
    step: int | None = None  # the one now running; None until one has ended
    idle_ms: int = 0  # since the last step ended, or the program started
    stands: bool = False  # for much longer than its usual step
    world: int = 0  # the first rank of its torch.distributed world
    launched_of: int = 0  # that world's size, where a launcher inside the task numbered the ranks
    # Of the training thread:
    stack: list[str] = field(default_factory=list)
    source: str | None = None
    may_wait: bool = False  # for other ranks, to judge by the stack
    busy: bool = False
    in_kernel: bool = False  # in a system call that no signal interrupts
    in_profiler: bool = False  # it opens or saves a window
    native: list[str] = field(default_factory=list)  # the calls below the last of `stack`
    threads: list[Thread] = field(default_factory=list)  # the others
    helpers: list[Helper] = field(default_factory=list)
    record: FlightRecord | None = None
    gpus: list[GpuState] = field(default_factory=list)
    raised: str | None = None  # an uncaught exception, where the process has not exited since
    remark: str | None = None  # how it ended, or why nothing is known of it


@dataclass
class Answer:
    """A supervisor's answer to a request for stacks. It has several ranks where its task is a launcher."""

    request: int
    task: int
    ranks: list[RankEvidence]


def packed(ranks: Sequence[int]) -> list[int]:
    """Start, stop and step of each evenly spaced run. A large job's groups are long, and regular."""
    runs: list[int] = []
    for rank in ranks:
        if runs and rank == runs[-2]:
            runs[-2] += runs[-1]
        elif runs and runs[-2] - runs[-3] == runs[-1] and rank != runs[-3]:
            runs[-1] = rank - runs[-3]
            runs[-2] = rank + runs[-1]
        else:
            runs += (rank, rank + 1, 1)
    return runs


def runs_of(members: Sequence[int]) -> list[range]:
    return [range(*members[at : at + 3]) for at in range(0, len(members) - 2, 3) if members[at + 2]]


def unpacked(members: Sequence[int]) -> Iterable[int]:
    return itertools.chain.from_iterable(runs_of(members))
