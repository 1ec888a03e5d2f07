"""Spots a kernel that waits for other ranks, though its name is not one of communication."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torchx_prof.analysis.job.model import JobSummary

_MIN_SHARE_OF_STEP = 0.05
_MAX_RANKS = 64
_TELLING_NAME = re.compile(r"all.?(?:reduce|gather|to.?all)|reduce.?scatter|barrier|p2p|a2a", re.IGNORECASE)


def suspected_collective(job: JobSummary) -> str | None:
    """It is longest on the rank that gets to it first, and ends on that one when it does on the last."""
    ranks = list(job.steady)[:: len(job.steady) // _MAX_RANKS + 1]
    if len(ranks) < 2 or not job.marked or not job.has_gpu:
        return None
    devices = [job.first_steady_window(rank).main_device for rank in ranks]
    rows = [{row.name: row for row in device.averages.get("kernels", [])} for device in devices]
    found = []
    for name in set.intersection(*(set(device.kernel_offsets) for device in devices)):
        if len({table[name].count if name in table else 0 for table in rows}) > 1 or name not in rows[0]:
            continue
        times = [table[name].per_step_ns or 0 for table in rows]
        early, late = times.index(max(times)), times.index(min(times))
        difference = times[early] - times[late]
        computes = [job.costs[ranks[n]].compute_ns for n in (early, late)]
        (early_start, early_end), (late_start, late_end) = (
            devices[n].kernel_offsets[name] for n in (early, late)
        )
        ends_together = abs(late_end - early_end) < (late_start - early_start) / 4
        # Among many short calls the ends are too close to tell, but the totals still make up for each other.
        makes_up = _TELLING_NAME.search(name) and abs(computes[0] - computes[1]) < difference / 2
        if difference >= _MIN_SHARE_OF_STEP * job.step_ns and (ends_together or makes_up):
            found.append((difference, name))
    return max(found)[1] if found else None
