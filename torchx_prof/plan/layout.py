"""Each rank's node and role. The rewrite and every supervisor read the same placements."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torchx_prof.options.profile import Profile

Duty = Literal["metrics", "profiled", "unprofiled"]


@dataclass(frozen=True)
class Group:
    """The nodes of one role of the original app. Resources are per node; 0 leaves them to Slurm."""

    name: str
    nodes: int
    ranks_per_node: int
    cpus: int = 0
    gpus: int = 0
    memory_mb: int = 0
    chosen: bool = True  # by the `roles` option
    collects_metrics: bool = False
    # The command was not taken out of torchrun, so it may start several training processes.
    whole_replica: bool = False
    gets_rank_variables: bool = True
    torchrun: str | None = None  # the torchrun whose Python runs the command
    elastic_role: str = "default"
    port: int | None = None
    default_cpus: bool = False  # nobody has said how many


class RankPlacement(NamedTuple):
    rank: int
    node: int
    local_rank: int
    group_index: int
    group_node: int
    duty: Duty
    role: str
    replica: int


@dataclass(frozen=True)
class Layout:
    name: str
    profile: Profile
    groups: tuple[Group, ...]

    @property
    def nodes(self) -> int:
        return sum(group.nodes for group in self.groups)

    @property
    def world_size(self) -> int:
        return sum(group.nodes * group.ranks_per_node for group in self.groups)

    def placements(self) -> Iterator[RankPlacement]:
        """In the order of the global ranks, which run through the groups and fill one node at a time."""
        ranks = range(self.world_size) if self.profile.ranks == "all" else set(self.profile.ranks)
        nodes = range(self.nodes) if self.profile.metrics_nodes == "all" else set(self.profile.metrics_nodes)
        rank = node = 0
        for index, group in enumerate(self.groups):
            members = range(rank, rank + group.nodes * group.ranks_per_node)
            mixed = group.chosen and any(member in ranks for member in members)
            roles: dict[Duty, str] = {
                "metrics": f"{group.name}-metrics",
                "profiled": group.name,
                "unprofiled": f"{group.name}-unprofiled" if mixed else group.name,
            }
            filled: Counter[Duty] = Counter()
            for group_node in range(group.nodes):
                needs_collector = group.collects_metrics and node in nodes
                for local_rank in range(group.ranks_per_node):
                    duty: Duty = "unprofiled"
                    if group.chosen and rank in ranks:
                        duty = "metrics" if needs_collector else "profiled"
                        needs_collector = False
                    yield RankPlacement(
                        rank, node, local_rank, index, group_node, duty, roles[duty], filled[duty]
                    )
                    filled[duty] += 1
                    rank += 1
                node += 1
