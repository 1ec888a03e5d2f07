"""One rank's orders. Every launch route ends by building a `Task` for the supervisor."""

from __future__ import annotations

import os
import zlib
from dataclasses import dataclass

from torchx_prof.host import scratch
from torchx_prof.host.network import host_name
from torchx_prof.notation import spell_numbers
from torchx_prof.options.profile import Profile
from torchx_prof.plan.nsys_flags import Flags
from torchx_prof.rundir.held import HeldAttempt


@dataclass(frozen=True)
class Task:
    run_id: str
    attempt: HeldAttempt
    rank: int
    world_size: int
    profile: Profile
    command: list[str]
    env: dict[str, str]
    # Why the rank is not profiled, if it is not.
    left_out: str | None
    nsys: str
    nsys_flags: Flags
    # Whether it collects its host's GPU metrics, and of how many of the visible GPUs (0: all).
    collects_metrics: bool
    gpu_count: int
    gpus_visible: str | None
    launcher: bool  # known to start the training processes; the agent detects other launchers
    trains: bool = True  # `after=exit` waits for its last step
    speaks_for_job: bool = False  # the lowest profiled rank prints shared warnings, and records the versions
    # Without Slurm or our batch script, the ranks end each other on a failure, and the last one reports.
    stops_with_peers: bool = False
    reports_if_last: bool = False
    # Whoever started the supervisor signals whole process groups, so the program's should get them too.
    signals_group: bool = False
    batch_log: int | None = None  # a descriptor of the batch script's log
    runs_copy: bool = False  # of the code as it was at the launch, so the launch's commit stands
    recorded_command: str | None = None  # for run.json, where each attempt may have its own

    def new_scratch(self, owner: str = "rank") -> scratch.Scratch:
        """Raises RunFailed."""
        # The runs of one hand-written job share their id, and must not share a folder.
        run = zlib.crc32(os.fsencode(f"{self.attempt.path} {self.attempt.key}"))
        name = f"{self.run_id}-{run:08x}-{self.attempt.number}-{host_name()}"
        return scratch.Scratch(scratch.candidates(self.profile.scratch, self.env), name, self.rank, owner)


def why_left_out(profile: Profile, rank: int) -> str | None:
    if profile.ranks == "all" or rank in profile.ranks:
        return None
    return f"`ranks` is {spell_numbers(profile.ranks)[:80] or 'empty'}"
