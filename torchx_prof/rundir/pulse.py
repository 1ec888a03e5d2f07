"""A node's pulse: where its ranks are now, and the part of its step log that is not yet appended.

The file is overwritten in place and keeps its size, so a reader's cached look-up or size hides nothing.
"""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path

from torchx_prof import json_lines
from torchx_prof.rundir import typed

SUFFIX = ".pulse"
SIZE = 2**18
# A node writes its pulse and reads the latest request this often.
INTERVAL_S = 3.0
# Ends the content. What follows is left from longer ones.
END = b"\0"
_TRIES = 3


@dataclass
class RankPulse:
    rank: int
    steps_seen: int = 0
    step: int | None = None  # the one now running; None until one has ended
    last_step_ns: int = 0  # Unix time at which that began
    step_us: int = 0  # the mean of the last seconds
    short_step_us: int = 0  # the least that steps may soon take on average
    profiled: bool = False
    refusal: str | None = None  # why it takes no further window
    holds_reports: bool = False  # its nsys writes them only as the job ends
    window: int | None = None  # that of the latest request it has heard
    window_state: str | None = None  # a WindowState, or `refused`
    ended: bool = False
    # The latest requests for stacks that it has heard of, has answered, and has ended a step after.
    heard: int = 0
    answered: int = 0
    resumed: int = 0


@dataclass
class NodePulse:
    host: str
    time_ns: int
    ranks: list[RankPulse] = field(default_factory=list)

    def to_line(self) -> bytes:
        return json_lines.encode(**vars(self))


def files_in(watch: Path, suffix: str) -> list[Path]:
    try:
        return [watch / name for name in sorted(os.listdir(watch)) if name.endswith(suffix)]
    except OSError:
        return []


def read_pulse(path: Path) -> NodePulse | None:
    # A read can meet a write half way.
    for _ in range(_TRIES):
        with contextlib.suppress(OSError, TypeError), path.open("rb") as file:
            return typed.from_json(NodePulse, json_lines.decode(file.readline(SIZE)))
    return None


def read_pulses(watch: Path) -> list[NodePulse]:
    return [pulse for path in files_in(watch, SUFFIX) if (pulse := read_pulse(path))]


def unappended_lines(path: Path) -> list[bytes]:
    """Raises OSError."""
    return path.read_bytes().partition(END)[0].splitlines()[1:]
