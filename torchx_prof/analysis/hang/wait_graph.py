"""Who waits for whom. A collective is a node between its ranks, so the graph grows with ranks, not pairs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from functools import partial

from torchx_prof.analysis.hang.calls import Calls, Wait
from torchx_prof.rundir.evidence import RankEvidence

_OTHER_END = {"send": "recv", "recv": "send"}


class WaitGraph:
    """A node is a rank's number, or a tuple."""

    def __init__(
        self,
        everyone: dict[int, RankEvidence],
        calls: Calls,
        faulty: Collection[int],
        unplaced: Collection[int],
    ) -> None:
        """`faulty` ranks wait for nobody. `unplaced` ones wait, in a call that no record shows."""
        self._everyone = everyone
        self.edges: dict[Hashable, list[Hashable]] = {}
        self._via: dict[tuple[int, Hashable], Wait] = {}
        by_world: dict[int, list[RankEvidence]] = defaultdict(list)
        for rank in everyone.values():
            by_world[rank.world].append(rank)

        def anyone(world: int) -> list[int]:
            free = [r for r in by_world[world] if r.rank not in calls.waits and r.rank not in unplaced]
            live = [r.rank for r in free if r.state not in ("ended", "silent", "no_dump")]
            return [*live, *(r for r in faulty if everyone[r].world == world)] or [r.rank for r in free]

        for number, rank in everyone.items():
            self.edges[number] = []
            if number in faulty:
                continue
            if number in unplaced or (
                number in calls.waits and not self._add_waits(number, calls.waits[number])
            ):
                self._link(number, ("anyone", rank.world), partial(anyone, rank.world))
        self.sources: dict[Hashable, list[Hashable]] = defaultdict(list)
        for node, targets in self.edges.items():
            for target in targets:
                self.sources[target].append(node)

    def _add_waits(self, rank: int, waits: list[Wait]) -> bool:
        """False if the records do not show whom it waits for."""
        for wait in waits:
            group, call = wait
            if not call.is_p2p and group.least_entered < call.number:
                node = ("absent", group, call.number)
                self._link(rank, node, partial(group.absent_from, call.number), wait)
            elif call.is_p2p and call.peer in self._everyone and self._everyone[call.peer].record:
                has_its_end = (call.peer, _OTHER_END[call.operation], rank) in group.unfinished_p2p
                if not has_its_end:
                    self._link(rank, call.peer, wait=wait)
        # Later calls may only be queued behind the oldest, so they tell nothing of a rank without a record.
        group, call = oldest = waits[0]
        if call.is_p2p:
            if call.peer in self._everyone:
                self._link(rank, call.peer, wait=oldest)
            return bool(self.edges[rank])
        if group.without_record:
            self._link(rank, ("unknown", group), lambda: group.without_record, oldest)
        if group.least_entered >= call.number:
            self._link(rank, ("inside", group, call.number), lambda: group.still_in(call.number), oldest)
            return group.knows_members
        return True

    def _link(
        self,
        rank: int,
        node: Hashable,
        targets: Callable[[], list[int]] | None = None,
        wait: Wait | None = None,
    ) -> None:
        """Without `targets`, the node is a rank."""
        if targets is not None and node not in self.edges:
            self.edges[node] = list(targets())
        if targets is None or self.edges[node]:
            self.edges[rank].append(node)
            if wait is not None:
                self._via.setdefault((rank, node), wait)

    def waiting_for(self, ranks: Collection[int]) -> tuple[dict[int, Wait | None], set[int]]:
        """The ranks that wait for these directly, each with its oldest such call, and all that wait."""
        targets = {
            *ranks,
            *(node for rank in ranks for node in self.sources[rank] if not isinstance(node, int)),
        }
        direct = {}
        for rank in self._everyone.keys() - set(ranks):
            if nodes := [node for node in self.edges[rank] if node in targets]:
                waits = [self._via[rank, node] for node in nodes if (rank, node) in self._via]
                direct[rank] = waits[0] if waits else None
        reached = _reach(ranks, self.sources, set())
        return direct, {node for node in reached if isinstance(node, int)} - set(ranks)

    def circles(self) -> Iterator[list[int]]:
        """Each set of ranks that wait for each other, and for nobody else."""
        # Kosaraju's algorithm.
        seen: set[Hashable] = set()
        for start in reversed(self._finishing_order()):
            if start in seen or not self.edges[start]:
                seen.add(start)
                continue
            component = _reach([start], self.sources, seen)
            if all(target in component for node in component for target in self.edges[node]):
                yield sorted(node for node in component if isinstance(node, int))

    def _finishing_order(self) -> list[Hashable]:
        order: list[Hashable] = []
        seen: set[Hashable] = set()
        path: list[tuple[Hashable, Iterator[Hashable]]] = [(None, iter(self.edges))]
        while path:
            if (node := next((each for each in path[-1][1] if each not in seen), None)) is None:
                order.append(path.pop()[0])
            else:
                seen.add(node)
                path.append((node, iter(self.edges[node])))
        return order[:-1]


def _reach(
    starts: Iterable[Hashable], edges: dict[Hashable, list[Hashable]], seen: set[Hashable]
) -> set[Hashable]:
    """Adds what it finds to `seen`, and goes through nothing that is in it."""
    found = list(starts)
    seen.update(found)
    for node in found:
        fresh = set(edges[node]) - seen
        seen |= fresh
        found += fresh
    return set(found)
