"""A profiled job, known by its run folder."""

from __future__ import annotations

import math
import os
import signal
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchx_prof import slurm
from torchx_prof.errors import BadInput, RunFailed
from torchx_prof.host import processes
from torchx_prof.host.network import host_name
from torchx_prof.launch.capture import CaptureClient, CaptureRequest, Tell
from torchx_prof.launch.progress import Progress, progress_of, with_latest_counts
from torchx_prof.rundir import hangs, outcome, pulse
from torchx_prof.rundir.folder import Attempt, RunDir
from torchx_prof.rundir.hangs import Hang
from torchx_prof.rundir.held import run_key
from torchx_prof.rundir.job_record import JobRecord, read_job
from torchx_prof.rundir.manifest import created_at
from torchx_prof.rundir.status import RankStatus
from torchx_prof.rundir.window_request import DEFAULT_STEPS

if TYPE_CHECKING:
    from torchx_prof.launch.stacks import Stacks
    from torchx_prof.report.api import Report

_ACTIVE = ("PENDING", "RUNNING", "UNKNOWN")
_LONGEST_PAUSE_S = 15.0
# How long after its folder was made a job may have been submitted, by Slurm's clock.
_SUBMISSION_S = 300


@dataclass(frozen=True)
class JobStatus:
    # PENDING, RUNNING, SUCCEEDED, FAILED, CANCELLED, or UNKNOWN where nothing here can tell.
    state: str
    # The first failed rank's, else 0. None until the job has ended, or where no program got to end.
    exit_code: int | None
    cause: str | None
    attempt: int
    ranks: list[RankStatus]
    # Of a watched job that runs and has ended a step.
    progress: Progress | None = None
    # Of a job that hangs now, or did when it ended.
    hang: Hang | None = None

    @property
    def hung(self) -> bool:
        return self.hang is not None

    @property
    def ended(self) -> bool:
        return self.state not in _ACTIVE

    def __str__(self) -> str:
        code = "" if self.exit_code is None else f", exit code {self.exit_code}"
        return f"{self.state}{', hung' * (self.hung and not self.ended)}{code}" + (
            f": {self.cause}" if self.cause else ""
        )


class Job:
    """`submit()` returns one, and `Job(run_dir)` gets it back in any process."""

    def __init__(self, run_dir: str | os.PathLike[str]) -> None:
        self.run_dir = Path(run_dir).absolute()
        self._run = RunDir(self.run_dir)
        self._run.manifest  # noqa: B018 - refuses any other folder now
        self._key = run_key(self._run)
        self._last_record = JobRecord()
        self._last_record = self._record

    def __repr__(self) -> str:
        return f"Job({str(self.run_dir)!r})"

    @property
    def _record(self) -> JobRecord:
        """If the folder is gone, this is the last record seen, so that the job can still be cancelled."""
        if self._folder_is_ours:
            self._last_record = read_job(self._run)
        return self._last_record

    @property
    def _folder_is_ours(self) -> bool:
        return run_key(self._run) == self._key

    def _check_folder(self) -> None:
        if not self._folder_is_ours:
            raise RunFailed(
                f"the run of job {self.id} is no longer in {self.run_dir}. If it was moved, open it there."
            )

    @property
    def id(self) -> str:
        """The scheduler's id for the job."""
        return self._record.id or str(self._run.manifest["id"])

    def status(self, attempt: int | None = None) -> JobStatus:
        """Of the latest attempt, or of the given one."""
        self._check_folder()
        known = self._run.attempts()
        if attempt is not None and attempt not in (known or [0]):
            raise BadInput(
                f"attempt={attempt}: {self.run_dir} has no such attempt. Choose from {known or [0]}."
            )
        earlier = attempt is not None and attempt < max(known, default=0)
        # The scheduler first: once it says that the job is over, the files are final.
        scheduled = "REQUEUED" if earlier else self._scheduler_state()
        current = self._run.attempt(attempt)
        nodes = pulse.read_pulses(current.watch) if current.number in known else []
        ranks, failure = with_latest_counts(current.statuses(), nodes), outcome.first_failure(current)
        code = outcome.final_exit_code(current)
        record = hangs.lasting(current, nodes)
        hang = record.hang if record and record.announced else None
        if not earlier and (state := _active_state(scheduled, code)):
            ranks = [replace(rank, status="pending") if rank.state == "waiting" else rank for rank in ranks]
            progress = None if state == "PENDING" else progress_of(nodes, time.time_ns())
            cause, hang = failure.cause if failure else None, None if state == "PENDING" else hang
            return JobStatus(state, None, cause, current.number, ranks, progress, hang)
        if code is None:
            code = failure.exit_code if failure else 0 if scheduled == "COMPLETED" else None
        cause = failure.cause if failure else None
        if scheduled not in (None, "COMPLETED", "FAILED", slurm.UNREACHABLE):
            cause = "; ".join(
                filter(None, [f"Slurm says {scheduled}" if not earlier else "it was started again", cause])
            )
        if scheduled == "CANCELLED" or (scheduled is None and failure and failure.interrupted):
            state = "CANCELLED"
        else:
            state = (
                "SUCCEEDED" if code == 0 and scheduled in (None, "COMPLETED", slurm.UNREACHABLE) else "FAILED"
            )
        ranks = [rank if rank.state == "ended" else rank.abandoned(cause) for rank in ranks]
        damage = (f"{path} is damaged" for path in outcome.damaged_files(current))
        cause = "; ".join(filter(None, [cause, *damage])) or None
        return JobStatus(state, code, cause, current.number, ranks, hang=hang)

    def active_state(self) -> str | None:
        """PENDING, RUNNING or UNKNOWN, and None once the job has ended. It reads no rank's file."""
        self._check_folder()
        return _active_state(self._scheduler_state(), outcome.final_exit_code(self._run.attempt()))

    def _scheduler_state(self) -> str | None:
        """One of Slurm's states; None where nothing of the job runs any more."""
        record, attempt = self._record, self._run.attempt()
        if record.scheduler == "slurm" and record.id:
            last_attempt = None if outcome.final_exit_code(attempt) is None else attempt.number
            scheduled, restarts = self._ask_slurm(record, last_attempt)
            # A hand-written script may go on after its profiled srun, or be starting its next attempt.
            by_hand = not self._run.runtime.exists() and last_attempt is not None
            over = by_hand and scheduled == "RUNNING" and restarts <= attempt.number
            return None if over else scheduled
        if self._supervisors(attempt):
            return "RUNNING"
        if outcome.final_exit_code(attempt) is not None or record.host == host_name():
            return None
        hosts = {rank.host for rank in attempt.statuses() if rank.state != "ended"}
        return None if hosts <= {host_name()} else slurm.UNREACHABLE

    def _ask_slurm(self, record: JobRecord, last_attempt: int | None) -> tuple[str | None, int]:
        created = created_at(self._run.manifest) or math.inf
        return slurm.job_state(
            slurm.Known(record.id, record.submission, created + _SUBMISSION_S, last_attempt)
        )

    def _supervisors(self, attempt: Attempt) -> list[int]:
        """The job's processes on this host."""
        record = self._record
        known: list[str] | list[str | None]
        if record.host == host_name():
            known = record.processes
        else:
            known = [rank.process for rank in attempt.statuses() if rank.host == host_name()]
        return [pid for process in known if process and (pid := processes.running_pid(process))]

    def wait(self, timeout: float | None = None) -> JobStatus:
        """Return once the job has ended and its files are whole, however it ended."""
        started, on_slurm = time.monotonic(), self._record.scheduler == "slurm"
        try:
            while True:
                waited = time.monotonic() - started
                # `status()` reads a file per rank, so it is asked only once the job looks ended.
                if not self.active_state() and (status := self.status()).ended:
                    return status
                if timeout is not None and waited >= timeout:
                    raise TimeoutError(f"job {self.id} has not ended after {timeout:g} s; it goes on")
                pause = min(0.5 + waited / 30, _LONGEST_PAUSE_S) if on_slurm else 0.2
                time.sleep(pause if timeout is None else min(pause, timeout - waited))
        except KeyboardInterrupt:
            # Users expect Ctrl-C to end a local job, and to leave a queued one alone.
            if not on_slurm:
                self.cancel()
            raise

    def cancel(self) -> None:
        """Ask the job to end. What was captured is saved, and `wait()` returns when it is."""
        record, here = self._record, self._folder_is_ours
        if record.scheduler != "slurm":
            if not record.host:
                self._check_folder()
            processes.send(self._supervisors(self._run.attempt(None if here else 0)), signal.SIGTERM)
            return
        scheduled = self._scheduler_state() if here else self._ask_slurm(record, None)[0]
        if scheduled == slurm.UNREACHABLE and not (here and self.status().ended):
            raise RunFailed(f"job {self.id} could not be cancelled: Slurm does not answer here")
        if scheduled not in (None, slurm.UNREACHABLE, *slurm.ENDED):
            slurm.cancel(self.id)

    def logs(self, rank: int = 0, stream: str | None = None) -> str:
        """What the rank has printed so far: `stdout`, `stderr`, or the one after the other."""
        self._check_folder()
        world_size = self._run.manifest["world_size"]
        if rank not in range(world_size):
            raise BadInput(f"rank={rank!r} is outside the job. Choose from 0 to {world_size - 1}.")
        if stream not in (None, "stdout", "stderr"):
            raise BadInput(f"stream={stream!r}: use stdout, stderr, or None for both.")
        logs = self._run.attempt().status(rank).logs
        paths = dict.fromkeys(path for name, path in logs.items() if stream in (None, name))
        try:
            return "".join(Path(path).read_text(errors="replace") for path in paths)
        except OSError as error:
            raise RunFailed(f"rank {rank}'s log {error.filename} cannot be read: {error.strerror}") from None

    def report(self) -> Report:
        """Of the windows saved so far."""
        from torchx_prof.report.api import load_report

        self._check_folder()
        return load_report(self.run_dir)

    def capture(self, count: int = DEFAULT_STEPS, progress: Tell | None = None) -> Report:
        """Record the same `count` steps on every profiled rank, wait, and return that window's report.

        `progress` is called with a line that says how far it is. Raises RunFailed where the job cannot.
        """
        from torchx_prof.report.api import load_report

        client = CaptureClient(self, progress)
        request = client.request(count)
        if request.held_until_end:
            raise RunFailed(f"window {request.window} will be recorded, but {request.notes[-1]}.")
        client.wait(request)
        return load_report(self.run_dir, attempt=request.attempt, window=request.window)

    def request_capture(self, count: int = DEFAULT_STEPS) -> CaptureRequest:
        """Like `capture`, but it returns the window's number and steps once the job has been asked."""
        return CaptureClient(self).request(count)

    def stacks(self) -> Stacks:
        """Every rank's Python stack now, with equal stacks grouped. The job trains on."""
        from torchx_prof.launch.stacks import take_stacks

        return take_stacks(self)

    def results(self) -> list[Any]:
        """Wait for a callable, and list each rank's return value. Raises RunFailed if one raised."""
        from torchx_prof.launch import call

        if not self._run.calls.is_dir():
            raise BadInput(f"job {self.id} ran a command, which returns no value. See status() and logs().")
        status = self.wait()
        failure = outcome.first_failure(self._run.attempt())
        return call.results(self._run, self.id, failure.rank if failure else 0, str(status))


def _active_state(scheduled: str | None, exit_code: int | None) -> str | None:
    if scheduled == slurm.UNREACHABLE:
        return "UNKNOWN" if exit_code is None else None
    if scheduled is None or scheduled in slurm.ENDED:
        return None
    return "PENDING" if scheduled in slurm.QUEUED else "RUNNING"
