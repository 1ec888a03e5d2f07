"""How a rank's program died: its exception or signal, and its last memory readings."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

# What gloo, NCCL and the store raise on a rank whose peer has died or never came, and what a
# DataLoader raises once the job is being ended.
_PEER_ERROR = re.compile(
    r"Dist(Backend|Network|Store)Error|gloo/transport|Connection (closed|reset) by (remote )?peer"
    r"|Gloo connectFullMesh|monitoredBarrier|NCCL (error|communicator was aborted)|Socket Timeout"
    r"|DataLoader worker .* signal: Terminated"
)
_OWN_ERROR = re.compile(
    r"out of memory|unhandled cuda error|invalid (usage|argument)|EADDRINUSE", re.IGNORECASE
)
_LAUNCHER_ERRORS = ("ChildFailedError", "ProcessRaisedException", "ProcessExitedException")


@dataclass
class Allocator:
    """The CUDA caching allocator's figures after an out-of-memory error."""

    device: int
    allocated_bytes: int
    reserved_bytes: int
    peak_allocated_bytes: int
    total_bytes: int
    retries: int
    snapshot: str | None = None  # relative to the run folder


@dataclass
class HostMemory:
    """In bytes. The readings are about a second apart, and the last is the latest."""

    limit: int  # of the job on this host
    rss: list[int] = field(default_factory=list)
    job: int | None = None  # all of the job's processes on this host, at the last reading
    oom_killed: bool = False  # the kernel counted such a kill in the job's cgroup


@dataclass
class Crash:
    time_ns: int
    rank: int | None = None  # where a launcher gave the process one
    pid: int | None = None
    step: int | None = None
    exception: str | None = None
    message: str = ""
    stack: list[str] = field(default_factory=list)
    source: str | None = None
    signal: str | None = None
    allocator: Allocator | None = None
    memory: HostMemory | None = None

    @property
    def follows_peer(self) -> bool:
        """Whether its exception only tells of another process's failure."""
        words = f"{self.exception}: {self.message}"
        lost_peer = _PEER_ERROR.search(words) and not _OWN_ERROR.search(words)
        return bool(lost_peer) or self.exception in _LAUNCHER_ERRORS
