"""Asks Slurm about a job, in ways that every version answers alike, with or without accounting."""

from __future__ import annotations

import os
import subprocess
from dataclasses import dataclass
from typing import NamedTuple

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
# After these, accounting goes on with a new record of the same job, if it is requeued.
_RESTARTABLE = ("REQUEUED", "PREEMPTED", "NODE_FAIL")
_TIMEOUT_S = 60


@dataclass(frozen=True)
class Submission:
    """Tells a job from others with its id: ids wrap, restart after a reset, and repeat across clusters."""

    time: int  # by Slurm's clock; a requeue changes it
    user: int
    directory: str


class Known(NamedTuple):
    """What a run folder knows of its job."""

    id: str
    submission: Submission | None
    latest_submit_time: float  # for a folder without `submission`
    # Of a run that has ended. Without `submission`, a job that is active must have been restarted since.
    last_attempt: int | None


class QueueEntry(NamedTuple):
    state: str
    restarts: int
    submission: Submission


def run(*command: str, timeout_s: float = _TIMEOUT_S) -> subprocess.CompletedProcess[str]:
    try:
        env = {**os.environ, "SLURM_TIME_FORMAT": "%s"}
        return subprocess.run(command, env=env, capture_output=True, errors="replace", timeout=timeout_s)
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, 1, "", f"{command[0]} timed out")
    except OSError as error:
        return subprocess.CompletedProcess(command, 127, "", f"{command[0]}: {error.strerror}")


def submission_of(job_id: str) -> Submission | None:
    """Of a job that this user has just submitted, or is in."""
    try:
        entry = _queue_entry(job_id, timeout_s=10)
    except RunFailed:
        return None
    return entry.submission if entry and entry.submission.user == os.getuid() else None


def job_state(job: Known) -> tuple[str | None, int]:
    """Its state and restarts. The state is UNREACHABLE where Slurm is silent, and None if it forgot."""
    try:
        entry = _queue_entry(job.id)
    except RunFailed:
        return UNREACHABLE, 0
    return (entry.state, entry.restarts) if entry and _is_same(job, entry) else (_accounted_state(job), 0)


def _queue_entry(job_id: str, timeout_s: float = _TIMEOUT_S) -> QueueEntry | None:
    columns = ",".join(f"{name}:0|" for name in ("State", "RestartCnt", "SubmitTime", "UserID", "WorkDir"))
    queue = run(
        "squeue", "--noheader", "--states=all", f"--Format={columns}", f"--jobs={job_id}", timeout_s=timeout_s
    )
    if "Invalid job id" in queue.stderr or not (queue.returncode or queue.stdout.strip()):
        return None
    try:
        state, restarts, time, user, directory = queue.stdout.splitlines()[0].removesuffix("|").split("|", 4)
        return QueueEntry(state.strip(), int(restarts), Submission(int(time), int(user), directory))
    except (IndexError, ValueError):
        raise RunFailed(f"squeue does not answer: {queue.stderr}") from None


def _is_same(job: Known, entry: QueueEntry) -> bool:
    ours, found = job.submission, entry.submission
    if ours is not None:
        requeued = entry.restarts > 0 and found.time > ours.time
        return (found.user, found.directory) == (ours.user, ours.directory) and (requeued or found == ours)
    if job.last_attempt is not None and entry.state not in ENDED:
        return entry.restarts > job.last_attempt
    return entry.restarts > 0 or found.time <= job.latest_submit_time


def _accounted_state(job: Known) -> str | None:
    flags = ("--noheader", "--parsable2", "--allocations", "--duplicates", "--format=Submit,State")
    word = None
    for line in run("sacct", *flags, f"--jobs={job.id}").stdout.splitlines():
        time, _, state = line.partition("|")
        if time.isdecimal():
            fits = int(time) == job.submission.time if job.submission else int(time) <= job.latest_submit_time
            if fits or word in _RESTARTABLE:
                # The first word, as in "CANCELLED by 0".
                word = state.partition(" ")[0]
    # The record may lag behind the queue.
    return word if word in ENDED else None


def cancel(job_id: str) -> None:
    done = run("scancel", job_id)
    if done.returncode:
        raise RunFailed(f"job {job_id} could not be cancelled: {done.stderr.strip()}")
