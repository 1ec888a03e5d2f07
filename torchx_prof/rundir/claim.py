"""Makes a folder one run's own."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from torchx_prof import slurm
from torchx_prof.errors import BadInput
from torchx_prof.rundir.atomic import create_json, read_json, write_json
from torchx_prof.rundir.folder import FORMAT, RunDir

CREATED_FORMAT = "%Y-%m-%dT%H:%M:%SZ"
# A site's flags may hold `--export=TOKEN=...`, and say nothing about the profile.
_UNRECORDED = ("sbatch_args", "srun_args")


def manifest(
    run_id: str, name: str, world_size: int, options: Mapping[str, object], versions: Mapping[str, str]
) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "id": run_id,
        "name": name,
        "world_size": world_size,
        "options": {key: value for key, value in options.items() if key not in _UNRECORDED},
        "versions": dict(versions),
    }


def taken(run: RunDir) -> BadInput:
    return BadInput(f"out={str(run.path)!r} holds another run. Give a new folder, or leave `out` unset.")


def claim(run: RunDir, ours: Mapping[str, Any]) -> bool:
    """True for the one caller that wrote run.json, False for the run's other processes."""
    if run.holds_remains():
        raise taken(run)
    created = time.strftime(CREATED_FORMAT, time.gmtime())
    if not run.holds_run() and create_json(run.manifest_path, {**ours, "created": created}):
        return True
    found = read_json(run.manifest_path) or {}
    if any(found.get(key) != ours[key] for key in ("id", "world_size")):
        raise taken(run)
    return False


def record_job(run: RunDir, scheduler: str, job_id: str) -> bool:
    """Name the job that fills the folder. False where another job does."""
    record = {"scheduler": scheduler, "id": job_id}
    if not run.job_path.exists() and create_json(run.job_path, record):
        if scheduler == "slurm" and (submission := slurm.submission_of(job_id)):
            write_json(run.job_path, {**record, "submission": asdict(submission)})
        return True
    return (read_json(run.job_path) or {}).get("id") == job_id
