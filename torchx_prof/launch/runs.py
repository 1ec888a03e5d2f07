"""The runs in a folder, each from a few small files. Slurm is asked only about those that may be active."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from torchx_prof import slurm
from torchx_prof.errors import BadInput, RunFailed
from torchx_prof.launch.job import Job
from torchx_prof.launch.progress import progress_of
from torchx_prof.rundir import hangs, outcome, pulse
from torchx_prof.rundir.atomic import read_json
from torchx_prof.rundir.facts import RunFacts
from torchx_prof.rundir.folder import Attempt, RunDir
from torchx_prof.rundir.headline import Headline, read_headline
from torchx_prof.rundir.job_record import read_job

# submitit's executor puts each job's folder inside `out`.
_DEPTH = 2
# Most of the time goes into waiting for a shared file system, or for Slurm.
_THREADS = 8
_SLURM_LIMIT_S = 5
# For the reports of runs that have no headline on record, newest first.
_REPORTING_S = 3.0
_ERRORS = (BadInput, RunFailed, OSError)


@dataclass
class RunEntry:
    """A row of `runs --json`. What is unknown is None."""

    path: str
    name: str
    created: str | None = None
    world_size: int | None = None
    commit: str | None = None
    dirty: bool | None = None
    state: str = "DAMAGED"  # or one of `JobStatus`
    hung: bool = False
    step_ns: int | None = None
    verdict: str | None = None
    command: str | None = None


def list_runs(folder: str | os.PathLike[str]) -> list[RunEntry]:
    """The newest first. `folder` may be a run folder itself."""
    try:
        os.scandir(folder).close()
    except OSError as error:
        raise BadInput(
            f"{os.fspath(folder)!r} cannot be listed ({error.strerror}). Give the folder that holds the runs."
        ) from None
    runs = list(_find(Path(folder), _DEPTH))
    queue = _slurm_queue() if any(map(_is_on_slurm, runs)) else set()
    with ThreadPoolExecutor(_THREADS) as pool:
        entries = list(pool.map(lambda run: _entry(run, queue), runs))
    entries.sort(key=lambda entry: (entry.created or "", entry.path), reverse=True)
    deadline = time.monotonic() + _REPORTING_S
    for entry in entries:
        if entry.verdict is None and entry.state != "PENDING" and time.monotonic() < deadline:
            _add_report(entry)
    return entries


def _find(folder: Path, depth: int) -> Iterator[RunDir]:
    run = RunDir(folder)
    # Other programs write files called run.json too.
    is_foreign = (found := read_json(run.manifest_path)) is not None and not {
        "format",
        "world_size",
    } & found.keys()
    if (run.holds_run() and not is_foreign) or os.path.isdir(run.attempt(0).status_folder):
        yield run
    elif depth:
        for name in next(os.walk(folder), ("", [], []))[1]:
            if not name.startswith("."):
                yield from _find(folder / name, depth - 1)


def _is_on_slurm(run: RunDir) -> bool:
    try:
        return read_job(run).scheduler == "slurm"
    except _ERRORS:
        return False


def _slurm_queue() -> set[str] | None:
    """The ids of all active jobs, in both spellings of an array's task. None where Slurm does not answer."""
    done = slurm.run("squeue", "--noheader", "--all", "--array", "--format=%i %A", timeout_s=_SLURM_LIMIT_S)
    return None if done.returncode else set(done.stdout.split())


def _entry(run: RunDir, queue: set[str] | None) -> RunEntry:
    entry = RunEntry(str(run.path), run.path.absolute().name)
    try:
        manifest, attempt = run.manifest, run.attempt()
        facts, created = RunFacts.from_manifest(manifest), manifest.get("created")
        entry.name, entry.world_size = str(manifest.get("name") or entry.name), manifest["world_size"]
        entry.created, entry.command = created if isinstance(created, str) else None, facts.command
        if facts.git:
            entry.commit, entry.dirty = facts.git.commit, facts.git.dirty
        entry.state = _state(attempt, queue)
        _add_headline(entry, attempt)
    except _ERRORS as error:
        entry.state, entry.verdict = "DAMAGED", str(error)
    return entry


def _state(attempt: Attempt, queue: set[str] | None) -> str:
    record, code = read_job(attempt.run), outcome.final_exit_code(attempt)
    on_slurm = record.scheduler == "slurm"
    if code is None and on_slurm and queue is None:
        return "UNKNOWN"
    if code is None:
        job = Job(attempt.run.path)
        return job.active_state() or job.status().state
    # One that has recorded its end may have been requeued.
    if on_slurm and record.id in (queue or ()) and (state := Job(attempt.run.path).active_state()):
        return state
    failure = outcome.first_failure(attempt)
    return "CANCELLED" if failure and failure.interrupted else "FAILED" if code else "SUCCEEDED"


def _add_headline(entry: RunEntry, attempt: Attempt) -> None:
    if entry.state == "PENDING":
        return
    active = entry.state in ("RUNNING", "UNKNOWN")
    if (headline := read_headline(attempt)) and (active or not headline.running):
        entry.step_ns, entry.verdict = headline.step_ns, headline.verdict
    if entry.state == "SUCCEEDED":
        return
    if (record := hangs.lasting(attempt)) and record.announced:
        entry.hung, entry.verdict = True, record.hang.text
    elif entry.verdict is None and (failure := outcome.first_failure(attempt)):
        entry.verdict = f"The job ended early: {failure.cause}."
    if active and (progress := progress_of(pulse.read_pulses(attempt.watch), time.time_ns())):
        entry.step_ns = round(1e9 / progress.steps_per_s) if progress.steps_per_s else entry.step_ns


def _add_report(entry: RunEntry) -> None:
    headline: Headline | None
    try:
        from torchx_prof.report.load.quick import quick_headline

        headline = quick_headline(RunDir(entry.path))
    except _ERRORS:
        # The row stands without it, and `report` says what is wrong.
        return
    if headline is not None:
        entry.step_ns, entry.verdict = entry.step_ns or headline.step_ns, headline.verdict
