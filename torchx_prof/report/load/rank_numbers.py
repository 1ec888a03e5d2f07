"""Decides which rank each process of each loose file is."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from dataclasses import dataclass

from torchx_prof.report.load.trace_file import Reading
from torchx_prof.report.load.window_numbers import overlap, step_numbers
from torchx_prof.summary.model import WindowSummary

RANK_IN_NAME = re.compile(r"(?<![a-z])(?<!local.)rank[-_.]?(\d{1,7})(?!\d)", re.IGNORECASE)
# `tensorboard_trace_handler` names each window's file for the worker and the time.
_WORKER_IN_NAME = re.compile(r"(.+)\.\d{10,}\.pt\.trace\.json(?:\.gz)?")


@dataclass
class Member:
    """One process of one file. A file that cannot be read has no window."""

    reading: Reading
    window: WindowSummary | None

    @property
    def worker(self) -> str | None:
        found = _WORKER_IN_NAME.fullmatch(self.reading.path.name)
        return found[1] if found else None


def number_ranks(readings: list[Reading], notes: list[str]) -> tuple[dict[int, list[Member]], list[Member]]:
    """Each rank's members, and the unreadable files that belong to no rank."""
    ranks: dict[int, list[Member]] = defaultdict(list)
    unnumbered, strays = [], []
    # Files with events choose first, so that a stray file cannot take a real rank's number.
    for reading in sorted(readings, key=lambda reading: not any(w.event_count for w in reading.windows)):
        windows: list[WindowSummary | None] = [*reading.windows] or [None]
        for window, number in zip(windows, _claimed_ranks(reading), strict=True):
            member = Member(reading, window)
            if number is not None and (number not in ranks or _continues(ranks[number], window)):
                ranks[number].append(member)
            elif window is None:
                strays.append(member)
            else:
                unnumbered.append((member, window))
                if number is not None:
                    notes.append(f"{reading.path.name} also claims rank {number}, so it got a free number.")
    free = (number for number in itertools.count() if number not in ranks)
    for process in _processes(unnumbered, notes):
        ranks[next(free)] = process
    return dict(sorted(ranks.items())), strays


def _claimed_ranks(reading: Reading) -> list[int | None]:
    stated = [window.rank for window in reading.windows]
    if stated and None not in stated and len(set(stated)) == len(stated):
        return stated
    in_name = RANK_IN_NAME.search(reading.path.name) or RANK_IN_NAME.fullmatch(reading.path.parent.name)
    first = stated[0] if stated and stated[0] is not None else int(in_name[1]) if in_name else None
    # Several processes in a file are the local ranks of one launcher, and the number is the launcher's.
    count = max(len(stated), 1)
    return [None if first is None else first * count + local for local in range(count)]


def _continues(members: list[Member], window: WindowSummary | None) -> bool:
    """Whether this can be another window of the same process."""
    if window is None:
        return False
    others = [member.window for member in members if member.window and member.window.event_count]
    return not window.event_count or all(o.source == window.source and not overlap(o, window) for o in others)


def _processes(unnumbered: list[tuple[Member, WindowSummary]], notes: list[str]) -> list[list[Member]]:
    """Joins the windows of each process, for files that state no rank."""
    processes: list[list[Member]] = []
    # Each process under the ids that could tie a later window to it, with its first window.
    known: dict[object, list[tuple[list[Member], WindowSummary]]] = defaultdict(list)
    doubtful = None
    for member, window in unnumbered:
        keys = [(window.host, window.pid), *([(window.host, member.worker)] if member.worker else [])]
        candidates = [
            (process, first)
            for key in (keys if window.event_count else [])
            for process, first in known[key]
            if (window.host or process[0].worker == member.worker) and _continues(process, window)
        ]
        if sure := [(p, first) for p, first in candidates if _is_same_process(p, first, member, window)]:
            process, _ = max(
                sure, key=lambda pair: (pair[1].pid == window.pid, _likeness(pair[0][-1], member))
            )
            process.append(member)
            continue
        if candidates and not doubtful:
            doubtful = f"{candidates[0][0][0].reading.path.name} and {member.reading.path.name}"
        processes.append([member])
        for key in keys if window.event_count else []:
            known[key].append((processes[-1], window))
    if doubtful:
        notes.append(
            f"{doubtful} count as two ranks, though they could be two windows of one process. "
            "To say which, put `rank<N>` in the files' names."
        )
    return processes


def _is_same_process(
    process: list[Member], first: WindowSummary, member: Member, window: WindowSummary
) -> bool:
    """Containers give many processes one id, and clocks differ, so an id alone is not enough."""
    if first.pid == window.pid and (window.host or member.worker):
        return True
    steps = step_numbers(window)
    return bool(steps) and all(
        each.window and step_numbers(each.window) and steps.isdisjoint(step_numbers(each.window))
        for each in process
    )


def _likeness(one: Member, other: Member) -> int:
    """How many words and numbers their paths have in the same places."""
    parts = (re.findall(r"\d+|[^\W\d]+", str(member.reading.path)) for member in (one, other))
    return sum(a == b for a, b in zip(*parts, strict=False))
