"""The ranks' Flight Recorders side by side: who is in which call, and who has not reached it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from torchx_prof.analysis.units import shortened
from torchx_prof.rundir.evidence import Call, ProcessGroup, RankEvidence, unpacked


class Group:
    def __init__(self, stated: ProcessGroup, everyone: dict[int, RankEvidence]) -> None:
        self._stated, self._everyone = stated, everyone
        self.states: dict[int, ProcessGroup] = {}
        self.collectives: dict[int, dict[int, Call]] = defaultdict(dict)  # by number, then by rank
        self.first_unfinished: dict[int, int] = {}  # by rank
        self.unfinished_p2p: set[tuple[int, str, int | None]] = set()  # rank, operation and peer

    @property
    def title(self) -> str:
        name, description = self._stated.name.removeprefix("gloo:"), self._stated.description
        if description == "default_pg":
            return "the default group"
        return f"group {shortened(name if description in ('', 'undefined') else description)}"

    @property
    def knows_members(self) -> bool:
        return bool(self._stated.members) or self._stated.description == "default_pg"

    @cached_property
    def members(self) -> list[int]:
        if self._stated.members:
            return [rank for rank in unpacked(self._stated.members) if rank in self._everyone]
        return list(self._everyone if self.knows_members else self.states)

    @cached_property
    def without_record(self) -> list[int]:
        return [rank for rank in self.members if self._everyone[rank].record is None]

    @cached_property
    def entered(self) -> dict[int, int]:
        """The last collective of each member that has a record."""
        mixed = any(state.has_p2p for state in self.states.values())
        states = {rank: self.states.get(rank) for rank in self.members if self._everyone[rank].record}
        return {rank: s.entered if s and not (mixed and s.from_counter) else 0 for rank, s in states.items()}

    @cached_property
    def least_entered(self) -> int:
        return min(self.entered.values(), default=0)

    @cached_property
    def most_entered(self) -> int:
        return max(self.entered.values(), default=0)

    def lags(self, rank: int) -> bool:
        return self.entered.get(rank, 0) < self.most_entered

    def absent_from(self, number: int) -> list[int]:
        return [rank for rank, entered in self.entered.items() if entered < number]

    def still_in(self, number: int) -> list[int]:
        """Those that have entered it, and have not finished it or one before it."""
        entered = (rank for rank, last in self.entered.items() if last >= number)
        return [rank for rank in entered if self.first_unfinished.get(rank, number + 1) <= number]


class Wait(NamedTuple):
    group: Group
    call: Call

    @property
    def words(self) -> str:
        """Like "`all_reduce` #12 of the default group"."""
        name = f"`{shortened(self.call.operation)}`" if self.call.operation else "collective"
        return f"{name}{'' if self.call.is_p2p else f' #{self.call.number}'} of {self.group.title}"


class Calls:
    def __init__(self, everyone: dict[int, RankEvidence]) -> None:
        groups: dict[object, Group] = {}
        self.groups_of: dict[int, list[Group]] = {}
        made: dict[int, list[Wait]] = {}
        for number, rank in everyone.items():
            if (record := rank.record) is None:
                continue
            own = self.groups_of[number] = []
            for stated in record.groups:
                # Groups that were split off together may share a name.
                key = stated.name, *stated.members
                own.append(group := groups.get(key) or groups.setdefault(key, Group(stated, everyone)))
                group.states[number] = stated
            made[number] = [
                Wait(own[call.group], call) for call in record.calls if 0 <= call.group < len(own)
            ]
        self.groups = list(groups.values())
        # Each rank's unfinished calls, the oldest first.
        self.waits = {rank: waits for rank, calls in made.items() if (waits := list(_unfinished(calls)))}
        for number, calls in made.items():
            for group, call in calls:
                if not call.is_p2p:
                    group.collectives[call.number][number] = call
        for number, waits in self.waits.items():
            for group, call in waits:
                if call.is_p2p:
                    group.unfinished_p2p.add((number, call.operation, call.peer))
                else:
                    group.first_unfinished.setdefault(number, call.number)


def _unfinished(calls: list[Wait]) -> Iterator[Wait]:
    for wait in calls:
        group, call = wait
        # A call that has ended though a member never entered it has failed, as at a timeout.
        failed = call.state == "over" and call.needs_all and call.number == group.least_entered + 1
        if call.state in ("queued", "started") or (failed and call.number == group.most_entered):
            yield wait
