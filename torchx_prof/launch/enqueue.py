"""What torchx runs in place of sbatch: reserves the run folder, runs sbatch, and notes the job's id."""

from __future__ import annotations

import contextlib
import json
import subprocess

from torchx_prof.errors import BadInput
from torchx_prof.host import runtime
from torchx_prof.rundir import claim
from torchx_prof.rundir.folder import RunDir
from torchx_prof.rundir.job_record import record_job
from torchx_prof.terminal import say

# Nothing was queued, and the reason has been printed.
EXPLAINED_EXIT = 2


def main(out: str, manifest: str, *sbatch: str) -> int:
    run = RunDir(out)
    try:
        if not claim.claim(run, json.loads(manifest)):
            raise claim.taken(run)
    except (BadInput, OSError) as error:
        say(f"error: {error}")
        return EXPLAINED_EXIT
    try:
        # The job runs this release, whatever is installed by the time it starts.
        runtime.write_zip(run.runtime)
        answer = subprocess.run(sbatch, stdout=subprocess.PIPE, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        _give_back(run)
        why = "sbatch refused the job" if isinstance(error, subprocess.CalledProcessError) else error
        say(f"error: nothing was queued: {why}")
        return EXPLAINED_EXIT
    # A site's wrapper may print a banner first, and a federation adds `;cluster`.
    job_id = (answer.split() or [""])[-1].partition(";")[0]
    with contextlib.suppress(OSError):
        record_job(run, "slurm", job_id)
    say(f"job {job_id} is queued; run folder: {run.path}")
    print(job_id)
    return 0


def _give_back(run: RunDir) -> None:
    with contextlib.suppress(OSError):
        run.runtime.unlink(missing_ok=True)
        run.manifest_path.unlink()
        run.path.rmdir()
