"""The step log: what each training process says of its steps. Times are in microseconds.

A node's log is a file of JSON lines, each a `Batch` of one process.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

SUFFIX = ".steps.jsonl"
TIMED_PHASES = ("data", "gc", "checkpoint", "compile")
# A row sums steps of one kind. Its columns, after which come those of TIMED_PHASES:
FIRST, COUNT, KIND, TIME = range(4)
ROW_LENGTH = 4 + len(TIMED_PHASES)
# A step is `LONG` if it overran, and `PROFILED` if a window was opening, open or closing in it.
USUAL, LONG, PROFILED, SET_UP = range(4)


@dataclass
class Samples:
    """The time at each line of the program. `waiting` has calls that may have waited for a rank or a GPU."""

    working: dict[str, int] = field(default_factory=dict)
    waiting: dict[str, int] = field(default_factory=dict)
    count: int = 0
    phase_lines: dict[str, str] = field(default_factory=dict)  # the commonest in `data` and in `checkpoint`


@dataclass
class LongStep:
    step: int
    time: int
    usual: int  # the length of the steps before it
    phases: list[int]  # by how much each of TIMED_PHASES was longer than in the step before
    samples: Samples
    cpu_wait: int = 0  # while it was sampled
    evaluates: bool = False
    weight: int = 1  # how many steps of about its length it stands for, after thinning


@dataclass
class UsualSamples:
    """Taken over the usual steps from `first` to `last`."""

    first: int
    last: int
    samples: Samples


@dataclass
class Reading:
    """Taken as a step ends. Memory is in bytes."""

    step: int
    elapsed: int
    cpu_wait: int  # since the training thread started
    rss: int
    private: int  # the part of `rss` that no file backs
    gpu_allocated: int = 0
    gpu_reserved: int = 0
    gpu_total: int = 0


@dataclass
class Batch:
    rank: int
    process: str  # tells a restarted process from the one before
    serial: int  # counts the process's batches
    host: str = ""
    gpu: bool = False
    memory_limit: int = 0  # of the job on its host
    rows: list[list[int]] = field(default_factory=list)  # each without its trailing zeros
    long_steps: list[LongStep] = field(default_factory=list)
    usual_samples: list[UsualSamples] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)

    def to_line(self) -> bytes:
        fields = {name: value for name, value in vars(self).items() if value != []}
        return json.dumps(fields, default=vars, separators=(",", ":")).encode() + b"\n"


def padded(row: Sequence[int]) -> list[int]:
    return [*row, *[0] * (ROW_LENGTH - len(row))][:ROW_LENGTH]


def trimmed(row: list[int]) -> list[int]:
    while len(row) > TIME + 1 and not row[-1]:
        row.pop()
    return row


def merge_rows(rows: Iterable[Sequence[int]], width: int) -> list[list[int]]:
    """Sums the full-length rows of one kind within each `width` steps. A window keeps its exact edges."""
    merged: list[list[int]] = []
    latest: dict[int, list[int]] = {}
    for row in rows:
        into = latest.get(row[KIND])
        if into is None or (
            into[FIRST] + into[COUNT] != row[FIRST]
            if row[KIND] == PROFILED
            else into[FIRST] // width != row[FIRST] // width
        ):
            merged.append(into := list(row))
            latest[row[KIND]] = into
            continue
        into[COUNT] += row[COUNT]
        for column in range(TIME, ROW_LENGTH):
            into[column] += row[column]
    return merged


def width_for(steps: int, rows: int) -> int:
    """The least power of two that puts so many steps into about so many rows."""
    return 1 << (max(steps - 1, 0) // rows).bit_length()


def join_batches(batches: Iterable[Batch]) -> list[Batch]:
    """One batch for each process, in the order in which they began. It takes the given ones apart."""
    processes: dict[tuple[int, str], Batch] = {}
    for batch in batches:
        whole = processes.setdefault((batch.rank, batch.process), batch)
        # A batch is read twice if it moves from the node's pulse into its log meanwhile.
        if batch.serial > whole.serial:
            whole.serial, whole.gpu = batch.serial, whole.gpu or batch.gpu
            whole.rows += batch.rows
            whole.long_steps += batch.long_steps
            whole.usual_samples += batch.usual_samples
            whole.readings += batch.readings
    return list(processes.values())


def step_count(batch: Batch) -> int:
    return sum(row[COUNT] for row in batch.rows if len(row) > COUNT)


def end_of(batch: Batch) -> int:
    """The step after the last of a batch as its agent sent it, which has no gaps."""
    return batch.rows[0][FIRST] + step_count(batch) if batch.rows else 0
