"""What the supervisor tells the agent at start-up, and which rank that makes this process."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple

CONFIG_VARIABLE = "_TORCHX_PROF_AGENT"


class AgentConfig(NamedTuple):
    scratch: str
    rank: int = 0
    world_size: int = 1
    backend: str = "nsys"  # `nsys`, `torch`, or `none` for a rank that only counts steps
    steps: str = "10:15"  # sorted windows that do not overlap, `all`, `api` or `none`
    first_step: int | str = 0  # or `auto`
    watch: bool = True
    after: str = "continue"
    # The command is known to start the training processes, so even one that has trained may start more.
    launcher: bool = False
    given_identity: tuple[int, int] | None = None  # RANK and WORLD_SIZE as the command got them
    save_timeout: int = 600
    log_averages: bool = False
    record_shapes: bool = False
    with_stack: bool = False
    profile_memory: bool = False
    with_flops: bool = False
    cpu_activity: bool = True
    gzip: bool = True
    phases: bool = True
    layers: str = ""
    tensor_stats: tuple[str, ...] = ()
    adopt: tuple[str, ...] = ()  # further `module:function` callers whose torch profiler becomes ours
    pythonpath: str | None = None  # the program's own PYTHONPATH, to give back


class Identity(NamedTuple):
    rank: int
    world_size: int


def launched_as(config: AgentConfig, trains: bool = True) -> Identity | None:
    """The rank that a launcher inside the task gave this process. None where there is no launcher.

    A process that is not known to train may be the launcher itself.
    """
    given = Identity(*(config.given_identity or (config.rank, config.world_size)))
    found = inherited = Identity(_number("RANK", given.rank), _number("WORLD_SIZE", given.world_size))
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        found = Identity(distributed.get_rank(), distributed.get_world_size())
    renumbered = inherited != given or found.world_size > given.world_size
    return found if renumbered or (config.launcher and trains) else None


def _number(name: str, default: int) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else default
