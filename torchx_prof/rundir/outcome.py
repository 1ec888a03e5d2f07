"""What the ranks of an attempt share: who failed first, who has arrived where, and how it ended."""

from __future__ import annotations

import os
from typing import NamedTuple

from torchx_prof.rundir.atomic import create_json, read_json, write_json
from torchx_prof.rundir.folder import Attempt


class Failure(NamedTuple):
    rank: int
    exit_code: int
    time_ns: int
    cause: str
    interrupted: bool  # by a signal from outside


def first_failure(attempt: Attempt) -> Failure | None:
    found = read_json(attempt.path / "failure.json")
    return (found and Failure(*(found[name] for name in Failure._fields))) or None


def record_failure(attempt: Attempt, failure: Failure) -> None:
    """A rank that is slow to exit may be overtaken by a peer that it brought down. The earlier one counts."""
    path = attempt.path / "failure.json"
    if not create_json(path, failure._asdict()):
        known = first_failure(attempt)
        if known is None or failure.time_ns < known.time_ns:
            write_json(path, failure._asdict())


def record_end(attempt: Attempt, exit_code: int) -> None:
    write_json(attempt.path / "end.json", {"exit_code": exit_code})


def final_exit_code(attempt: Attempt) -> int | None:
    """None until all of the attempt's files are whole."""
    return (read_json(attempt.path / "end.json") or {}).get("exit_code")


class Barrier:
    """Ranks sign in with a file each. Only one file is polled."""

    def __init__(self, attempt: Attempt, name: str, world_size: int) -> None:
        self._folder = attempt.path / "barriers" / name
        self._passed = self._folder.with_suffix(".json")
        self._world_size = world_size

    def arrive(self, rank: int) -> bool:
        """True for one rank only, once all have arrived."""
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / str(rank)).touch()
        return len(os.listdir(self._folder)) >= self._world_size and create_json(self._passed, {"last": rank})

    def passed(self) -> bool:
        return os.path.exists(self._passed)
