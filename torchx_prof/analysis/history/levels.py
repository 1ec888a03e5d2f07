"""Finds the stretch of a run in which the usual step was longer than it had been."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from torchx_prof.analysis.history.model import FEWEST_STEPS, quantile
from torchx_prof.rundir.step_log import COUNT, TIME

if TYPE_CHECKING:
    from torchx_prof.traces.model import Column

_DEPTH = 4
_SHORTEST_LEVEL = 10  # steps
_SAME_LEVEL, _RAISED, _JUMP = 1.06, 1.08, 1.15
# A jump that is worth this many of an earlier one is the slowdown, and the earlier one is not its start.
_DWARFS = 2


class SlowStretch(NamedTuple):
    rows: range  # of those given
    before_us: float
    during_us: float  # at its end, if it is gradual
    gradual: bool
    lost_us: float


def slow_stretch(rows: Column, factor: float) -> SlowStretch | None:
    """The one that loses the most time, of those that are slower by `factor` than all that came before."""
    edges = _level_edges(rows)
    levels = [quantile(rows[start:stop]) for start, stop in itertools.pairwise(edges)]
    found = []
    for first in range(1, len(levels)):
        earlier = rows[: edges[first]]
        before = quantile(earlier)
        raised = list(itertools.takewhile((_RAISED * before).__le__, levels[first:]))
        if not raised or earlier[:, COUNT].sum() < FEWEST_STEPS:
            continue
        rises = [after / max(last, 1e-3) for last, after in itertools.pairwise([levels[first - 1], *raised])]
        jumps, steepest = [rise >= _JUMP for rise in rises], rises.index(max(rises))
        span = range(edges[first], edges[first + len(raised)])
        lasting = rows[edges[first + steepest] : span.stop, COUNT].sum() >= FEWEST_STEPS
        dwarfed = jumps[0] and lasting and rises[steepest] > rises[0] ** _DWARFS
        if dwarfed or (not jumps[0] and any(jumps)):
            # A later level is the real start.
            continue
        slow = rows[span.start : span.stop]
        gradual = not jumps[0] and len(raised) > 1
        during = max(raised) if gradual else quantile(slow)
        # The steps must differ by more than they vary.
        apart = quantile(slow[len(slow) // 2 * gradual :], 0.25) > quantile(earlier, 0.75)
        if apart and during >= factor * before and slow[:, COUNT].sum() >= FEWEST_STEPS:
            lost = float(slow[:, TIME].sum() - before * slow[:, COUNT].sum())
            found.append(SlowStretch(span, before, during, gradual, lost))
    return max(found, key=lambda stretch: stretch.lost_us, default=None)


def _level_edges(rows: Column) -> list[int]:
    """Splits the rows again and again where that fits best, and joins the parts that turn out alike."""
    lengths = np.log(np.maximum(rows[:, TIME] / rows[:, COUNT], 1e-3))
    smooth = np.median(np.lib.stride_tricks.sliding_window_view(np.pad(lengths, 2, "edge"), 5), axis=1)
    edges = [0, len(rows)]
    for _ in range(_DEPTH):
        splits = (_best_split(smooth, rows[:, COUNT], *part) for part in itertools.pairwise(edges))
        edges = sorted([*edges, *filter(None, list(splits))])
    while len(edges) > 2:
        levels = [max(quantile(rows[start:stop]), 1e-3) for start, stop in itertools.pairwise(edges)]
        ratios = [max(a / b, b / a) for a, b in itertools.pairwise(levels)]
        if min(ratios) >= _SAME_LEVEL:
            break
        del edges[ratios.index(min(ratios)) + 1]
    # An early split of a long part can be a little off, which its neighbours now show.
    for index in range(1, len(edges) - 1):
        edges[index] = _best_split(smooth, rows[:, COUNT], edges[index - 1], edges[index + 1]) or edges[index]
    return edges


def _best_split(values: Column, weights: Column, start: int, stop: int) -> int | None:
    """Where two means fit the part best."""
    steps, sums = np.cumsum(weights[start:stop]), np.cumsum((values * weights)[start:stop])
    left, right = steps[:-1], steps[-1] - steps[:-1]
    allowed = (left >= _SHORTEST_LEVEL) & (right >= _SHORTEST_LEVEL)
    if not allowed.any():
        return None
    gain = left * right * (sums[:-1] / left - (sums[-1] - sums[:-1]) / right) ** 2
    return start + 1 + int(np.argmax(np.where(allowed, gain, -1)))
