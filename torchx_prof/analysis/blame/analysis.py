"""All that is worked out about a job before its findings are put into words."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from torchx_prof.analysis.blame.peers import Peers
from torchx_prof.analysis.blame.spikes import find_spikes
from torchx_prof.analysis.blame.stragglers import Straggler, find_stragglers
from torchx_prof.analysis.blame.unknown_collectives import suspected_collective
from torchx_prof.analysis.replay.matching import Matching
from torchx_prof.analysis.replay.what_if import Replay
from torchx_prof.analysis.steps import median

if TYPE_CHECKING:
    from torchx_prof.analysis.job.model import JobSummary
    from torchx_prof.analysis.job.rank_step import StepKey
    from torchx_prof.traces.model import Column

PerStep = dict["StepKey", dict[int, int]]


class JobAnalysis:
    def __init__(self, whole: JobSummary) -> None:
        self.whole = whole
        self.spikes, lengthened = find_spikes(whole)
        # What holds in every step is judged on the usual steps.
        enough = len(whole.ranks_of_step) - len(lengthened) > 0
        self.job = job = whole.without(lengthened) if lengthened and enough else whole
        self.matching = Matching(job)
        self.peers = Peers(job, self.matching)
        self.replay = Replay(job, self.matching)
        self.late_ranks = find_stragglers(job, self.peers, self.replay)

    @cached_property
    def stragglers(self) -> list[Straggler]:
        found = (straggler for late in self.late_ranks for straggler in late.members)
        return sorted(found, key=lambda straggler: (-straggler.delay_ns_per_step, straggler.rank))

    @cached_property
    def suspected_collective(self) -> str | None:
        return suspected_collective(self.job)

    @cached_property
    def exposed_transfer(self) -> Column:
        """For each call, the part of its transfer during which the rank was blocked."""
        return np.minimum(self.matching.calls.blocked, self.matching.links.transfer)

    @cached_property
    def _lane_transfers(self) -> Column:
        calls = self.matching.calls
        return calls.per_lane(calls.last_parts(self.exposed_transfer))

    @cached_property
    def transfers(self) -> PerStep:
        """How long each rank was blocked by transfers, in the usual steps that were replayed."""
        return self._per_step(self.job, self._lane_transfers)

    @cached_property
    def waits(self) -> PerStep:
        """Likewise, how long it was blocked until other ranks came. Empty if no calls match."""
        return {key: ranks for key, ranks in self.all_waits.items() if key in self.job.ranks_of_step}

    @cached_property
    def all_waits(self) -> PerStep:
        """With the steps that spike."""
        calls = self.matching.calls
        return (
            self._per_step(self.whole, calls.per_lane(calls.waits) - self._lane_transfers)
            if self.peers.linked
            else {}
        )

    def _per_step(self, job: JobSummary, per_lane: Column) -> PerStep:
        found: PerStep = {}
        for lane, ns in zip(self.matching.calls.lanes, per_lane.tolist(), strict=True):
            if lane.rank in job.ranks_of_step.get(lane.key, ()):
                found.setdefault(lane.key, {})[lane.rank] = ns
        return found


def per_rank(figures: PerStep) -> dict[int, int]:
    """Each rank's median."""
    values: dict[int, list[int]] = {}
    for ranks in figures.values():
        for rank, ns in ranks.items():
            values.setdefault(rank, []).append(ns)
    return {rank: median(found) for rank, found in values.items()}
