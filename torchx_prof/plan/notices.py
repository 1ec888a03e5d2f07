"""What a user should hear about a plan before it is queued."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from torchx_prof.options.slurm_args import asks_for_gpus
from torchx_prof.plan.layout import Layout

_STOCK_CPUS, _STOCK_MEMORY_MB = 2, 1024
_ALLOCATION = ("nodes", "ntasks-per-node", "cpus-per-task", "gpus-per-node", "mem")


def notices(layout: Layout, directives: Mapping[str, str | None] | None) -> Iterator[str]:
    """`directives` are the batch script's, where there is one."""
    if directives is not None:
        asked = [f"--{name}={directives[name]}" for name in _ALLOCATION if name in directives]
        yield f"requesting {' '.join(asked)}"
        if len({(group.cpus, group.gpus, group.memory_mb) for group in layout.groups}) > 1:
            yield "the roles share one allocation, so every node gets what the most demanding role asks for"
        for group in layout.groups:
            if group.default_cpus and (group.gpus or asks_for_gpus(layout.profile.sbatch_args)):
                yield (
                    f"warning: this GPU job takes the default of {group.cpus} CPUs a node, which can starve "
                    "its data loaders and skew the profile; give --cpu (cpus_per_node) as for the real job"
                )
    profiled = {placement.group_index for placement in layout.placements() if placement.duty != "unprofiled"}
    if not profiled:
        yield "warning: `ranks` or `roles` is empty, so the job runs unprofiled"
    for group in (layout.groups[index] for index in sorted(profiled)):
        if (group.cpus, group.memory_mb) == (_STOCK_CPUS, _STOCK_MEMORY_MB):
            yield (
                f"warning: role {group.name!r} has torchx's stock 2 CPUs and 1024 MB a node, too little for "
                "ranks under a profiler; give the component --cpu and --memMB"
            )
        if group.whole_replica:
            yield f"role {group.name!r} is not a plain torchrun line, so each replica is profiled as one rank"
