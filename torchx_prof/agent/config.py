"""Which rank this process is, where a launcher inside the task has started it."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple

from torchx_prof.protocol import AgentConfig


class Identity(NamedTuple):
    rank: int
    world_size: int


def launched_as(config: AgentConfig) -> Identity | None:
    """None for a process that is the rank that the supervisor started."""
    given = Identity(*(config.given_identity or (config.rank, config.world_size)))
    found = inherited = Identity(_number("RANK", given.rank), _number("WORLD_SIZE", given.world_size))
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        found = Identity(distributed.get_rank(), distributed.get_world_size())
    return found if config.launcher or inherited != given or found.world_size > given.world_size else None


def _number(name: str, default: int) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else default
