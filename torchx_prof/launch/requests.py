"""Replaces the request of torchx's scheduler with one that starts our supervisors."""

from __future__ import annotations

import dataclasses
import json
import os
import random
import shlex
from typing import Any

from torchx_prof.errors import BadInput
from torchx_prof.host import network
from torchx_prof.host.runtime import python_command, sharing_zip
from torchx_prof.node.entry.planned import plan_variables
from torchx_prof.node.entry.start import Start, manifest_of
from torchx_prof.options.slurm_args import chooses_cpu_binding
from torchx_prof.plan.batch_script import allocation, batch_script
from torchx_prof.plan.job_plan import JobPlan

# What torchx sets for a heterogeneous job of one-task components. All else that it sets is kept.
_REPLACED = {"ntasks", "ntasks-per-node", "cpus-per-task", "mem", "gpus-per-task", "gpus-per-node"}
_REPLACED_IN_SRUN = {"output", "error", "wait", "kill-on-bad-exit"}


@dataclasses.dataclass(repr=False)
class SlurmRequest:
    """Takes the place of torchx's SlurmBatchRequest, whose scheduler runs `cmd` on the script."""

    cmd: list[str]
    sbatch: list[str]
    directives: dict[str, str | None]
    script: str
    job_dir: str | None
    max_retries: int

    def materialize(self) -> str:
        return self.script

    def __repr__(self) -> str:
        return f"{shlex.join(self.sbatch)} $SBATCH_SCRIPT\n\n# $SBATCH_SCRIPT:\n{self.script}"


def check(scheduler: str, request: Any, replicas: dict[str, int]) -> None:
    if scheduler == "slurm":
        unchanged = set(request.replicas) == {f"{role}-{k}" for role, n in replicas.items() for k in range(n)}
    elif scheduler == "local":
        unchanged = {role: len(params) for role, params in request.role_params.items()} == replicas
    else:
        raise BadInput(
            f"the scheduler {scheduler!r} places each replica by itself, so a node's ranks could not share "
            "its GPUs and their one collector. Use -s slurm or -s local_cwd."
        )
    if not unchanged:
        raise BadInput("the app's roles or replicas were changed after profile_app. Change them before it.")


def pack(scheduler: str, request: Any, plan: JobPlan) -> Any:
    return _for_slurm(request, plan) if scheduler == "slurm" else _for_local(request, plan)


def _for_slurm(stock: Any, plan: JobPlan) -> SlurmRequest:
    replicas = list(stock.replicas.values())
    # torchx leaves memory out on partitions that do not count it.
    directives = allocation(plan.layout, asks_for_memory=any("mem" in each.sbatch_opts for each in replicas))
    directives |= {name: value for name, value in replicas[0].sbatch_opts.items() if name not in _REPLACED}
    srun_options = {
        name: value for name, value in replicas[0].srun_opts.items() if name not in _REPLACED_IN_SRUN
    }
    profile = plan.layout.profile
    unbound = not chooses_cpu_binding(profile.sbatch_args, profile.srun_args, os.environ)
    sbatch = [*stock.cmd, *profile.sbatch_args]
    request = SlurmRequest(
        cmd=python_command("launch.enqueue", plan.out, json.dumps(manifest_of(plan)), *sbatch),
        sbatch=sbatch,
        directives=directives,
        script=batch_script(
            plan, directives, srun_options, stock.max_retries, sharing_zip(python_command()[:-1]), unbound
        ),
        job_dir=stock.job_dir,
        max_retries=stock.max_retries,
    )
    # A newer torchx reads fields of its own, such as `images_to_push`. Its replicas would run unprofiled.
    for name in vars(stock).keys() - vars(request).keys() - {"replicas"}:
        setattr(request, name, getattr(stock, name))
    return request


def _for_local(request: Any, plan: JobPlan) -> Any:
    groups, placements = plan.layout.groups, list(plan.layout.placements())
    stock = [request.role_params[placement.role][placement.replica] for placement in placements]
    given = [plan.replicas[placement.role].env for placement in placements]
    visible = "CUDA_VISIBLE_DEVICES"
    splits_gpus = any(
        visible in params.env and visible not in env for params, env in zip(stock, given, strict=True)
    )
    port = network.free_port(random.SystemRandom().getrandbits(16), len(groups))
    start = Start(
        "local_cwd", request.app_id, plan.out, 0, ["localhost"] * len(groups), port, None, splits_gpus
    )
    # torchx joins a role's PATH with its own, and the supervisor passes that on.
    replicas = {
        role: dataclasses.replace(replica, env={k: v for k, v in replica.env.items() if k != "PATH"})
        for role, replica in plan.replicas.items()
    }
    carried = plan_variables(dataclasses.replace(plan, replicas=replicas))
    for placement, params in zip(placements, stock, strict=True):
        params.args = python_command(
            "node.planned", start.to_text(), str(placement.node), str(placement.local_rank)
        )
        # The role's variables are the program's alone: its PYTHONPATH must not reach the supervisor.
        params.env = {k: v for k, v in params.env.items() if k not in replicas[placement.role].env} | carried
    return request
