"""The step logs of all ranks, as columns. Times are in microseconds, as in the log."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from torchx_prof.analysis.units import number_list
from torchx_prof.rundir import step_log
from torchx_prof.rundir.step_log import COUNT, FIRST, KIND, LONG, PROFILED, TIME, TIMED_PHASES, USUAL, Batch

if TYPE_CHECKING:
    from torchx_prof.traces.model import Column

# No finding rests on fewer usual steps.
FEWEST_STEPS = 20


def quantile(rows: Column, share: float = 0.5) -> float:
    """Of the lengths of the rows' steps. 0 for no rows."""
    if not len(rows):
        return 0.0
    lengths = rows[:, TIME] / rows[:, COUNT]
    order = np.argsort(lengths)
    below = np.cumsum(rows[order, COUNT])
    return float(lengths[order[np.searchsorted(below, share * below[-1])]])


def per_step(rows: Column, column: int = TIME) -> float:
    return float(rows[:, column].sum() / rows[:, COUNT].sum()) if len(rows) else 0.0


def phases_per_step(rows: Column) -> dict[str, float]:
    return {phase: per_step(rows, column) for column, phase in enumerate(TIMED_PHASES, TIME + 1)}


class RankHistory:
    def __init__(self, log: Batch) -> None:
        # As lists, the rows would take ten times the memory.
        self.log, self.rank, self.host = replace(log, rows=[]), log.rank, log.host
        rows = np.array([step_log.padded(row) for row in log.rows], float).reshape(-1, step_log.ROW_LENGTH)
        rows = rows[(rows[:, COUNT] > 0) & (rows >= 0).all(axis=1)]
        self.rows = rows[np.argsort(rows[:, FIRST], kind="stable")]
        self.usual = self.of_kind(USUAL)
        self.steps = int(rows[:, COUNT].sum())

    def of_kind(self, *kinds: int) -> Column:
        return self.rows[np.isin(self.rows[:, KIND], kinds)]

    def usual_in(self, steps: range) -> Column:
        return self.usual[(self.usual[:, FIRST] >= steps.start) & (self.usual[:, FIRST] < steps.stop)]

    @cached_property
    def timed(self) -> Column:
        """The steps that show the job's own pace, unless a window has covered them all."""
        rows = self.of_kind(USUAL, LONG)
        return rows if len(rows) else self.of_kind(PROFILED)


class History:
    def __init__(self, logs: Iterable[Batch]) -> None:
        """Where a rank had several processes, the one with the most steps counts."""
        ranks = sorted(map(RankHistory, logs), key=lambda rank: (rank.rank, rank.steps))
        self.ranks = {rank.rank: rank for rank in ranks if rank.steps}
        self.has_gpu = any(rank.log.gpu for rank in self.ranks.values())

    @cached_property
    def pacer(self) -> RankHistory:
        """The rank that stands for the job: of those that ran longest, the one with the longest steps."""
        longest = max(rank.timed[:, TIME].sum() for rank in self.ranks.values())
        ranks = (rank for rank in self.ranks.values() if rank.timed[:, TIME].sum() >= 0.9 * longest)
        return max(ranks, key=lambda rank: per_step(rank.timed))

    @cached_property
    def steps(self) -> range:
        first = min(int(rank.rows[0, FIRST]) for rank in self.ranks.values())
        # A row that was thinned says only where its first step was, so the count is the better guide.
        ends = (
            max(rank.rows[0, FIRST] + rank.steps, rank.rows[-1, FIRST] + 1) for rank in self.ranks.values()
        )
        return range(first, int(max(ends)))

    @cached_property
    def total_us(self) -> float:
        return float(self.pacer.timed[:, TIME].sum())

    @cached_property
    def timed_steps(self) -> int:
        return int(self.pacer.timed[:, COUNT].sum())

    @property
    def judged(self) -> bool:
        """Whether it has enough steps outside the windows for any finding."""
        return self.pacer.usual[:, COUNT].sum() >= FEWEST_STEPS

    @cached_property
    def profiled(self) -> list[range]:
        """The steps in which any rank's profiler was at work. The other ranks wait for that one."""
        rows = {(row[FIRST], row[COUNT]) for r in self.ranks.values() for row in r.of_kind(PROFILED).tolist()}
        spans: list[range] = []
        for first, count in sorted(rows):
            start, stop = int(first), int(first + count)
            if spans and start <= spans[-1].stop:
                start, stop = spans[-1].start, max(stop, spans.pop().stop)
            spans.append(range(start, stop))
        return spans

    def near_window(self, step: int, margin: int) -> bool:
        return any(span.start - margin <= step < span.stop + margin for span in self.profiled)

    def who(self, ranks: list[int]) -> str:
        """Like "rank 1 on node0". Empty where there is nobody to tell them from."""
        if not ranks or len(self.ranks) == 1:
            return ""
        hosts = {self.ranks[rank].host for rank in ranks if rank in self.ranks}
        if len(ranks) == len(self.ranks):
            return "all ranks"
        return number_list("rank", ranks) + (f" on {hosts.pop()}" if len(hosts) == 1 and all(hosts) else "")
