"""What is known about a planned job only once it starts."""

from __future__ import annotations

import itertools
import json
from typing import Any, NamedTuple

from torchx_prof.errors import BadInput
from torchx_prof.plan.job_plan import JobPlan
from torchx_prof.rundir import claim
from torchx_prof.rundir.facts import command_text
from torchx_prof.rundir.folder import RunDir
from torchx_prof.rundir.job_record import record_job
from torchx_prof.rundir.manifest import new_manifest
from torchx_prof.terminal import say


class Start(NamedTuple):
    scheduler: str
    job_id: str
    run_dir: str
    attempt: int
    hosts: list[str]  # each group's first
    port: int
    log_dir: str | None = None
    splits_gpus: bool = False  # local_cwd's auto_set_cuda_visible_devices
    run_key: str = ""

    def to_text(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def from_text(cls, text: str) -> Start:
        return cls(**json.loads(text))


def manifest_of(plan: JobPlan) -> dict[str, Any]:
    layout, command = plan.layout, plan.command or command_text(plan.commands())
    options = layout.profile.to_json()
    return new_manifest(plan.id, layout.name, layout.world_size, options, plan.versions, command, plan.git)


def claim_at_start(out: str, manifest: dict[str, Any], scheduler: str, job_id: str) -> RunDir:
    """If another run took the folder while this job was queued, use one beside it and do not fail."""
    beside = (f"{out}-{job_id}-{number}" for number in itertools.count(2))
    for run in map(RunDir, itertools.chain([out, f"{out}-{job_id}"], beside)):
        try:
            if claim.claim(run, manifest):
                say(f"run folder: {run.path}")
            if record_job(run, scheduler, job_id):
                break
        except BadInput:
            continue
        except OSError as error:
            say(f"the run folder {run.path} cannot be written: {error.strerror}")
            break
    return run
