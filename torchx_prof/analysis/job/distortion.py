"""Finds the steps whose length is the profiler's doing and not the program's."""

from __future__ import annotations

from collections import defaultdict

from torchx_prof.analysis.job.rank_step import RankStep, StepKey, extra_times
from torchx_prof.analysis.steps import distorted_edges, ends_in_stub, median, usual_length

# The share of a step's difference from the usual one that a cause must explain.
_EXPLAINED = 0.6
_MAX_OTHERS = 16


def distorted_steps(ranks: dict[int, dict[StepKey, RankStep]]) -> set[StepKey]:
    """An odd step at a window's edge, unless the program shows why on some rank.

    Ranks start their profilers at different times, so the early ones wait in their first step, and the
    profiler sets itself up in that step's CUDA calls.
    """
    odd: dict[StepKey, list[tuple[RankStep, int]]] = defaultdict(list)
    stubs = set()
    for steps in ranks.values():
        for key, step in steps.items():
            if step.position not in (0, len(step.window.steps) - 1):
                continue
            lengths = [span.length_ns for span in step.window.steps]
            if ends_in_stub(lengths) and step.position:
                stubs.add(key)
            elif step.position in distorted_edges(lengths):
                odd[key].append((step, step.duration_ns - usual_length(lengths)))
    return stubs | {key for key, found in odd.items() if not _is_the_programs(key, found, ranks)}


def _is_the_programs(
    key: StepKey, odd: list[tuple[RankStep, int]], ranks: dict[int, dict[StepKey, RankStep]]
) -> bool:
    change = max((ns for _, ns in odd), key=abs)
    return any(_explains(steps[key], change) for steps in ranks.values() if key in steps)


def _explains(step: RankStep, change: int) -> bool:
    positions = [n for n in range(len(step.window.steps)) if n != step.position]
    others = [RankStep(step.window, n) for n in positions[:: len(positions) // _MAX_OTHERS + 1]]
    # One other step cannot show which of the two is the usual one.
    if len(others) < 2:
        return False
    if (step.cost.compute_ns - median(other.cost.compute_ns for other in others)) / change >= _EXPLAINED:
        return True
    if change < 0 or step.own_ns - median(other.own_ns for other in others) < _EXPLAINED * change:
        return False
    extra = {kind: max(times.values()) / change for kind, times in extra_times([step], others).items()}
    if extra.get("call", 0) >= _EXPLAINED:
        return False
    if step.position:
        return True
    # Where no wait is recorded, one for a late rank passes for work. These places hold none.
    if not step.window.collectives and (step.window.world_size or 1) > 1 and "source" not in extra:
        return step.cost.input_ns - median(other.cost.input_ns for other in others) >= _EXPLAINED * change
    return any(extra.get(kind, 0) >= _EXPLAINED for kind in ("phase", "range", "source"))
