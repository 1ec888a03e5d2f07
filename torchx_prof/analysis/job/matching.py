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
        keys = {(id(step.window), step.position): key for key, step in steps.items()}
        for window in {id(step.window): step.window for step in steps.values()}.values():
            for calls in window.collectives:
                key = keys[id(window), calls.step_index]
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
    group_of: dict[int, set[int]] = {}
    for members in groups:
        touched = {id(group_of[member]): group_of[member] for member in members if member in group_of}
        joined = max(touched.values(), key=len, default=set())
        added = set(members).union(*(group for group in touched.values() if group is not joined)) - joined
        joined |= added
        group_of.update(dict.fromkeys(added, joined))
    return [sorted(group) for group in {id(group): group for group in group_of.values()}.values()]
