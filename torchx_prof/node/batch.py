"""The batch script's own steps, around its one srun."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import time

from torchx_prof.errors import BadInput
from torchx_prof.node import closing, ports, runtime
from torchx_prof.node.start import Start, claim_at_start, manifest_of
from torchx_prof.plan.job_plan import JobPlan
from torchx_prof.rundir import outcome
from torchx_prof.rundir.folder import Attempt, RunDir
from torchx_prof.terminal import say

_WATCH_INTERVAL_S = 30


def main(step: str, start: str = "", srun_code: str = "") -> int:
    if step == "begin":
        print(_begin(JobPlan.from_text(sys.stdin.read())).to_text())
        return 0
    known = Start.from_text(start)
    attempt = RunDir(known.run_dir).attempt(known.attempt)
    if step == "watch":
        with contextlib.suppress(BadInput):
            _report_once_saved(attempt)
        return 0
    failure = outcome.first_failure(attempt)
    # srun may return a peer's 143 in place of the code that brought the job down.
    code = failure.exit_code if failure else int(srun_code)
    try:
        _end(attempt, code, failure.cause if failure else None)
    except Exception as error:
        say(f"the end of the job could not be recorded: {error}")
    return code


def _begin(plan: JobPlan) -> Start:
    job_id = os.environ["SLURM_JOB_ID"]
    run = claim_at_start(plan.out, manifest_of(plan), "slurm", job_id)
    say(f"profiling into {run.path}; each rank's output is in slurm-{job_id}-<role>-<k>.out and .err")
    with contextlib.suppress(OSError):
        if not RunDir(plan.out).runtime.exists():
            runtime.write_zip(RunDir(plan.out).runtime)
    command = ["scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]]
    nodes = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.split()
    hosts = [nodes[seat.node] for seat in plan.layout.seats() if seat.group_node == seat.local_rank == 0]
    attempt = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    port = ports.free_port(int(job_id), len(hosts))
    return Start("slurm", job_id, str(run.path), attempt, hosts, port, log_dir=os.getcwd())


def _report_once_saved(attempt: Attempt) -> None:
    """A job may train for days after its last window."""
    for rank in range(attempt.run.manifest["world_size"]):
        while not attempt.status(rank).settled:
            time.sleep(_WATCH_INTERVAL_S)
    # One that is about to end gets its report then.
    time.sleep(_WATCH_INTERVAL_S)
    if (first := attempt.status(0)).state == "running":
        os.nice(10)
        closing.log_report(attempt, first.logs.get("stderr"))


def _end(attempt: Attempt, code: int, cause: str | None) -> None:
    statuses = attempt.statuses()
    for status in statuses:
        if status.state != "ended":
            attempt.write_status(status.abandoned(cause))
    closing.log_report(attempt, statuses[0].logs.get("stderr"))
    outcome.record_end(attempt, code)
