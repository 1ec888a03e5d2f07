"""When the GPU gets to a point of the program that the host has already passed."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from torchx_prof.analysis.steps import median
from torchx_prof.traces.model import NONE

if TYPE_CHECKING:
    from torchx_prof.analysis.rank.launches import Launched
    from torchx_prof.analysis.steps import Steps
    from torchx_prof.traces.model import Column

# With a smaller lag, as a share of the step, the host's marks are the more exact.
_LAG_SHARE = 0.05
_LONG_AGO, _NEVER = -(2**62), 2**62


def with_backlog(gpu: Launched) -> Launched:
    """What runs before any recorded launch was launched before the trace began, and is no step's work."""
    tied = np.flatnonzero(gpu.thread != NONE)
    if not len(tied) or not tied[0]:
        return gpu
    return replace(gpu, launch=np.concatenate([np.full(tied[0], _LONG_AGO), gpu.launch[tied[0] :]]))


class GpuClock:
    def __init__(self, gpu: Launched, computes: Column) -> None:
        order = np.argsort(gpu.launch, kind="stable")
        self._launch = gpu.launch[order]
        self._all_done = np.concatenate([[_LONG_AGO], np.maximum.accumulate(gpu.end[order])])
        self._computed = np.concatenate(
            [[_LONG_AGO], np.maximum.accumulate(np.where(computes, gpu.end, _LONG_AGO)[order])]
        )
        starts = np.append(np.where(computes, gpu.start, _NEVER)[order], _NEVER)
        self._next_compute = np.minimum.accumulate(starts[::-1])[::-1]

    def reaches(self, times: Column) -> Column:
        """When it has finished what was launched before each time, or has gone on to later kernels."""
        launched = np.searchsorted(self._launch, times)
        return np.maximum(times, np.minimum(self._all_done[launched], self._next_compute[launched]))

    def has_computed(self, times: Column) -> Column:
        """When it has finished the compute kernels launched before each time."""
        return np.maximum(times, self._computed[np.searchsorted(self._launch, times)])

    def steps(self, marks: Steps) -> Steps:
        """The GPU's steps where the host runs ahead of it, and else the marks themselves."""
        if not marks.marked:
            return marks
        start, end = self.reaches(marks.start), self.reaches(marks.end)
        lag = max((start - marks.start).max(), (end - marks.end).max())
        if lag <= _LAG_SHARE * median((marks.end - marks.start).tolist()):
            return marks
        # A step that launched nothing takes the GPU no time, and needs some length all the same.
        return replace(marks, start=start, end=np.maximum(end, start + 1))
