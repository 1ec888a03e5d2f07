"""Reduces a dump of PyTorch's Flight Recorder to what a hang's diagnosis needs. Standard library only."""

from __future__ import annotations

import collections
import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torchx_prof.frames import spell_stack
from torchx_prof.rundir.evidence import Call, FlightRecord, ProcessGroup, packed, runs_of
from torchx_prof.rundir.manifest import MOST_RANKS

# Of each group. A host may queue thousands behind the one that hangs, and the first tell most.
_MOST_UNFINISHED, _MOST_FINISHED = 12, 3
_P2P = re.compile(r"(send|recv) (\d+)(?:->|<-)(\d+)")
# Members pass tensors of different sizes to these.
_UNEVEN = re.compile(r"all_?to_?all|^gather|^scatter|coalesced|send|recv|_oop")
_MOST_TENSORS = _MOST_DIMENSIONS = 16

Members = Mapping[str, tuple[str, list[int]]]  # a group's description and packed ranks, by its name


@dataclass
class _Entry:
    fields: Mapping[str, Any]
    call: Call

    @property
    def unfinished(self) -> bool:
        return self.call.state in ("queued", "started")


def reduce_dumps(dumps: list[Mapping[str, Any]], rank: int, members: Members | None = None) -> FlightRecord:
    """`dumps` are one rank's, one for each backend. `members` wins over what they say of their groups.

    Raises TypeError, ValueError, LookupError or AttributeError for what is no dump.
    """
    groups: dict[str, tuple[int, ProcessGroup]] = {}
    entries = [entry for dump in dumps for entry in _Dump(dump, rank, members or {}, groups).entries()]
    if dumps[1:]:
        entries.sort(key=_created_ns)
    kept = _latest(entries)
    _add_details(entries, kept)
    return FlightRecord(
        [group for _, group in groups.values()],
        [entry.call for entry in kept],
        max(map(_created_ns, entries[-1:]), default=0),
        min((_created_ns(entry) for entry in kept if entry.unfinished), default=0),
    )


class _Dump:
    def __init__(
        self,
        dump: Mapping[str, Any],
        rank: int,
        members: Members,
        groups: dict[str, tuple[int, ProcessGroup]],
    ) -> None:
        self._dump, self._rank, self._groups = dump, rank, groups
        self._config = {str(name): fields for name, fields in dump.get("pg_config", {}).items() if name != ""}
        self._members = members
        self._names: dict[str, str] = {}  # by the number that this process has for the group

    def entries(self) -> list[_Entry]:
        entries: list[_Entry] = []
        for fields in self._dump.get("entries", ()):
            entry = self._entry(fields)
            if entry.call.operation != "coalesced" or not _close_batch(entries, entry):
                entries.append(entry)
        self._read_counters(entries)
        return entries

    def _group(self, name: str, description: str, backend: str) -> tuple[int, ProcessGroup]:
        # One group may have both backends, and each counts its own calls.
        key = f"gloo:{name}" if backend == "gloo" else name
        if key not in self._groups:
            stated = self._config.get(name, {})
            known = self._members.get(name) or (stated.get("desc"), _parse_ranks(str(stated.get("ranks"))))
            # gloo may list a group's own numbering in place of the global ranks.
            members = known[1] if any(self._rank in run for run in runs_of(known[1])) else []
            self._groups[key] = len(self._groups), ProcessGroup(key, str(known[0] or description), members)
        return self._groups[key]

    def _entry(self, fields: Mapping[str, Any]) -> _Entry:
        backend, _, operation = fields["profiling_name"].rpartition(":")
        name, description = fields.get("process_group") or (fields.get("pg_id", 0), "")
        index, group = self._group(str(name), description, backend)
        self._names[str(fields.get("pg_id"))] = str(name)
        number = int(fields["collective_seq_id"] if "collective_seq_id" in fields else fields["seq_id"])
        call = Call(index, number, operation, "started" if fields.get("state") == "started" else "queued")
        if fields.get("state") == "completed" or fields.get("retired"):
            call.state = "done" if fields.get("state") == "completed" else "over"
        group.entered = max(group.entered, number)
        if operation.startswith(("send", "recv")):
            call.operation, call.number = operation[:4], int(fields.get("p2p_seq_id", number))
            call.peer = self._peer(operation, group)
        group.has_p2p |= call.is_p2p or bool(fields.get("p2p_seq_id"))
        return _Entry(fields, call)

    def _peer(self, operation: str, group: ProcessGroup) -> int | None:
        if (match := _P2P.match(operation)) is None:
            return None
        own, peer = (_member(group, int(place)) for place in match.groups()[1:])
        return peer if own == self._rank else None

    def _read_counters(self, entries: list[_Entry]) -> None:
        """A dump may hold the unfinished calls alone, or none. Then only torch's counters tell the rest."""
        counters = self._dump.get("pg_status", {})
        only_unfinished = all(entry.unfinished for entry in entries)
        for number, name in self._counter_names(counters).items():
            if f"gloo:{name}" in self._groups and name not in self._groups:
                continue
            entered, done = (
                int(counters[number][f"last_{end}_collective"]) for end in ("enqueued", "completed")
            )
            is_new = name not in self._groups
            index, group = self._group(name, "", "")
            if is_new:
                group.entered, group.from_counter = entered, True
            if "entries" not in self._dump and entered > max(done, 0):
                entries.append(_Entry({}, Call(index, max(done, 0) + 1, "")))
            own = [e.call for e in entries if e.call.group == index] if only_unfinished else []
            if own and own[-1].is_p2p and own[-1].number <= entered:
                # The entry that ended their batch is left out of such a dump.
                for call in own:
                    call.state = "done" if call.is_p2p and call.number <= done else call.state

    def _counter_names(self, counters: Mapping[str, Any]) -> dict[str, str]:
        """A process numbers its groups as it makes them, and torch names them in the same order."""
        named = {number: self._names[number] for number in counters if number in self._names}
        if len(counters) == len(self._config) and all(map(str.isdecimal, [*counters, *self._config])):
            in_order = dict(zip(sorted(counters, key=int), sorted(self._config, key=int), strict=True))
            if named.items() <= in_order.items():
                return in_order
        return named


def _close_batch(entries: list[_Entry], batch: _Entry) -> bool:
    """The calls of a batch never get a state: the entry after them has it. True for sends and receives."""
    p2p = False
    for position in reversed(range(len(entries))):
        call = entries[position].call
        open_or_its_own = entries[position].unfinished or call.number == batch.fields.get("p2p_seq_id")
        if call.group != batch.call.group or "coalesced" in call.operation or not open_or_its_own:
            break
        if call.is_p2p:
            call.state, p2p = batch.call.state, True
        elif call.number == batch.call.number and not p2p:
            del entries[position]
        else:
            break
    return p2p or bool(batch.fields.get("is_p2p"))


def _latest(entries: list[_Entry]) -> list[_Entry]:
    by_group: dict[tuple[int, bool], list[int]] = collections.defaultdict(list)
    for position, entry in enumerate(entries):
        by_group[entry.call.group, entry.unfinished].append(position)
    kept: set[int] = set()
    for (_, unfinished), positions in by_group.items():
        kept.update(
            [*positions[:_MOST_UNFINISHED], positions[-1]] if unfinished else positions[-_MOST_FINISHED:]
        )
    return [entries[position] for position in sorted(kept)]


def _add_details(entries: list[_Entry], kept: list[_Entry]) -> None:
    calls: set[object] = set()
    successions: set[object] = set()
    before: object = None
    for entry in entries:
        call, size = entry.call, _size(entry)
        key = call.group, call.operation, call.peer, size
        call.size, call.out_of_turn = size, key in calls and (before, key) not in successions
        calls.add(key)
        successions.add((before, key))
        before = key
    for entry in kept:
        if frames := entry.fields.get("frames"):
            plain = [(str(f["filename"]), int(f["line"]), str(f["name"])) for f in frames[:200]]
            entry.call.source = spell_stack([f for f in reversed(plain) if f[0].endswith(".py")])[1]


def _size(entry: _Entry) -> str:
    """Like `4,096 Float`."""
    shapes = entry.fields.get("input_sizes")
    if not shapes or _UNEVEN.search(entry.call.operation):
        return ""
    count = sum(math.prod(map(int, shape[:_MOST_DIMENSIONS])) for shape in shapes[:_MOST_TENSORS])
    return " ".join([f"{count:,}", *(entry.fields.get("input_dtypes") or ["elements"])[:1]])


def _created_ns(entry: _Entry) -> int:
    return int(entry.fields.get("time_created_ns") or 0)


def _member(group: ProcessGroup, place: int) -> int | None:
    if not group.members and group.description == "default_pg":
        return place
    for run in runs_of(group.members):
        if place < len(run):
            return run[place]
        place -= len(run)
    return None


@functools.lru_cache(maxsize=256)
def _parse_ranks(text: str) -> list[int]:
    ranks = list(map(int, re.findall(r"\d+", text)))
    if max(ranks, default=0) >= MOST_RANKS:
        raise ValueError(f"it names rank {max(ranks)}, past the limit of {MOST_RANKS} ranks")
    return packed(ranks)
