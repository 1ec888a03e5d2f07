"""Starts a local_cwd request for `submit()`. torchx's own scheduler would end the job with its runner."""

from __future__ import annotations

import os
import subprocess
import threading
from pathlib import Path
from typing import Any

from torchx_prof.host import processes
from torchx_prof.host.network import host_name
from torchx_prof.node.entry.start import manifest_of
from torchx_prof.plan.job_plan import JobPlan
from torchx_prof.rundir import claim
from torchx_prof.rundir.folder import RunDir
from torchx_prof.rundir.job_record import record_local_job
from torchx_prof.terminal import say


def start(request: Any, plan: JobPlan, keep_log_dir: bool) -> None:
    run = RunDir(plan.out)
    claim.claim(run, manifest_of(plan))
    say(f"run folder: {run.path}")
    logs = Path(request.log_dir) if keep_log_dir else run.logs
    started = []
    for placement in plan.layout.placements():
        params, folder = (
            request.role_params[placement.role][placement.replica],
            logs / placement.role / str(placement.replica),
        )
        folder.mkdir(parents=True)
        env = {"PYTHONUNBUFFERED": "1", **os.environ}
        env |= {name: value.replace(request.log_dir, str(logs)) for name, value in params.env.items()}
        env["PATH"] = _search_path(params.env.get("PATH", ""), os.environ.get("PATH", ""))
        with open(folder / "stdout.log", "ab") as out, open(folder / "stderr.log", "ab") as err:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            started.append(
                subprocess.Popen(params.args, env=env, cwd=params.cwd, start_new_session=True, **streams)
            )
    known = [processes.identity(process.pid) for process in started]
    record_local_job(run, request.app_id, host_name(), list(filter(None, known)))
    threading.Thread(target=lambda: [process.wait() for process in started], daemon=True).start()


def _search_path(*parts: str) -> str:
    return os.pathsep.join(filter(None, parts))
