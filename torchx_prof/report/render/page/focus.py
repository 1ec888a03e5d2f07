"""The ranks and steps that matter: the culprit and a peer, a usual step and the slowest, and any outlier."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from torchx_prof.analysis.steps import median

if TYPE_CHECKING:
    from torchx_prof.analysis.findings.finding import Finding
    from torchx_prof.analysis.job.rank_step import StepKey
    from torchx_prof.report.model import ReportModel

_FINDINGS = 3
_OUTLIERS = 2
_STAGES = 8
# A job of up to this many ranks has all of them in focus.
_SMALL_JOB = 4
# An outlier works longer than its rank usually does, by this share of the step.
_OUTLIER_SHARE = 0.25
# These kinds say that a rank causes the loss. The others only say where it shows.
_BLAMING = {"hang", "failure", "straggler", "pipeline_imbalance", "slow_link", "spikes", "slowdown"}
_BLAMING |= {"throttling", "memory_growth"}


class Cell(NamedTuple):
    excess_ns: int
    rank: int
    key: StepKey


class Focus:
    def __init__(self, report: ReportModel) -> None:
        self._report, self._job = report, report.job

    @cached_property
    def culprits(self) -> dict[int, str]:
        """Each with the kind of its finding, the worst first. A finding about most ranks singles out none."""
        found: dict[int, str] = {}
        for finding in self._report.findings:
            few = 2 * len(finding.ranks) <= len(self._job.ranks) or finding.kind == "straggler"
            if finding.kind in _BLAMING and few:
                for rank in self._worst_first(finding):
                    found.setdefault(rank, finding.kind.replace("_", " "))
        return found

    def named_ranks(self) -> Iterator[int]:
        """One of each finding before the second of any."""
        yield from self.ranks
        if self._report.memory and self._report.memory.rank is not None:
            yield self._report.memory.rank
        few = [f.ranks for f in self._report.findings if 2 * len(f.ranks) <= len(self._job.ranks)]
        yield from (ranks[0] for ranks in few if ranks)
        yield from (rank for ranks in sorted(few, key=len) for rank in ranks)
        yield from self.culprits

    @cached_property
    def outliers(self) -> list[Cell]:
        """Each rank's most unusual step, the most unusual first."""
        cells = []
        for rank, steps in self._job.steady.items():
            own = {key: step.own_ns for key, step in steps.items()}
            key = max(own, key=own.__getitem__)
            cells.append(Cell(own[key] - median(own.values()), rank, key))
        least = _OUTLIER_SHARE * self._job.step_ns
        return sorted((cell for cell in cells if cell.excess_ns > least), reverse=True)

    @cached_property
    def step_ns(self) -> dict[StepKey, int]:
        """A step lasts until its slowest rank is done."""
        steps = self._job.ranks_of_step.items()
        return {key: max(step.duration_ns for step in ranks.values()) for key, ranks in steps}

    @cached_property
    def steps(self) -> dict[StepKey, str]:
        """Each with the reason for it. The first is the one to open with."""
        if not self.step_ns:
            return {}
        by_window: dict[int, list[StepKey]] = {}
        for key, ranks in self._job.ranks_of_step.items():
            by_window.setdefault(next(iter(ranks.values())).window.index, []).append(key)
        found = {self._usual(list(self.step_ns)): "usual"}
        if len(by_window) > 1 and any(finding.kind == "slowdown" for finding in self._report.findings):
            usual = {self._usual(keys): f"usual in window {index}" for index, keys in by_window.items()}
            fastest, *_, slowest = sorted(usual, key=self.step_ns.__getitem__)
            found = {slowest: usual[slowest], fastest: usual[fastest]}
        found.setdefault(max(self.step_ns, key=self.step_ns.__getitem__), "slowest")
        for key in filter(None, map(self.spike_of, self._report.findings[:_FINDINGS])):
            found.setdefault(key, "spike")
        for cell in self.outliers[:_OUTLIERS]:
            found.setdefault(cell.key, "outlier")
        return found

    @cached_property
    def ranks(self) -> list[int]:
        """Those whose traces are worth reading, the most telling first."""
        findings, steady = self._report.findings[:_FINDINGS], self._job.steady
        named = [rank for finding in findings for rank in self.ranks_for(finding)]
        odd = [cell.rank for cell in self.outliers[:_OUTLIERS]]
        rest = steady if len(steady) <= _SMALL_JOB else ()
        return list(dict.fromkeys([*named, *self.ranks_for(None), *odd, *rest]))

    def ranks_for(self, finding: Finding | None) -> list[int]:
        """Those to put side by side. Without a finding, those to open with."""
        steady, peers = self._job.steady, self._report.analysis.peers
        if not steady:
            return []
        if finding is None and self._report.findings:
            return self.ranks_for(self._report.findings[0])
        concerned = [rank for rank in self._worst_first(finding) if rank in steady] if finding else []
        if finding and len(concerned) == len(steady):
            concerned = []
        first = next((r for r in self.culprits if r in steady), None) if not concerned else concerned[0]
        first = self._typical(list(steady)) if first is None else first
        if len(peers.stages) > 1 and (finding is None or finding.kind.startswith("pipeline")):
            own = next((ranks for ranks in peers.stages.values() if first in ranks), [first])
            stages = [ranks[min(own.index(first), len(ranks) - 1)] for ranks in peers.stages.values()]
            place = stages.index(first) if first in stages else 0
            start = max(0, min(place - _STAGES // 2, len(stages) - _STAGES))
            return stages[start : start + _STAGES]
        left_out = {first, *concerned, *self.culprits}
        equals = next((ranks for ranks in peers.sets if first in ranks), ())
        others = [rank for rank in equals if rank not in left_out] or [r for r in steady if r not in left_out]
        others = others or [rank for rank in steady if rank != first]
        return [first, self._typical(others)] if others else [first]

    def spike_of(self, finding: Finding) -> StepKey | None:
        """The longest of a finding's steps that a window holds."""
        numbers = finding.evidence.get("steps")
        keys = [key for key in self.step_ns if isinstance(numbers, list) and key[0] in numbers]
        return max(keys, key=self.step_ns.__getitem__, default=None)

    @cached_property
    def own_ns(self) -> dict[int, int]:
        return self._job.per_rank(lambda step: step.own_ns)

    def _worst_first(self, finding: Finding) -> list[int]:
        if key := self.spike_of(finding):
            steps = self._job.ranks_of_step[key]
            return sorted(finding.ranks, key=lambda rank: -steps[rank].own_ns if rank in steps else 0)
        return sorted(finding.ranks, key=lambda rank: -self.own_ns.get(rank, 0))

    def _typical(self, ranks: list[int]) -> int:
        return sorted(ranks, key=self.own_ns.__getitem__)[(len(ranks) - 1) // 2]

    def _usual(self, keys: list[StepKey]) -> StepKey:
        """The median of those that the most ranks have."""
        most = max(len(self._job.ranks_of_step[key]) for key in keys)
        whole = [key for key in keys if len(self._job.ranks_of_step[key]) == most]
        return sorted(whole, key=self.step_ns.__getitem__)[(len(whole) - 1) // 2]


def step_order(key: StepKey) -> tuple[int, int]:
    number, uses = key
    return uses, number or 0


def step_id(key: StepKey) -> str:
    """As it stands in the page's address. A restarted program uses a step's number again."""
    number, uses = key
    return ("all" if number is None else str(number)) + (f".{uses}" if uses else "")
