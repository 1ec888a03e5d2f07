"""Keeps the agent's marks until the trace is exported, so that Kineto and its results never see them."""

from __future__ import annotations

import collections
import itertools
import json
import os
from collections.abc import Iterable, Iterator
from time import time_ns
from typing import NamedTuple

from torchx_prof.agent.backends.backend import End
from torchx_prof.notation import PHASE_MARK, SOURCE_MARK

# Above every thread's id.
_FIRST_TRACK = 2**22 + 1


class _Mark(NamedTuple):
    start: int
    end: int
    name: str


class KinetoMarks:
    def __init__(self) -> None:
        # Flat, so that the program's garbage collector has no more objects to count.
        self._fields: list[int | str] = []

    def begin(self, name: str, earlier_ns: int) -> End:
        start, fields = time_ns() - earlier_ns, self._fields
        return lambda: fields.extend((start, max(start, time_ns()), name))

    def events(self, base_ns: int) -> Iterator[bytes]:
        """As JSON, each with a comma after it. Kineto counts the time of day from `base_ns`."""
        kinds = collections.defaultdict(list)
        fields = iter(self._fields)
        for mark in map(_Mark._make, zip(fields, fields, fields, strict=True)):
            kinds[mark.name.partition(" ")[0]].append(mark)
        pid, tids = os.getpid(), itertools.count(_FIRST_TRACK)
        for kind, marks in sorted(kinds.items()):
            marks.sort(key=lambda mark: (mark.start, -mark.end))
            if SOURCE_MARK.startswith(kind):
                marks = list(_one_after_another(marks))
            for track, tid in zip(_tracks(marks, nest=PHASE_MARK.startswith(kind)), tids, strict=False):
                place = f'"pid": {pid}, "tid": {tid}'
                label = json.dumps({"name": kind.replace(":", " ")})
                yield f'\n{{"ph": "M", "name": "thread_name", {place}, "args": {label}}},'.encode()
                for start, end, name in track:
                    yield (
                        f'\n{{"ph": "X", "cat": "user_annotation", "name": {json.dumps(name)}, {place}, '
                        f'"ts": {_microseconds(start - base_ns)}, "dur": {_microseconds(end - start)}, '
                        '"args": {}},'
                    ).encode()


def _one_after_another(marks: list[_Mark]) -> Iterator[_Mark]:
    """A sample that came late reaches back into the mark before it."""
    for mark, following in itertools.pairwise(marks):
        if following.start > mark.start:
            yield mark._replace(end=min(mark.end, following.start))
    yield marks[-1]


def _tracks(marks: Iterable[_Mark], nest: bool) -> list[list[_Mark]]:
    """Perfetto cannot draw two ranges on one track unless one holds the other."""
    tracks: list[tuple[list[_Mark], list[int]]] = []
    for mark in marks:
        for track in tracks:
            ends = track[1]
            while ends and ends[-1] <= mark.start:
                ends.pop()
            if not ends or (nest and mark.end <= ends[-1]):
                break
        else:
            tracks.append(track := ([], []))
        track[0].append(mark)
        track[1].append(mark.end)
    return [track for track, _ in tracks]


def _microseconds(nanoseconds: int) -> str:
    return "{}.{:03}".format(*divmod(max(nanoseconds, 0), 1000))
