"""The ranks of a job side by side, step by step."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from torchx_prof.analysis.steps import distorted_edges, median
from torchx_prof.summary.model import Metrics, StepCost, WindowSummary

# A step's number, and how often the rank has used that number before.
StepKey = tuple[int | None, int]


@dataclass
class Rank:
    rank: int | None  # None for a file that cannot be read and names no rank of its own
    host: str | None = None
    status: str = "complete"
    reason: str | None = None
    exit_code: int | None = None
    windows: list[WindowSummary] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    metrics: list[Metrics] = field(default_factory=list)
    metrics_reason: str | None = None
    notes: list[str] = field(default_factory=list)


class RankStep(NamedTuple):
    window: WindowSummary
    position: int  # in the window's steps

    @property
    def duration_ns(self) -> int:
        return self.window.steps[self.position].duration_ns

    @property
    def cost(self) -> StepCost:
        return self.window.main_device.costs[self.position]


def median_cost(costs: Collection[StepCost]) -> StepCost:
    return StepCost(*(median(getattr(cost, name) for cost in costs) for name in StepCost.__struct_fields__))


def _keyed_steps(rank: Rank) -> dict[StepKey, RankStep]:
    uses: Counter[int | None] = Counter()
    steps = {}
    for window in rank.windows:
        for position, step in enumerate(window.steps):
            steps[step.step, uses[step.step]] = RankStep(window, position)
            uses[step.step] += 1
    return steps


class JobSummary:
    def __init__(self, ranks: list[Rank]) -> None:
        self.ranks = ranks
        self.steps = {
            rank.rank: _keyed_steps(rank) for rank in ranks if rank.rank is not None and rank.windows
        }
        self.marked = any(number is not None for steps in self.steps.values() for number, _ in steps)
        self.has_gpu = any(d.device is not None for rank in ranks for w in rank.windows for d in w.devices)

    @cached_property
    def distorted(self) -> set[StepKey]:
        """A step that the profiler distorted on one rank kept all the others waiting too."""
        found = set()
        for steps in self.steps.values():
            edges: set[int] = set()
            for key, (window, position) in steps.items():
                if position == 0:
                    edges = distorted_edges([step.duration_ns for step in window.steps])
                if position in edges:
                    found.add(key)
        return found

    @cached_property
    def steady(self) -> dict[int, dict[StepKey, RankStep]]:
        """Per rank, the steps that figures and findings rest on."""
        # A file that was cut lacks events of any step. It is used only if there is nothing better.
        filters: list[Callable[[StepKey, RankStep], bool]] = [
            lambda key, step: not step.window.cut_short and key not in self.distorted,
            lambda key, step: key not in self.distorted,
            lambda key, step: True,
        ]
        for keep in filters:
            chosen = {
                rank: {k: s for k, s in steps.items() if (k[0] is not None) == self.marked and keep(k, s)}
                for rank, steps in self.steps.items()
            }
            if any(chosen.values()):
                return {rank: steps for rank, steps in chosen.items() if steps}
        return {}

    def first_steady_window(self, rank: int) -> WindowSummary:
        return next(iter(self.steady[rank].values())).window

    def per_rank(self, figure: Callable[[RankStep], int]) -> dict[int, int]:
        """Each rank's median over its steady steps."""
        return {rank: median(map(figure, steps.values())) for rank, steps in self.steady.items()}

    @cached_property
    def rank_step_ns(self) -> dict[int, int]:
        return self.per_rank(lambda step: step.duration_ns)

    @cached_property
    def step_ns(self) -> int:
        return median(self.rank_step_ns.values())

    @cached_property
    def costs(self) -> dict[int, StepCost]:
        """Each rank's median of each cost."""
        return {rank: median_cost([s.cost for s in steps.values()]) for rank, steps in self.steady.items()}

    @cached_property
    def ranks_of_step(self) -> dict[StepKey, dict[int, RankStep]]:
        by_step: dict[StepKey, dict[int, RankStep]] = defaultdict(dict)
        for rank, steps in self.steady.items():
            for key, step in steps.items():
                by_step[key][rank] = step
        return by_step
