"""Which of the job's windows each loose file holds, and the choice of one."""

from __future__ import annotations

from collections.abc import Collection

from torchx_prof.analysis.units import number_list
from torchx_prof.errors import BadInput
from torchx_prof.summary.model import WindowSummary


def extent(window: WindowSummary) -> tuple[int, int]:
    """On the host's clock. The window has events."""
    last = window.steps[-1]
    return window.origin_ns + window.steps[0].start_ns, window.origin_ns + last.start_ns + last.duration_ns


def overlap(one: WindowSummary, other: WindowSummary) -> bool:
    (start, end), (other_start, other_end) = extent(one), extent(other)
    return start < other_end and other_start < end


def step_numbers(window: WindowSummary) -> set[int]:
    return {step.step for step in window.steps if step.step is not None}


def number_windows(ranks: list[list[WindowSummary]]) -> None:
    """Sets each window's `index`. Steps tie ranks together, and clocks only where steps leave a choice."""
    job: list[list[WindowSummary]] = []
    for windows in sorted(ranks, key=len, reverse=True):
        position = 0
        for window in sorted(windows, key=extent):
            ahead = range(position, len(job))
            if alike := [n for n in ahead if _may_share_steps(job[n][0], window)]:
                position = next((n for n in alike if overlap(job[n][0], window)), alike[0])
                job[position].append(window)
            else:
                first = min(step_numbers(window), default=0)
                position = next((n for n in ahead if min(step_numbers(job[n][0])) > first), len(job))
                job.insert(position, [window])
            position += 1
    for index, windows in enumerate(job):
        for window in windows:
            window.index = index


def _may_share_steps(one: WindowSummary, other: WindowSummary) -> bool:
    steps, others = step_numbers(one), step_numbers(other)
    return not steps or not others or not steps.isdisjoint(others)


def check_window(asked: int | None, known: Collection[int], name: str) -> None:
    if asked is not None and asked not in known:
        fix = f"Choose among {number_list('window', known)}" if known else "It has none; leave it out"
        raise BadInput(f"--window is {asked}, and {name} has no such window. {fix}.")
