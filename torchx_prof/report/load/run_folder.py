"""Turns a run folder into ranks. Only files that a status names are read, so a running job is safe."""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from torchx_prof.analysis.job.model import Rank
from torchx_prof.analysis.rank.metrics import summarise_samples
from torchx_prof.errors import BadInput
from torchx_prof.report.load.endings import add_endings
from torchx_prof.report.load.reading import Reader, add_problem, add_window, review_readings
from torchx_prof.report.load.step_logs import StepLogReader, has_steps
from torchx_prof.report.load.trace_file import Reading
from torchx_prof.report.load.window_numbers import check_window
from torchx_prof.report.model import LoadedJob, StepLog
from torchx_prof.rundir import hangs
from torchx_prof.rundir.facts import RunFacts
from torchx_prof.rundir.folder import Attempt, RunDir
from torchx_prof.rundir.status import FileKind, RankStatus, WindowStatus
from torchx_prof.summary.lean import mark_tables_in_use
from torchx_prof.traces.model import Unreadable
from torchx_prof.traces.samples import read_nvml_samples

if TYPE_CHECKING:
    from torchx_prof.summary.node_file import Member

# Up to this many windows of ranks are held whole, so that a small report no longer needs its folder.
MOST_HELD_WHOLE = 64


@dataclass(slots=True)
class _Part:
    """One window of one task, and the kinds of file still to try for it, best first."""

    task: int
    status: WindowStatus
    kinds: list[FileKind]
    readings: list[Reading] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)  # of the readings' files

    @property
    def finished(self) -> list[int] | None:
        """The steps to keep. None keeps all: the node has not counted them, or no agent did."""
        unknown = self.status.events is None or self.status.status == "complete"
        return self.status.steps or (None if unknown else [])


def load_run(
    run: RunDir, attempt: int | None, reader: Reader, index: int | None = None, step_log: bool = True
) -> LoadedJob:
    """`index` keeps only that window."""
    logs = StepLogReader(run, attempt, reader.jobs) if step_log else None
    attempt, statuses, notes = _choose_attempt(run, attempt, index)
    loaded = LoadedJob(
        str(run.manifest.get("name") or run.path.resolve().name), [], attempt_notes=notes, attempt=attempt
    )
    loaded.facts = RunFacts.from_manifest(run.manifest, attempt)
    loaded.running = any(status.state != "ended" for status in statuses)
    loaded.whole_run = index is None
    triggered = any(window.origin == "triggered" for status in statuses for window in status.windows)
    if index is not None:
        check_window(index, {window.index for status in statuses for window in status.windows}, loaded.name)
        statuses = [_of_window(status, index) for status in statuses]
    reread = bool(reader.options.needs_traces)
    parts = [_Part(s.rank, window, _kinds_to_try(window, reread)) for s in statuses for window in s.windows]
    if logs:
        loaded.step_log = logs.reading(attempt, loaded.running, triggered)
    else:
        loaded.notes.append("The step log is left out here. `torchx-prof report` reads it.")
    merged = _take_merged(run.attempt(attempt), parts, reader)
    if index is None:
        add_endings(loaded, run.attempt(attempt), statuses)
    _read_parts(run, parts, reader)
    loaded.notes += review_readings([reading for part in parts for reading in part.readings], reader.options)
    parts_of: dict[int, list[_Part]] = defaultdict(list)
    for part in parts:
        parts_of[part.task].append(part)
    tasks = [_ranks_of_task(run, status, parts_of[status.rank], merged, loaded) for status in statuses]
    _number_launched_ranks(tasks, statuses)
    loaded.ranks = sorted((rank for ranks in tasks for rank in ranks), key=lambda rank: rank.rank or 0)
    if merged:
        mark_tables_in_use(window for rank in loaded.ranks for window in rank.windows)
    loaded.tensor_files = [run.path / path for part in parts for path in part.status.paths("tensors")]
    return loaded


def _of_window(status: RankStatus, index: int) -> RankStatus:
    """The rank's status, as if it had been asked for this window alone."""
    if windows := [window for window in status.windows if window.index == index]:
        return replace(status, status=windows[0].status, reason=windows[0].reason, windows=windows)
    if status.status in ("not_profiled", "missing", "unreadable"):
        return replace(status, windows=[])
    if status.state != "ended" and not status.settled:
        return replace(status, status="pending", reason=f"window {index} is not saved yet", windows=[])
    return replace(status, status="missing", reason=f"it did not record window {index}", windows=[])


def _kinds_to_try(window: WindowStatus, reread: bool) -> list[FileKind]:
    """Summaries come last if the traces must be read again, or if some processes have none yet."""
    kinds: list[FileKind] = ["summary", "sqlite", "trace"]
    listed = [file.kind for file in window.files]
    if reread or listed.count("summary") < listed.count("trace"):
        kinds.append(kinds.pop(0))
    return [kind for kind in kinds if kind in listed]


def _choose_attempt(
    run: RunDir, asked: int | None, index: int | None
) -> tuple[int, list[RankStatus], list[str]]:
    numbers = run.attempts()
    if asked is not None:
        if asked not in numbers:
            raise BadInput(f"{run.path} has no attempt {asked}. Give --attempt one of {numbers}.")
        return asked, run.attempt(asked).statuses(), []
    for number in reversed(numbers):
        statuses = run.attempt(number).statuses()
        windows = (
            window for status in statuses for window in status.windows if index in (None, window.index)
        )
        # A job that plans no window has all that it was asked for in its step log.
        logged = index is None and run.plans_no_window and has_steps(run.attempt(number))
        hangs_now = index is None and number == numbers[-1] and hangs.lasting(run.attempt(number))
        if logged or hangs_now or any(window.files and window.status != "empty" for window in windows):
            lacking = "no data" if index is None else f"no data of window {index}"
            if index is None and number != numbers[-1] and has_steps(run.attempt(numbers[-1])):
                lacking = "only its step log"
            note = f"This is attempt {number}; attempt {numbers[-1]} has {lacking}. Choose with --attempt."
            return number, statuses, [] if number == numbers[-1] else [note]
    return run.attempt().number, run.attempt().statuses(), []


def _take_merged(attempt: Attempt, parts: list[_Part], reader: Reader) -> dict[str, Member]:
    """Gives the parts their lean summaries, where those are the best files and all is well with them."""
    if len(parts) <= MOST_HELD_WHOLE:
        return {}
    from torchx_prof.report.load.node_files import read_merged

    parts = [part for part in parts if part.kinds and part.kinds[0] == "summary"]
    merged = read_merged(attempt, [part.status for part in parts], reader)
    for part in parts:
        paths = part.status.paths("summary")
        members = [merged[path] for path in paths if path in merged]
        if len(members) == len(paths):
            readings = [Reading(attempt.path, list(member.windows), is_summary=True) for member in members]
            del part.kinds[0]
            _take(part, paths, readings)
    return merged


def _take(part: _Part, paths: list[str], readings: list[Reading]) -> None:
    if all(reading.windows for reading in readings):
        # A pipeline's summary of format 1 cannot be judged, so its trace is worth the time.
        lacking = any(window.lacks_sends for reading in readings for window in reading.windows)
        part.paths, part.readings, part.kinds = paths, readings, part.kinds if lacking else []
    elif not part.readings:
        part.paths, part.readings = paths, readings


def _read_parts(run: RunDir, parts: list[_Part], reader: Reader) -> None:
    """A window whose best files fail gets the next kind. If all fail, the first failure is reported."""
    while pending := [part for part in parts if part.kinds]:
        wanted = [(part, part.status.paths(part.kinds.pop(0))) for part in pending]
        results = iter(
            reader.read([(run.path / path, part.finished) for part, paths in wanted for path in paths])
        )
        for part, paths in wanted:
            _take(part, paths, [next(results) for _ in paths])


def _ranks_of_task(
    run: RunDir, status: RankStatus, parts: list[_Part], merged: dict[str, Member], loaded: LoadedJob
) -> list[Rank]:
    """One rank, or one per process where the task was a launcher."""
    reason = status.reason or (None if status.status == "complete" else f"the rank is {status.state}")

    notes = list(status.notes)
    if status.exit_code and not (status.ending and status.ending in (reason or "")):
        notes.insert(0, status.ending or f"the program exited with {status.exit_code}")

    def new_rank() -> Rank:
        return Rank(status.rank, status.host, status.status, reason, status.exit_code, notes=list(notes))

    found = [
        [(path, w) for path, reading in zip(part.paths, part.readings, strict=True) for w in reading.windows]
        for part in parts
    ]
    is_launcher = any(len(w) > 1 and sum(bool(each.event_count) for _, each in w) > 1 for w in found)
    by_process: dict[int, Rank] = defaultdict(new_rank)
    for part, windows in zip(parts, found, strict=True):
        traces = part.status.paths("sqlite") or part.status.paths("trace")
        sources = [f"{run.path}/{path}" for path in traces]
        for path, window in windows:
            window.index, window.origin = part.status.index, part.status.origin
            if window.event_count or not is_launcher:
                add_window(by_process[window.pid if is_launcher else 0], window, path)
                loaded.sources[window] = sources
    ranks = list(by_process.values()) or [new_rank()]
    for part in parts:
        # The status already says what was wrong when the window was saved. This is for damage since then.
        for reading in part.readings:
            if reading.status not in ("complete", part.status.status):
                for rank in ranks:
                    add_problem(rank, reading)
        for path in part.status.paths("nvml"):
            try:
                lean = merged.get(path)
                ranks[0].metrics += (
                    lean.metrics if lean else summarise_samples(read_nvml_samples(run.path / path))
                )
            except Unreadable as error:
                ranks[0].notes.append(f"{Path(path).name}: {error}")
    only_logs = not status.windows and run.plans_no_window
    if only_logs and status.status == "complete" and status.state == "ended" and _lacks_history(loaded):
        ranks[0].status, ranks[0].reason = "missing", "it has no window, and its step log is gone"
    elif status.status == "complete" and not (only_logs or ranks[0].reason or any(r.windows for r in ranks)):
        ranks[0].status, ranks[0].reason = "missing", "its status names no trace or summary"
    ranks[0].metrics_reason = status.metrics_reason
    return ranks


def _lacks_history(loaded: LoadedJob) -> bool:
    """It was looked for."""
    return loaded.step_log is not StepLog and loaded.history is None


def _number_launched_ranks(tasks: list[list[Rank]], statuses: list[RankStatus]) -> None:
    """Under a launcher the folder counts tasks, and a rendezvous may have put the nodes in any order."""
    per_task = max((len(ranks) for ranks in tasks), default=1)
    everyone: list[tuple[Rank, int | None]] = []
    for ranks, status in zip(tasks, statuses, strict=True):
        stated = [(rank, _stated_rank(rank, status, per_task > 1)) for rank in ranks]
        for local, (rank, number) in enumerate(sorted(stated, key=lambda pair: pair[1] or 0)):
            rank.rank = status.rank * per_task + local
            everyone.append((rank, number))
    numbers = [number for _, number in everyone if number is not None]
    taken = set(numbers)
    # Launchers that are worlds of their own state the same ranks. The tasks' order then stands.
    if len(taken) < len(numbers):
        return
    displaced = [rank for rank, number in everyone if number is None and rank.rank in taken]
    used = taken | {rank.rank for rank, number in everyone if number is None}
    for rank, free in zip(displaced, (n for n in itertools.count() if n not in used), strict=False):
        rank.rank = free
    for rank, number in everyone:
        rank.rank = rank.rank if number is None else number


def _stated_rank(rank: Rank, status: RankStatus, launched: bool) -> int | None:
    if not rank.windows:
        return None
    window = rank.windows[0]
    return status.launched_ranks.get(
        str(window.pid), window.rank if launched and window.source == "kineto" else None
    )
