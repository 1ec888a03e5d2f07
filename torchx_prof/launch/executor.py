"""A drop-in for `submitit.AutoExecutor`, whose tasks run under `torchx-prof exec`."""

from __future__ import annotations

import json
import os
import shlex
import sys
import time
from pathlib import Path
from typing import Any

import submitit

from torchx_prof.errors import BadInput, RunFailed
from torchx_prof.host.runtime import python_command
from torchx_prof.launch import compatibility
from torchx_prof.launch.facts import facts_of_caller
from torchx_prof.launch.job import Job
from torchx_prof.launch.out_folder import out_path
from torchx_prof.options.profile import Profile, checked_profile
from torchx_prof.rundir.folder import RunDir


class AutoExecutor(submitit.AutoExecutor):
    """Its jobs are submitit's own, with two additions: `job.run_dir`, and `job.profiled()` for our `Job`.

    Each job, and each task of an array, gets the folder `<out>/<job id>`.
    """

    def __init__(
        self, folder: str | Path, cluster: str | None = None, *, profile: Profile | None = None, **kwargs: Any
    ) -> None:
        compatibility.require("submitit")
        cluster = cluster or self.which()
        if cluster not in ("slurm", "local"):
            raise BadInput(f"cluster={cluster!r} starts no process to profile. Use 'slurm' or 'local'.")
        self.profile = checked_profile(profile)
        out = out_path(self.profile, "prof-runs")
        self._out = out if "%j" in out else os.path.join(out, "%j")
        options = json.dumps(self.profile.replace(out=self._out).to_json() | {"launch": facts_of_caller()})
        # submitit pastes this into a shell line, in the place of its Python.
        python = kwargs.pop(f"{cluster}_python", None) or shlex.quote(sys.executable)
        kwargs[f"{cluster}_python"] = f"{shlex.join(python_command('node.handwritten', options))} {python}"
        super().__init__(folder, cluster, **kwargs)

    def _internal_process_submissions(self, delayed_submissions: list[Any]) -> list[Any]:
        given = self._executor.parameters
        nodes = given.get("nodes", 1)
        self.profile.check_fits(nodes, nodes * given.get("ntasks_per_node", given.get("tasks_per_node", 1)))
        jobs: list[Any] = super()._internal_process_submissions(delayed_submissions)
        for job in jobs:
            job.run_dir = Path(self._out.replace("%j", job.job_id))
            job.profiled = _Profiled(job)
        return jobs


class _Profiled:
    """An object and not a closure, because people pickle their jobs."""

    def __init__(self, job: Any) -> None:
        self._job = job

    def __call__(self) -> Job:
        """Waits until the job has started, since its ranks create the run folder."""
        run = RunDir(self._job.run_dir)
        while not run.job_path.exists():
            if self._job.done() and not run.job_path.exists():
                raise RunFailed(f"job {self._job.job_id} ended before it made {run.path}. See its stderr().")
            time.sleep(0.5)
        return Job(run.path)
