"""Asks Slurm about a job, in ways that every version answers alike, with or without accounting."""

from __future__ import annotations

import subprocess

from torchx_prof.errors import RunFailed

UNREACHABLE = "UNREACHABLE"
QUEUED = {
    "PENDING",
    "CONFIGURING",
    "REQUEUED",
    "REQUEUE_HOLD",
    "REQUEUE_FED",
    "RESV_DEL_HOLD",
    "SPECIAL_EXIT",
}
ENDED = {
    *("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "PREEMPTED", "NODE_FAIL"),
    *("BOOT_FAIL", "DEADLINE", "OUT_OF_MEMORY", "REVOKED", "LAUNCH_FAILED"),
}
_TIMEOUT_S = 60


def run(*command: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(command, capture_output=True, errors="replace", timeout=_TIMEOUT_S, check=False)
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, 1, "", f"{command[0]} timed out")
    except OSError as error:
        return subprocess.CompletedProcess(command, 127, "", f"{command[0]}: {error.strerror}")


def job_state(job_id: str) -> str | None:
    """Slurm's word for it; UNREACHABLE where it does not answer here; None where it has forgotten the job."""
    queue = run("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job_id}")
    if queue.returncode == 0 and queue.stdout.split():
        return queue.stdout.split()[0]
    if queue.returncode and "Invalid job id" not in queue.stderr:
        return UNREACHABLE
    record = run("sacct", "--noheader", "--parsable2", "--allocations", "--format=State", f"--jobs={job_id}")
    # The first word, as in "CANCELLED by 0". The record may lag behind the queue.
    word = next(iter(record.stdout.split()), None) if record.returncode == 0 else None
    return word if word in ENDED else None


def restarts(job_id: str) -> int:
    count = run(
        "squeue", "--noheader", "--states=all", "--Format=RestartCnt", f"--jobs={job_id}"
    ).stdout.strip()
    return int(count) if count.isdigit() else 0


def cancel(job_id: str) -> None:
    done = run("scancel", job_id)
    if done.returncode:
        raise RunFailed(f"job {job_id} could not be cancelled: {done.stderr.strip()}")
