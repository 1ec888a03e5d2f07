"""What torch.distributed knows of this process's groups. Nothing here imports it, or communicates."""

from __future__ import annotations

import contextlib
import sys
from typing import Any


def joined() -> bool:
    return bool(_groups())


def members() -> dict[str, tuple[str, list[int]]]:
    """Each group's description and packed ranks, by its name. gloo leaves them out of its Flight Recorder."""
    from torchx_prof.rundir.evidence import packed

    return {
        group.group_name: (getattr(group, "group_desc", ""), packed(sorted(ranks, key=ranks.get)))
        for group, ranks in _groups().items()
    }


def shortest_timeout_s() -> int | None:
    found = []
    for group in _groups():
        # These are private, and not every backend has them.
        with contextlib.suppress(Exception):
            for device in group._device_types:
                found.append(int(group._get_backend(device).options._timeout.total_seconds()))
    return min(found, default=None)


def _groups() -> dict[Any, Any]:
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    return dict(getattr(world, "pg_group_ranks", {}))
