"""Which ranks should do equal work, and so can be compared."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torchx_prof.analysis.job.model import JobSummary
    from torchx_prof.analysis.replay.matching import Matching


class Peers:
    """Ranks that wait for each other, and in a pipeline are of one stage."""

    def __init__(self, job: JobSummary, matching: Matching) -> None:
        self.linked = linked = matching.linked_ranks()
        self.basis = "collectives" if linked else "input"
        by_stage: dict[int, list[int]] = defaultdict(list)
        for rank in sorted(matching.stages.keys() & job.steady.keys()):
            by_stage[matching.stages[rank]].append(rank)
        self.stages = dict(sorted(by_stage.items()))
        others = [
            [rank for rank in ranks if rank in job.steady and rank not in matching.stages]
            for ranks in linked or [list(job.steady)]
        ]
        self.sets = [ranks for ranks in (*self.stages.values(), *others) if len(ranks) > 1]
        # Without its sends and receives, a stage that waits for another looks like one that works.
        if not job.marked or any(window.lacks_sends for window in job.windows):
            self.sets = []
