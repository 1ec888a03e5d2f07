"""`job.json`: the scheduler's job that fills a run folder."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field

from torchx_prof import slurm
from torchx_prof.errors import BadInput
from torchx_prof.rundir import typed
from torchx_prof.rundir.atomic import create_json, read_json, write_json
from torchx_prof.rundir.folder import RunDir


@dataclass
class JobRecord:
    scheduler: str = ""
    id: str = ""
    submission: slurm.Submission | None = None
    # Of a job that `submit()` started on this host.
    host: str | None = None
    processes: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, object]:
        return {key: value for key, value in asdict(self).items() if value not in (None, [])}


def read_job(run: RunDir) -> JobRecord:
    """An empty record until the job has been named."""
    try:
        return typed.from_json(JobRecord, read_json(run.job_path) or {})
    except TypeError as error:
        raise BadInput(f"{run.job_path} cannot be read ({error}). Restore it.") from None


def record_job(run: RunDir, scheduler: str, job_id: str) -> bool:
    """Name the job that fills the folder. False where another job does."""
    if not run.job_path.exists() and create_json(run.job_path, JobRecord(scheduler, job_id).to_json()):
        if scheduler == "slurm" and (submission := slurm.submission_of(job_id)):
            write_json(run.job_path, JobRecord(scheduler, job_id, submission).to_json())
        return True
    return (read_json(run.job_path) or {}).get("id") == job_id


def record_local_job(run: RunDir, job_id: str, host: str, processes: list[str]) -> None:
    write_json(run.job_path, JobRecord("local_cwd", job_id, host=host, processes=processes).to_json())
