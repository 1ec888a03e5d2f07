"""The step logs of all ranks, as columns. Times are in microseconds, as in the log."""

from __future__ import annotations

from collections.abc import Container, Iterable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from torchx_prof.analysis.history.packing import PackedLog, TextLog, packed_logs
from torchx_prof.analysis.units import number_list
from torchx_prof.rundir.step_log import (
    COUNT,
    FIRST,
    KIND,
    LONG,
    PROFILED,
    ROW_LENGTH,
    TIME,
    TIMED_PHASES,
    USUAL,
    Batch,
)

if TYPE_CHECKING:
    from torchx_prof.traces.model import Column

# No finding rests on fewer usual steps.
FEWEST_STEPS = 20
_RANKS_AT_ONCE = 64


def quantile(rows: Column, share: float = 0.5) -> float:
    """Of the lengths of the rows' steps. 0 for no rows."""
    if not len(rows):
        return 0.0
    lengths = rows[:, TIME] / rows[:, COUNT]
    order = np.argsort(lengths)
    below = np.cumsum(rows[order, COUNT])
    return float(lengths[order[np.searchsorted(below, share * below[-1])]])


def per_step(rows: Column, column: int = TIME) -> float:
    return float(rows[:, column].sum() / max(rows[:, COUNT].sum(), 1))


def phases_per_step(rows: Column) -> dict[str, float]:
    return {phase: per_step(rows, column) for column, phase in enumerate(TIMED_PHASES, TIME + 1)}


def each_per_step(sums: Column, column: int = TIME) -> Column:
    """Like `per_step`, for each row by itself."""
    return sums[:, column] / np.maximum(sums[:, COUNT], 1)


def _widened(rows: Column) -> Column:
    whole = np.zeros((len(rows), ROW_LENGTH))
    whole[:, : rows.shape[1]] = rows
    return whole


class RankHistory:
    """Its tables are made on use, so that those of all ranks are never in memory together."""

    __slots__ = ("host", "log", "rank", "steps")

    def __init__(self, log: PackedLog) -> None:
        self.log, self.rank, self.host = log, log.rank, log.host
        self.steps = int(sum(log.sums[:, COUNT].tolist()))

    @property
    def rows(self) -> Column:
        return _widened(self.log.rows)

    @property
    def usual(self) -> Column:
        return self.of_kind(USUAL)

    def of_kind(self, kind: int) -> Column:
        return _widened(self.log.rows[self.log.rows[:, KIND] == kind])

    def usual_in(self, steps: range) -> Column:
        usual = self.usual
        return usual[(usual[:, FIRST] >= steps.start) & (usual[:, FIRST] < steps.stop)]

    @property
    def timed(self) -> Column:
        """The steps that show the job's own pace, unless a window has covered them all."""
        rows = self.rows[np.isin(self.log.rows[:, KIND], (USUAL, LONG))]
        return rows if len(rows) else self.of_kind(PROFILED)


class History:
    def __init__(self, logs: Iterable[Batch | TextLog]) -> None:
        """Where a rank had several processes, the one with the most steps counts."""
        ranks = sorted(map(RankHistory, packed_logs(logs)), key=lambda rank: (rank.rank, rank.steps))
        self.ranks = {rank.rank: rank for rank in ranks if rank.steps}
        self.has_gpu = any(rank.log.gpu for rank in self.ranks.values())

    @cached_property
    def _sums(self) -> Column:
        return np.array([rank.log.sums for rank in self.ranks.values()])

    def sums(self, kind: int) -> Column:
        """A row for each of `ranks`: the sum of its rows of that kind."""
        return self._sums[:, kind]

    @cached_property
    def timed_sums(self) -> Column:
        own_pace = self.sums(USUAL) + self.sums(LONG)
        return np.where(own_pace[:, [COUNT]] > 0, own_pace, self.sums(PROFILED))

    def highest(self, figures: Column) -> RankHistory:
        return list(self.ranks.values())[figures.argmax()]

    @cached_property
    def pacer(self) -> RankHistory:
        """The rank that stands for the job: of those that ran longest, the one with the longest steps."""
        ran = self.timed_sums[:, TIME]
        return self.highest(np.where(ran >= 0.9 * ran.max(), each_per_step(self.timed_sums), -1))

    @cached_property
    def steps(self) -> range:
        ranks = self.ranks.values()
        first, last = (np.array([rank.log.rows[row, FIRST] for rank in ranks], float) for row in (0, -1))
        # A row that was thinned says only where its first step was, so the count is the better guide.
        ends = np.maximum(first + [rank.steps for rank in ranks], last + 1)
        return range(int(first.min()), int(ends.max()))

    @cached_property
    def total_us(self) -> float:
        return float(self.pacer.timed[:, TIME].sum())

    @cached_property
    def timed_steps(self) -> int:
        return int(self.pacer.timed[:, COUNT].sum())

    @cached_property
    def judged(self) -> bool:
        """Whether it has enough steps outside the windows for any finding."""
        return self.pacer.usual[:, COUNT].sum() >= FEWEST_STEPS

    @cached_property
    def profiled(self) -> list[range]:
        """The steps in which any rank's profiler was at work. The other ranks wait for that one."""
        rows: set[tuple[float, float]] = set()
        tables = [rank.log.rows[:, :TIME] for rank in self.ranks.values()]
        for some in range(0, len(tables), _RANKS_AT_ONCE):
            table = np.concatenate(tables[some : some + _RANKS_AT_ONCE])
            table = table[table[:, KIND] == PROFILED]
            rows.update(zip(table[:, FIRST].tolist(), table[:, COUNT].tolist(), strict=True))
        spans: list[range] = []
        for first, count in sorted(rows):
            start, stop = int(first), int(first + count)
            if spans and start <= spans[-1].stop:
                start, stop = spans[-1].start, max(stop, spans.pop().stop)
            spans.append(range(start, stop))
        return spans

    @cached_property
    def phases_ns(self) -> dict[str, int]:
        """The mean over the ranks of each one's time per step."""
        columns = enumerate(TIMED_PHASES, TIME + 1)
        times = {name: each_per_step(self.timed_sums, column).tolist() for column, name in columns}
        return {name: int(sum(ranks) * 1000 / len(ranks)) for name, ranks in times.items()}

    def drop_tables(self, kept: Container[int]) -> None:
        """Keeps the job's figures. Ranks other than the pacer and `kept` keep only their last readings."""
        _ = self.steps, self.profiled, self.phases_ns, self.pacer
        del self._sums, self.timed_sums
        for rank in self.ranks.values():
            rank.log = rank.log if rank is self.pacer or rank.rank in kept else rank.log.without_tables()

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
