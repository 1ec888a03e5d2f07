"""A rank of a hand-written launch line. With no plan, the ranks agree through the run folder."""

from __future__ import annotations

import contextlib
import json
import os
import platform
from typing import Any

from torchx_prof import __version__
from torchx_prof.errors import BadInput
from torchx_prof.host import network
from torchx_prof.node.entry.launcher_env import LaunchInfo, first_host, read_launch_info, slurm_job_id
from torchx_prof.node.entry.start import claim_at_start
from torchx_prof.node.record import new_status
from torchx_prof.node.supervisor import supervise
from torchx_prof.node.task import Task, why_left_out
from torchx_prof.options.profile import Profile
from torchx_prof.plan import commands
from torchx_prof.plan.layout import Group
from torchx_prof.plan.nsys_flags import nsys_flags
from torchx_prof.plan.rank_variables import rank_variables
from torchx_prof.rundir import claim
from torchx_prof.rundir.facts import command_text
from torchx_prof.rundir.folder import Attempt, RunDir
from torchx_prof.rundir.held import HeldAttempt, run_key
from torchx_prof.rundir.job_record import record_job
from torchx_prof.rundir.manifest import new_manifest
from torchx_prof.terminal import say


def main(options: str, *command: str) -> int:
    """For a launcher that has resolved the options already. They may hold a `launch` for run.json."""
    try:
        given = json.loads(options)
        return run_rank(list(command), Profile.from_json(given), given.get("launch"))
    except BadInput as error:
        say(f"error: {error}")
        return 2


def run_rank(command: list[str], profile: Profile, launch: dict[str, Any] | None = None) -> int:
    return supervise(handwritten_task(command, profile, launch))


def handwritten_task(command: list[str], profile: Profile, launch: dict[str, Any] | None = None) -> Task:
    launch = launch or {"command": command_text({"": command})}
    info, launcher = read_launch_info(os.environ), commands.runs_launcher(command)
    profile.check_fits(info.nodes, info.world_size)
    # A submitit job's code sets torchrun's variables itself, and refuses to where they are set.
    by_submitit = "SUBMITIT_EXECUTOR" in os.environ
    env = dict(os.environ)
    if info.started_by == "srun" and not launcher and not by_submitit:
        env = _slurm_rank_variables(info) | env
    attempt = _next_attempt(_run_folder(command, profile, info, launch), info)
    left_out = why_left_out(profile, info.rank)
    collects = left_out is None and _wins_counters(profile, info, attempt)
    return Task(
        run_id=commands.file_safe(info.job_id),
        attempt=HeldAttempt(attempt.run.path, run_key(attempt.run), attempt.number),
        rank=info.rank,
        world_size=info.world_size,
        profile=profile,
        command=command,
        env=env,
        left_out=left_out,
        nsys=profile.nsys or "nsys",
        nsys_flags=nsys_flags(profile, metrics=collects),
        collects_metrics=collects,
        gpu_count=_gpus_in_use(info),
        gpus_visible=env.get("CUDA_VISIBLE_DEVICES"),
        # A command that is its node's only rank may start a process for each GPU.
        launcher=launcher or (info.started_by != "torchrun" and info.world_size == info.nodes),
        speaks_for_job=info.rank == (0 if profile.ranks == "all" else min(profile.ranks, default=0)),
        reports_if_last=True,
        signals_group=info.started_by == "torchrun",
        recorded_command=launch["command"],
    )


def _slurm_rank_variables(info: LaunchInfo) -> dict[str, str]:
    group = Group("", info.nodes, -(-info.world_size // info.nodes))
    host = first_host(os.environ.get("SLURM_STEP_NODELIST", "localhost"))
    port = network.port_for(int(os.environ["SLURM_JOB_ID"]) + 577 * int(info.step or 0))
    variables = rank_variables(group, info.node, info.local_rank, host, port)
    # srun may deal the ranks out in any order, and unevenly.
    rank, size = str(info.rank), str(info.world_size)
    return variables | {"RANK": rank, "ROLE_RANK": rank, "WORLD_SIZE": size, "ROLE_WORLD_SIZE": size}


def _run_folder(command: list[str], profile: Profile, info: LaunchInfo, launch: dict[str, Any]) -> RunDir:
    name = launch.get("name") or commands.name_of(command)
    default = f"prof-runs/{name}-%j" + (f".{info.step}" if info.step else "")
    out = os.path.abspath(os.path.expanduser(profile.out or default).replace("%j", info.job_id))
    versions = {"torchx_prof": __version__, "python": platform.python_version()}
    manifest = new_manifest(
        info.job_id, name, info.world_size, profile.to_json(), versions, launch["command"], launch.get("git")
    )
    if info.job_id == slurm_job_id(os.environ):
        return claim_at_start(out, manifest, "slurm", info.job_id)
    run = RunDir(out)
    try:
        if claim.claim(run, manifest):
            say(f"run folder: {run.path}")
        record_job(run, "exec", info.job_id)
    except OSError as error:
        raise BadInput(f"out={out!r} cannot be written: {error.strerror}. Give another folder.") from None
    return run


def _next_attempt(run: RunDir, info: LaunchInfo) -> Attempt:
    """The first attempt that this rank may join. A requeue, a restart or a second srun gets a new one."""
    restarts = (os.environ.get(name, "") for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"))
    number = sum(int(count) for count in restarts if count.isdigit())
    with contextlib.suppress(OSError):
        while not _joins(run.attempt(number), info):
            number += 1
    return run.attempt(number)


def _joins(attempt: Attempt, info: LaunchInfo) -> bool:
    """Launches that run side by side must not fill one attempt between them."""
    same = claim.join_launch(attempt, info.launch, os.environ.get("SLURM_RESTART_COUNT", "0"))
    return same and attempt.create_status(new_status(info.rank))


def _wins_counters(profile: Profile, info: LaunchInfo, attempt: Attempt) -> bool:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    has_gpus = (
        os.path.exists("/dev/nvidiactl") if visible is None else visible not in ("", "-1", "NoDevFiles")
    )
    if profile.gpu_metrics == "off" or (profile.gpu_metrics == "auto" and not has_gpus):
        return False
    if profile.metrics_nodes != "all" and info.node not in profile.metrics_nodes:
        return False
    if profile.ranks == "all" and info.local_rank:
        return False
    try:
        return claim.claim_counters(attempt, network.host_name(), info.rank)
    except OSError:
        return info.local_rank == 0


def _gpus_in_use(info: LaunchInfo) -> int:
    """Slurm shows a job only its own GPUs. Elsewhere, a host's ranks use the first ones, one each."""
    if info.started_by == "torchrun" and not slurm_job_id(os.environ):
        count = os.environ.get("LOCAL_WORLD_SIZE", "")
        return int(count) if count.isdigit() and "CUDA_VISIBLE_DEVICES" not in os.environ else 0
    return 0
