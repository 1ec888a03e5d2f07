"""Finds the same collective on each rank by its position in the step, never by a clock."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torchx_prof.analysis.job.model import JobSummary, StepKey
    from torchx_prof.summary.model import Collectives, WindowSummary
    from torchx_prof.traces.model import Column


@dataclass
class Match:
    """One operation of one group in one step. The arrays have a row per rank and a column per call."""

    step: StepKey
    ranks: list[int]
    windows: list[WindowSummary]
    start: Column  # on each rank's own clock
    duration: Column


def match_collectives(job: JobSummary) -> list[Match]:
    """Where a trace names no group, ranks that make as many calls of an operation in a step form one."""
    found: dict[tuple[StepKey, str, str, int], list[tuple[int, WindowSummary, Collectives]]] = defaultdict(
        list
    )
    for rank, steps in job.steps.items():
        keys = {(step.window, step.position): key for key, step in steps.items()}
        for window in dict.fromkeys(step.window for step in steps.values()):
            for calls in window.collectives:
                key = keys[window, calls.step_index]
                found[key, calls.group, calls.operation, len(calls.start_ns)].append((rank, window, calls))
    return [
        Match(
            step,
            [rank for rank, _, _ in members],
            [window for _, window, _ in members],
            np.array([calls.start_ns for _, _, calls in members], np.int64),
            np.array([calls.duration_ns for _, _, calls in members], np.int64),
        )
        for (step, *_), members in found.items()
        if len(members) > 1
    ]


def linked_groups(groups: list[list[int]]) -> list[list[int]]:
    """Joins the groups that share a member."""
    # Union-find: each member points towards the one that stands for its group.
    parent: dict[int, int] = {}

    def root(member: int) -> int:
        while parent.setdefault(member, member) != member:
            parent[member] = parent[parent[member]]
            member = parent[member]
        return member

    for members in dict.fromkeys(map(tuple, groups)):
        first = root(members[0])
        for member in members:
            parent[root(member)] = first
    joined: dict[int, list[int]] = defaultdict(list)
    for member in parent:
        joined[root(member)].append(member)
    return [sorted(group) for group in joined.values()]
