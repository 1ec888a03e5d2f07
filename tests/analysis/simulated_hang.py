"""Flight Recorder dumps of a job with tensor, pipeline and data parallelism, in which some ranks fail.

A GPU runs its calls in order, and a call ends once all its members are in it. A host queues calls up to its
next synchronisation. The dumps have the fields of NCCL's, as in torch 2.9.
"""

import collections
import itertools
from typing import NamedTuple

# host: it queues no more. gpu: its GPU stops, and its host goes on. error: also, its last calls never
# get a state, and its host stops at the error.
FAULTS = ("host", "gpu", "error")


class Op(NamedTuple):
    group: str
    name: str
    peer: int | None = None


class SimulatedHang:
    def __init__(self, stages, replicas, shards, faults=None, sync_every=7, batched=False, lost_states=3):
        """`faults` gives a rank's kind of fault, and the call at which it comes, as a share of them all."""
        self.size, self.batched = stages * replicas * shards, batched
        self._lost_states = lost_states
        self.groups = {"0": ("default_pg", list(range(self.size)))}
        self.programs = [[] for _ in range(self.size)]
        self._plan(stages, replicas, shards)
        self._texts = {name: str(members) for name, (_, members) in self.groups.items()}
        self.faults = {
            rank: (kind, int(share * len(self.programs[rank])))
            for rank, (kind, share) in (faults or {}).items()
        }
        self.done = self._run()
        self.queued = [self._queued(rank, sync_every) for rank in range(self.size)]

    def _group(self, description, members):
        self.groups[name := str(len(self.groups))] = description, members
        return name

    def _plan(self, stages, replicas, shards):
        def rank(stage, replica, shard):
            return (stage * replicas + replica) * shards + shard

        sizes = {"DATA": (stages, shards), "TENSOR": (stages, replicas), "PIPELINE": (replicas, shards)}
        members = {
            "DATA": lambda a, b: [rank(a, n, b) for n in range(replicas)],
            "TENSOR": lambda a, b: [rank(a, b, n) for n in range(shards)],
            "PIPELINE": lambda a, b: [rank(n, a, b) for n in range(stages)],
        }
        own = collections.defaultdict(dict)
        for kind, counts in sizes.items():
            for place in itertools.product(*map(range, counts)):
                name = self._group(kind, members[kind](*place))
                for member in self.groups[name][1]:
                    own[member][kind] = name
        for number, program in enumerate(self.programs):
            tensor, data, pipeline = (own[number][kind] for kind in ("TENSOR", "DATA", "PIPELINE"))
            line = self.groups[pipeline][1]
            for _ in range(2):
                for order in (line, line[::-1]):
                    at = order.index(number)
                    program += [Op(pipeline, "recv", order[at - 1])] * (at > 0)
                    program += [Op(tensor, "_all_gather_base"), Op(tensor, "_reduce_scatter_base")]
                    program += [Op(pipeline, "send", peer) for peer in order[at + 1 : at + 2]]
                program += [Op(data, "all_reduce"), Op("0", "all_reduce")]

    def _run(self):
        done, arrived, ready = [0] * self.size, collections.defaultdict(list), list(range(self.size))
        for rank in ready:
            if done[rank] == self.faults.get(rank, (None, len(self.programs[rank])))[1]:
                continue
            op = self.programs[rank][done[rank]]
            key = op.group if op.peer is None else frozenset((rank, op.peer))
            arrived[key].append(rank)
            if len(arrived[key]) == (len(self.groups[op.group][1]) if op.peer is None else 2):
                for member in arrived.pop(key):
                    done[member] += 1
                    ready.append(member)
        return done

    def is_hit(self, rank):
        """Whether it got as far as its fault."""
        return self.done[rank] == self.faults[rank][1]

    def _queued(self, rank, sync_every):
        kind, at = self.faults.get(rank, (None, None))
        end = min((self.done[rank] // sync_every + 1) * sync_every, len(self.programs[rank]))
        # An error shows on the host a call later.
        return min(end, at + (kind == "error")) if kind in ("host", "error") else end

    def dump(self, rank, only_unfinished=False):
        kind = self.faults[rank][0] if rank in self.faults and self.is_hit(rank) else None
        known = max(self.done[rank] - self._lost_states, 0) if kind == "error" else self.done[rank]
        used = sorted({op.group for op in self.programs[rank][: self.queued[rank]]}, key=int)
        collectives, p2p, entries = collections.Counter(), collections.Counter(), []
        status = {name: {"last_enqueued_collective": -1, "last_completed_collective": -1} for name in used}
        for position, op in enumerate(self.programs[rank][: self.queued[rank]]):
            counter, name, members = (
                collectives if op.peer is None else p2p,
                op.name,
                self.groups[op.group][1],
            )
            counter[op.group] += 1
            for end in ["enqueued", *["completed"] * (position < known)]:
                status[op.group][f"last_{end}_collective"] = counter[op.group]
            if op.peer is not None:
                name += f" {members.index(rank)}{'->' if name == 'send' else '<-'}{members.index(op.peer)}"
            entry = {
                "pg_id": used.index(op.group),
                "process_group": (op.group, self.groups[op.group][0]),
                "collective_seq_id": collectives[op.group],
                "p2p_seq_id": p2p[op.group],
                "profiling_name": f"nccl:{name}",
                "time_created_ns": 10**18 + position,
                "input_sizes": [[2048, 512]],
                "input_dtypes": ["BFloat16"],
                "state": "completed" if position < known else "scheduled",
                "retired": position < known,
                "is_p2p": op.peer is not None,
            }
            if self.batched and op.peer is not None:
                entries.append(entry | {"state": "scheduled", "retired": False})
                entry |= {"profiling_name": "nccl:coalesced", "input_sizes": []}
            entries.append(entry)
        return {
            "version": "2.9",
            "pg_config": {n: {"name": n, "desc": self.groups[n][0], "ranks": self._texts[n]} for n in used},
            "pg_status": {str(used.index(name)): counts for name, counts in status.items()},
            "entries": [e for e in entries if not only_unfinished or e["state"] != "completed"],
        }
