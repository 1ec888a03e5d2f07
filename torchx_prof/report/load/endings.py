"""Reads how an attempt hung, paused or died."""

from __future__ import annotations

from dataclasses import replace

from torchx_prof.analysis.findings.endings import first_failure, pause_of
from torchx_prof.report.model import LoadedJob
from torchx_prof.rundir import hangs, outcome
from torchx_prof.rundir.crash import Crash, HostMemory
from torchx_prof.rundir.folder import Attempt
from torchx_prof.rundir.status import RankStatus

_READINGS = 5


def add_endings(loaded: LoadedJob, attempt: Attempt, statuses: list[RankStatus]) -> None:
    lasting, failure = hangs.lasting(attempt), outcome.first_failure(attempt)
    records = hangs.read_records(attempt)
    loaded.pauses = [pause_of(record) for record in records if record != lasting and record.announced]
    if failure is None or not failure.interrupted:
        over = outcome.final_exit_code(attempt) is not None
        vanished = [_with_readings(s, loaded) for s in statuses if over and s.host and s.exit_code is None]
        loaded.failure = first_failure(statuses, vanished)
    # Evidence that was only a precaution counts once torch has ended the job for the wait.
    timed_out = loaded.failure and (loaded.failure.follows_peer or loaded.failure.signal == "SIGABRT")
    if lasting is not None and (lasting.announced or timed_out):
        loaded.hang = lasting.hang
        # The timeout is then no news, and would name a victim.
        loaded.failure = None if timed_out else loaded.failure


def _with_readings(status: RankStatus, loaded: LoadedJob) -> RankStatus:
    """A KILL that takes the supervisor too leaves only the step log's readings."""
    rank = loaded.history.ranks.get(status.rank) if loaded.history else None
    if rank is None or not rank.log.readings:
        return status
    readings = [reading.rss for reading in rank.log.readings[-_READINGS:]]
    return replace(status, crash=Crash(0, memory=HostMemory(rank.log.memory_limit, readings)))
