"""Longest paths through a graph, for many sets of weights. The nodes of one level are done at once."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from torchx_prof.analysis.intervals import spread

if TYPE_CHECKING:
    from torchx_prof.traces.model import Column


class LongestPaths:
    def __init__(self, nodes: int, source: Column, target: Column) -> None:
        level = _levels(nodes, source, target)
        self.reached = level >= 0  # false for a node on a circle, or after one
        edges = np.flatnonzero(self.reached[target])
        self._order = edges[np.lexsort((target[edges], level[target[edges]]))]
        source, target = source[self._order], target[self._order]
        new_target = np.flatnonzero(np.diff(target, prepend=-1))
        bounds = np.searchsorted(level[target[new_target]], np.arange(1, level.max(initial=0) + 2)).tolist()
        edge_bounds = np.append(new_target, len(target))[bounds].tolist()
        self._levels = [
            (slice(low, high), source[low:high], target[new_target[first:last]], new_target[first:last] - low)
            for first, last, low, high in zip(bounds, bounds[1:], edge_bounds, edge_bounds[1:], strict=False)
        ]

    def run(self, times: Column, weights: Column) -> None:
        """Fills in `times`, which holds those of the nodes that no edge leads to."""
        weights = weights[self._order]
        for edges, source, target, first in self._levels:
            times[target] = np.maximum.reduceat(times[source] + weights[edges], first)


def _levels(nodes: int, source: Column, target: Column) -> Column:
    leads_to = target[np.argsort(source, kind="stable")]
    count = np.bincount(source, minlength=nodes)
    first, missing = np.cumsum(count) - count, np.bincount(target, minlength=nodes)
    level, ready, depth = np.full(nodes, -1), np.flatnonzero(missing == 0), 0
    while len(ready):
        level[ready] = depth
        following = leads_to[spread(first[ready], count[ready])]
        np.subtract.at(missing, following, 1)
        ready, depth = np.unique(following[missing[following] == 0]), depth + 1
    return level
