"""Follows the waits to their roots. A rank is named only on evidence that its victims would not show."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Literal, NamedTuple

from torchx_prof.analysis.hang.calls import Calls, Group, Wait
from torchx_prof.analysis.hang.wait_graph import WaitGraph
from torchx_prof.rundir.evidence import RankEvidence

Kind = Literal[
    "stopped",
    "gil",
    "raised",
    "gpu",
    "behind",
    "mismatch",
    "deadlock",
    "absent",
    "ended",
    "silent",
    "no_dump",
]
_GONE = ("ended", "silent", "no_dump")


class Fault(NamedTuple):
    kind: Kind
    wait: Wait | None = None  # the rank's own call
    instead_of: Wait | None = None  # the others', in a mismatch


class Standoff(NamedTuple):
    """Ranks that hold up the job, of which none stands out. Each side is in one call."""

    kind: Literal["mismatch", "deadlock", "unfinished"]
    sides: list[tuple[Wait, list[int]]]


class Culprits:
    def __init__(self, evidence: list[RankEvidence]) -> None:
        self.everyone = {rank.rank: rank for rank in evidence}
        self.calls = Calls(self.everyone)
        self.missing = [rank.rank for rank in evidence if rank.state in ("silent", "no_dump")]
        self.standoffs: list[Standoff] = []
        self._on_gpus = any(
            not g.name.startswith("gloo:") for r in evidence if r.record for g in r.record.groups
        )
        self.faults = {rank.rank: fault for rank in evidence if (fault := self._own_fault(rank))}
        for group in self.calls.groups:
            self._compare_members(group)
        if not self.standoffs:
            self._blame(self._stopped_queueing())
        self._unplaced = {
            rank.rank
            for rank in evidence
            if self._may_wait(rank) and rank.rank not in self.calls.waits and rank.rank not in self.faults
        }
        self.graph = WaitGraph(self.everyone, self.calls, set(self.faults), self._unplaced)
        self._find_roots()

    def _own_fault(self, rank: RankEvidence) -> Fault | None:
        if rank.state == "stopped" or (rank.state == "gil" and not self._may_wait(rank)):
            return Fault("stopped" if rank.state == "stopped" else "gil")
        if any(gpu.own and not gpu.answers for gpu in rank.gpus):
            return Fault("gpu")
        return None

    def _may_wait(self, rank: RankEvidence) -> bool:
        # Some CUDA calls keep the GIL while they spin behind a collective.
        spins = rank.state == "gil" and rank.busy and self._on_gpus
        return spins or rank.state == "unseen" or (rank.may_wait and not rank.raised)

    def _compare_members(self, group: Group) -> None:
        for number in sorted(set(group.first_unfinished.values())):
            calls = group.collectives[number]
            sides = _sides({rank: Wait(group, call) for rank, call in calls.items()}, _signature)
            if len(sides) > 1 and all(wait.call.operation for wait, _ in sides):
                odd = self._odd_ones(sides, lambda rank: calls[rank].out_of_turn)  # noqa: B023
                usual = next((wait for wait, ranks in sides if ranks[0] not in odd), None)
                self._blame({rank: Fault("mismatch", Wait(group, calls[rank]), usual) for rank in odd})
                self.standoffs += [] if odd else [Standoff("mismatch", sides)]
                # After the first, every call may differ.
                return
            if sides[0][0].call.needs_all and group.least_entered >= number and not group.without_record:
                inside = group.still_in(number)
                if 2 * len(inside) <= len(group.members):
                    self._blame({rank: Fault("behind", self.calls.waits[rank][0]) for rank in inside})

    def _blame(self, faults: dict[int, Fault]) -> None:
        for rank, fault in faults.items():
            self.faults.setdefault(rank, fault)

    def _find_roots(self) -> None:
        graph, everyone = self.graph, self.everyone
        roots = [n for n in everyone if not graph.edges[n] and graph.sources[n] and n not in self.faults]
        gone = [n for n in roots if everyone[n].state in _GONE]
        self._blame(
            {n: self._absence(n) for n in roots if n not in self._unplaced and everyone[n].state not in _GONE}
        )
        # Where most ranks are missing, it is likelier that their evidence was lost on the way.
        if _minority(self.missing, everyone) == self.missing:
            self._blame({n: self._absence(n) for n in gone})
        if not self.standoffs:
            for circle in graph.circles():
                self._break_circle(circle)
        if self.faults or self.standoffs:
            return
        # What seems to wait and is itself waited for is the cause, if nothing else is.
        spinning = [n for n in self._unplaced if everyone[n].state == "gil"]
        if suspects := _minority(spinning, everyone) or _minority(
            [n for n in roots if n in self._unplaced], everyone
        ):
            self._blame({n: self._absence(n) for n in suspects})
        elif not self.calls.waits and not any(everyone[n].may_wait for n in self._unplaced):
            self._blame({n: self._absence(n) for n, rank in everyone.items() if rank.stack})

    def _absence(self, number: int) -> Fault:
        rank = self.everyone[number]
        kinds: dict[str, Kind] = {"ended": "ended", "silent": "silent", "no_dump": "no_dump", "gil": "gil"}
        return Fault("raised" if rank.raised else kinds.get(rank.state, "absent"))

    def _break_circle(self, ranks: list[int]) -> None:
        oldest = {rank: self.calls.waits[rank][0] for rank in ranks if rank in self.calls.waits}
        sides = _sides(oldest, _call_of)
        # A rank may leave a call unfinished on purpose, and its stack then shows that it does not wait.
        free = (n for n in ranks if (r := self.everyone[n]).stack and not r.may_wait and not r.busy)
        if found := _minority(free, ranks):
            self._blame({n: self._absence(n) for n in found})
        elif ready := [(wait, side) for wait, side in sides if _awaits_nobody(wait, side)]:
            for wait, side in ready:
                behind = self._behind(wait, side)
                self._blame({n: Fault("behind", oldest[n]) for n in behind})
                self.standoffs += [] if behind else [Standoff("unfinished", [(wait, side)])]
        # A longer circle may also come from a failed GPU, whose sends never get a state.
        elif len(sides) == 2 and (odd := self._odd_ones(sides, lambda rank: oldest[rank].call.out_of_turn)):
            self._blame({n: Fault("deadlock", oldest[n]) for n in odd})
        elif sides:
            self.standoffs.append(Standoff("deadlock", sides))

    def _behind(self, wait: Wait, ranks: list[int]) -> list[int]:
        """Those whose GPU holds up a call that is the oldest of all who are still in it."""
        if not wait.group.knows_members:
            return []
        if not wait.call.is_p2p and len(ranks) <= max(len(wait.group.members) / 2, 1):
            return ranks
        # Only with TORCH_NCCL_ENABLE_TIMING does torch know which calls have started.
        queued = (rank for rank in ranks if self.calls.waits[rank][0].call.state == "queued")
        return _minority(queued, ranks)

    def _stopped_queueing(self) -> dict[int, Fault]:
        """For dumps, which have no stacks. Hosts run ahead of their GPUs to one point, unless they fail."""
        found: dict[int, Fault] = {}
        oldest = {rank: waits[0] for rank, waits in self.calls.waits.items() if not waits[0].call.is_p2p}
        for wait, ranks in _sides(oldest, _call_of):
            lagging = {rank for rank in ranks if not self.everyone[rank].stack and wait.group.lags(rank)}
            if 2 * len(lagging) < len(ranks):
                found |= {rank: Fault("absent") for rank in lagging if self._lags_alone(rank, lagging)}
        return found

    def _lags_alone(self, rank: int, lagging: set[int]) -> bool:
        shared = [
            group for group in self.calls.groups_of[rank] if len(group.members) > 1 and group.most_entered
        ]
        behind = [group for group in shared if group.lags(rank)]
        # A whole stage may wait for its GPUs at a point of its own, and so may a rank that logs or loads.
        with_its_stage = any(lagging.issuperset(group.members) for group in shared)
        leads = rank == len(self.everyone) - 1 or any(rank == group.members[0] for group in behind)
        return len(behind) >= min(len(shared), 2) and not (with_its_stage or leads)

    def _odd_ones(self, sides: list[tuple[Wait, list[int]]], out_of_turn: Callable[[int], bool]) -> list[int]:
        """The few against the many; else those that broke their own habit; else those a step ahead."""
        ranks = [rank for _, side in sides for rank in side]
        others = ranks[len(sides[0][1]) :]
        if len(others) < len(sides[0][1]):
            return others
        steps = {rank: self.everyone[rank].step or 0 for rank in ranks}
        least = min(steps.values())
        return _minority(filter(out_of_turn, ranks), ranks) or _minority(
            (n for n in ranks if steps[n] > least), ranks
        )


def _signature(rank: int, wait: Wait) -> Hashable:
    return wait.call.operation, wait.call.size


def _call_of(rank: int, wait: Wait) -> Hashable:
    """The same for all who take part in one call."""
    group, call = wait
    if call.is_p2p:
        return (group, rank, call.peer) if call.operation == "send" else (group, call.peer, rank)
    return group, call.number


def _awaits_nobody(wait: Wait, ranks: list[int]) -> bool:
    """Whether these ranks, whose oldest call it is, are all that it still needs."""
    group, call = wait
    if call.is_p2p:
        return len(ranks) == 2
    return group.least_entered >= call.number and len(group.still_in(call.number)) == len(ranks)


def _sides(waits: dict[int, Wait], key: Callable[[int, Wait], Hashable]) -> list[tuple[Wait, list[int]]]:
    """The largest first."""
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for rank, wait in waits.items():
        alike[key(rank, wait)].append(rank)
    return [(waits[ranks[0]], ranks) for ranks in sorted(alike.values(), key=len, reverse=True)]


def _minority(some: Iterable[int], everyone: list[int] | dict[int, RankEvidence]) -> list[int]:
    """Empty if they are more than half."""
    found = list(some)
    return found if 2 * len(found) <= len(everyone) else []
