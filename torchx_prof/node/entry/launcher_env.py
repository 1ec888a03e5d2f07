"""Tells a rank of a hand-written launch line who it is, from the variables that its launcher set."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from torchx_prof.errors import BadInput
from torchx_prof.host import processes


class LaunchInfo(NamedTuple):
    started_by: str  # `srun`, `torchrun`, `submitit` (its local executor) or `nobody`
    job_id: str  # the same in every rank, and after a requeue
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    node: int = 0
    nodes: int = 1
    # Tells the sruns of one job apart.
    step: str = ""
    # The same in the ranks that were started together, and no others that run at that time.
    launch: str = ""


def read_launch_info(env: Mapping[str, str]) -> LaunchInfo:
    def number(name: str, default: int) -> int:
        if not re.fullmatch(r"[0-9]{1,9}", env.get(name, "0")):
            raise BadInput(f"{name}={env[name]!r} is not a number. Unset it, or let the launcher set it.")
        return int(env.get(name, default))

    if env.get("SUBMITIT_EXECUTOR") == "local" and "SUBMITIT_LOCAL_JOB_ID" in env:
        rank = number("SUBMITIT_LOCAL_GLOBALID", 0)
        return LaunchInfo(
            "submitit", env["SUBMITIT_LOCAL_JOB_ID"], rank, number("SUBMITIT_LOCAL_NTASKS", 1), rank
        )
    slurm_job = slurm_job_id(env)
    step = env.get("SLURM_STEP_ID", "") if slurm_job else ""
    if "RANK" in env and "WORLD_SIZE" in env and not _is_sruns_task(env):
        rank, world_size = number("RANK", 0), max(number("WORLD_SIZE", 1), 1)
        local_rank = number("LOCAL_RANK", number("SLURM_LOCALID", rank))
        node = number("GROUP_RANK", number("SLURM_NODEID", 0))
        nodes = number("GROUP_WORLD_SIZE", number("SLURM_STEP_NUM_NODES", world_size))
        job_id = slurm_job or _torchrun_id(env)
        return LaunchInfo(
            "torchrun", job_id, rank, world_size, local_rank, node, nodes, step, _torchrun_key(env)
        )
    # The batch script itself has SLURM_PROCID and SLURM_NTASKS too, but no step.
    if slurm_job and "SLURM_STEP_NUM_TASKS" in env:
        ranks = number("SLURM_PROCID", 0), number("SLURM_STEP_NUM_TASKS", 1), number("SLURM_LOCALID", 0)
        hosts = number("SLURM_NODEID", 0), number("SLURM_STEP_NUM_NODES", 1)
        return LaunchInfo("srun", slurm_job, *ranks, *hosts, step, f"step {step}")
    return LaunchInfo("nobody", slurm_job or os.urandom(4).hex())


def _is_sruns_task(env: Mapping[str, str]) -> bool:
    """pyxis, and many scripts, give srun's own tasks a RANK too."""
    if not slurm_job_id(env) or "SLURM_STEP_NUM_TASKS" not in env or env["RANK"] != env.get("SLURM_PROCID"):
        return False
    if env.get("SLURM_TASK_PID") == str(os.getpid()) and env["SLURM_STEP_NUM_TASKS"] != "1":
        return True
    return "TORCHELASTIC_RUN_ID" not in env and env["WORLD_SIZE"] == env["SLURM_STEP_NUM_TASKS"]


def _torchrun_key(env: Mapping[str, str]) -> str:
    """Nodes may spell the first one's address in different ways, but not its port."""
    return _torchrun_id(env) if env.get("GROUP_WORLD_SIZE") == "1" else f"port {env.get('MASTER_PORT')}"


def slurm_job_id(env: Mapping[str, str]) -> str | None:
    if "SLURM_ARRAY_TASK_ID" in env and "SLURM_ARRAY_JOB_ID" in env:
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return env.get("SLURM_JOB_ID")


def _torchrun_id(env: Mapping[str, str]) -> str:
    run_id = env.get("TORCHELASTIC_RUN_ID", "none")
    if env.get("GROUP_WORLD_SIZE") == "1" and _parent_is_torchrun():
        # One torchrun is the whole job, and no two of them are the same process.
        key = f"{run_id} {processes.identity(os.getppid())}"
    else:
        key = run_id if run_id != "none" else f"{env.get('MASTER_ADDR')}:{env.get('MASTER_PORT')}"
    return f"{zlib.crc32(os.fsencode(key)):08x}"


def _parent_is_torchrun() -> bool:
    try:
        with open(f"/proc/{os.getppid()}/cmdline", "rb") as file:
            return re.search(rb"(^|[/\0])(torchrun|torch\.distributed\.\w+)\0", file.read()) is not None
    except OSError:
        return False


def first_host(nodelist: str) -> str:
    """`gpu07` of `gpu[07-09,12],cpu1`, with no call to scontrol, which a container may lack."""
    return re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", nodelist).partition(",")[0]
