"""How much memory the job may use on this host."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path


def job_memory_limit(env: Mapping[str, str], root: Path = Path("/")) -> int:
    """In bytes: the least of the host's memory, Slurm's grant and the limits of this process's cgroups."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_cgroup_limits(root)]
    per_node, per_cpu, cpus = (
        int(text) if (text := env.get(f"SLURM_{name}", "")).isdecimal() else 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    return min(filter(None, [*limits, (per_node or per_cpu * cpus) * 2**20]))


def _cgroup_limits(root: Path) -> Iterator[int]:
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers not in ("", "memory"):
                continue
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            # Slurm sets the limit on the job's group, some levels above the task's.
            for level in (Path(group), *Path(group).parents):
                with contextlib.suppress(OSError, ValueError):
                    yield int(
                        (root / "sys/fs/cgroup" / controllers / level.relative_to("/") / name).read_text()
                    )
