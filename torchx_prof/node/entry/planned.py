"""A task of a planned job: looks up its rank in the plan, and becomes that rank's supervisor."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import shutil
import sys

from torchx_prof.host.runtime import hold_zip
from torchx_prof.node.entry.start import Start, claim_at_start, manifest_of
from torchx_prof.node.supervisor import supervise
from torchx_prof.node.task import Task, why_left_out
from torchx_prof.plan import rank_variables
from torchx_prof.plan.commands import is_python
from torchx_prof.plan.job_plan import FIRST_HOST_VARIABLE, JobPlan
from torchx_prof.plan.layout import Group, RankPlacement
from torchx_prof.plan.nsys_flags import Flags
from torchx_prof.rundir.held import HeldAttempt, run_key

PLAN_VARIABLE = "_TORCHX_PROF_PLAN"
# Linux takes no longer string than 128 kB into a new process.
_PART = 100_000


def plan_variables(plan: JobPlan) -> dict[str, str]:
    """The plan for local_cwd, which gives its replicas no input."""
    text = plan.to_text()
    return {f"{PLAN_VARIABLE}{n}": text[at : at + _PART] for n, at in enumerate(range(0, len(text), _PART))}


def main(start_text: str, node: str | None = None, local_rank: str | None = None) -> int:
    hold_zip()
    start = Start.from_text(start_text)
    parts = (os.environ.pop(f"{PLAN_VARIABLE}{n}", "") for n in itertools.count())
    plan = JobPlan.from_text("".join(itertools.takewhile(bool, parts)) or sys.stdin.read())
    slot = int(node or os.environ["SLURM_NODEID"]), int(local_rank or os.environ["SLURM_LOCALID"])
    earlier = list(
        itertools.takewhile(
            lambda placement: (placement.node, placement.local_rank) <= slot, plan.layout.placements()
        )
    )
    placement = earlier.pop()
    if (placement.node, placement.local_rank) != slot:
        # Every node has as many tasks as the fullest role needs.
        return 0
    batch_log = None
    if start.scheduler == "slurm":
        batch_log = os.dup(2)
        _open_logs(f"{start.log_dir}/slurm-{start.job_id}-{placement.role}-{placement.replica}")
    else:
        run = claim_at_start(plan.out, manifest_of(plan), start.scheduler, start.job_id)
        start = start._replace(run_dir=str(run.path), run_key=run_key(run))
    return supervise(dataclasses.replace(task_for(plan, start, placement, earlier), batch_log=batch_log))


def _open_logs(stem: str) -> None:
    """Where `torchx log` looks. Failing that, the output goes to the batch script's log."""
    for fd, suffix in ((1, "out"), (2, "err")):
        with contextlib.suppress(OSError), open(f"{stem}.{suffix}", "ab") as log:
            os.dup2(log.fileno(), fd)


def task_for(plan: JobPlan, start: Start, placement: RankPlacement, earlier: list[RankPlacement]) -> Task:
    layout, local = plan.layout, start.scheduler != "slurm"
    profile, group = layout.profile, layout.groups[placement.group_index]
    replica = plan.replicas[placement.role].expand(start.job_id, placement.group_node)
    nsys, command = "nsys", replica.words
    flags: Flags = {}
    if placement.duty != "unprofiled" and profile.backend == "nsys":
        nsys, flags, command = replica.split_nsys()
    env = _environment(start, placement, group, replica.env)
    if group.torchrun:
        command = [_python_of(group.torchrun, env), *command[1:]]

    gpus_visible, gpu_count = env.get("CUDA_VISIBLE_DEVICES"), group.gpus if local else 0
    if start.splits_gpus and group.gpus:
        shares = [each.gpus for each in layout.groups for _ in range(each.nodes)]
        first = sum(shares[: placement.node])
        env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(first, first + group.gpus)))
        gpus_visible, gpu_count = None, sum(shares)
    # On local_cwd all nodes are one host.
    host_has_collector = local and any(other.duty == "metrics" for other in earlier)
    return Task(
        run_id=plan.id,
        attempt=HeldAttempt(start.run_dir, start.run_key, start.attempt),
        rank=placement.rank,
        world_size=layout.world_size,
        profile=profile,
        command=command,
        env=env,
        left_out=why_left_out(profile, placement.rank)
        if group.chosen
        else f"`roles` leaves out {group.name}",
        nsys=nsys,
        nsys_flags=flags,
        collects_metrics=placement.duty == "metrics" and not host_has_collector,
        gpu_count=gpu_count,
        gpus_visible=gpus_visible,
        launcher=group.whole_replica,
        trains=group.chosen,
        speaks_for_job=placement.duty != "unprofiled"
        and all(other.duty == "unprofiled" for other in earlier),
        stops_with_peers=local,
        reports_if_last=local,
        signals_group=local,
        runs_copy=plan.runs_copy,
    )


def _environment(start: Start, placement: RankPlacement, group: Group, own: dict[str, str]) -> dict[str, str]:
    inherited = {**os.environ, FIRST_HOST_VARIABLE: start.hosts[0]}
    if not group.gets_rank_variables:
        return inherited | own
    host, port = start.hosts[placement.group_index], group.port or start.port + placement.group_index
    ours = rank_variables.rank_variables(group, placement.group_node, placement.local_rank, host, port)
    if group.whole_replica:
        return inherited | ours | own
    ours |= rank_variables.elastic_variables(start.job_id, start.attempt)
    return rank_variables.torchrun_defaults(group) | inherited | own | ours


def _python_of(torchrun: str, env: dict[str, str]) -> str:
    """The Python that torchrun would have used; with no torchrun on PATH, the supervisor's own."""
    if env.get("PYTHON_EXEC"):
        return env["PYTHON_EXEC"]
    found = shutil.which(torchrun, path=env.get("PATH"))
    if found is None:
        return sys.executable
    with contextlib.suppress(OSError), open(found, "rb") as script:
        python = os.fsdecode(script.readline(4096)).removeprefix("#!").strip()
        if is_python(python) and os.access(python, os.X_OK):
            return python
    # A shim, or a path too long for the first line.
    return shutil.which("python", path=os.path.dirname(found)) or sys.executable
